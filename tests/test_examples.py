import importlib.util
import logging
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.support.processes import ROOT, free_port, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_example


def saved_sampler(pattern="runs/**/*.ckpt"):
    (path,) = Path().glob(pattern)
    return torch.load(path, weights_only=True)["lsamplers"]["loaders"]["train"]["sampler"]


@pytest.mark.parametrize(
    ("name", "sampler"),
    [
        ("mixin", "RandomSampler"),
        ("metric_learning", "MPerClassSampler"),
        ("hugging_face", "WeightedSampler"),
        ("custom_sampler", "BlockSampler"),
        ("active_learning", "RandomSampler"),
    ],
)
def test_example_trains_and_resumes(run, name, sampler, capsys, caplog):
    caplog.set_level(logging.INFO, "lightning.pytorch.lsamplers")
    logging.getLogger("lightning.pytorch.lsamplers").addHandler(caplog.handler)
    for resumes in (False, True):
        run(f"{name}.py")
        printed = capsys.readouterr().out
        assert saved_sampler()["sampler"] == sampler and saved_sampler()["epoch"] >= 1
        assert ("lsamplers: resuming in epoch" in caplog.text) == resumes
        assert name != "active_learning" or "600 samples are labelled" in printed


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_train_runs_each_config_and_resumes_by_itself(run, config, capsys):
    run("train.py", config, "seed=1", "--epochs", "2")
    before = saved_sampler()["epoch"]
    capsys.readouterr()
    run("train.py", config, "seed=1", "--epochs", "4")
    assert saved_sampler()["epoch"] > before and "Epoch 3" in capsys.readouterr().out


def test_lightning_cli(run):
    arguments = "fit", "--config", EXAMPLES / "lightning_cli.yaml"
    run("lightning_cli.py", *arguments)
    (first,) = Path().glob("runs/**/*.ckpt")
    run("lightning_cli.py", *arguments, "--trainer.max_epochs=3", f"--ckpt_path={first}")
    assert saved_sampler("runs/**/epoch=2*.ckpt")["permutation"]["settings"]["m"] == 4


@pytest.mark.skipif(importlib.util.find_spec("hydra") is None, reason="Hydra needs OmegaConf 2.3; .ci/run has both")
def test_hydra():
    python(EXAMPLES / "hydra_app.py", "data.sampler.m=8")
    assert saved_sampler()["permutation"]["settings"]["m"] == 8


@pytest.mark.slow
def test_fabric_loop_under_torchrun_resumes_exactly():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    whole, resumed = (
        python(*torchrun, f"--master-port={free_port()}", EXAMPLES / "fabric_loop.py").stdout for _ in "ab"
    )
    assert whole.splitlines()[0] == "starting at step 0" and resumed.splitlines()[0] == "starting at step 40"
    assert whole.splitlines()[1] == resumed.splitlines()[1] and whole.splitlines()[1].startswith("48 steps")


@pytest.mark.slow
def test_demo_shows_no_difference_for_us_and_one_for_a_plain_loader():
    rows = {
        row[0]: row[1:]
        for line in python(EXAMPLES / "demo.py", limit=220).stdout.splitlines()
        if (row := re.split(r"  +", line))
    }
    for name in ("samples repeated", "samples missed", "largest weight difference"):
        assert rows[name][0] == "0" and float(rows[name][1]) > 0
