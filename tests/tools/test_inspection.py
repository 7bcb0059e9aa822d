import argparse
import enum
import importlib
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import lsamplers as ls
from lsamplers.tools.cli import main
from lsamplers.tools.inspection import inspect_checkpoint
from tests.support.lab import L, Noisy, interrupted

Fabric = importlib.import_module("lightning.fabric").Fabric


class Colour(enum.Enum):
    RED = 1


class LeavesATrace:
    def __reduce__(self):
        return open, ("trace", "w")


def test_objects_in_a_checkpoint_are_passed_over_and_never_run():
    interrupted()
    objects = [
        partial(torch.optim.Adam, lr=0.1),
        argparse.Namespace(path=Path("data"), weights=np.ones(3), colour=Colour.RED),
        L.utilities.AttributeDict(layer=torch.nn.Linear(1, 1)),
        defaultdict(list, a=[1]),
        OmegaConf.create({"a": [1, {"b": 2}]}),
        LeavesATrace(),
    ]
    torch.save({**torch.load("saved.ckpt"), "hyper_parameters": objects}, "objects.ckpt")
    allowed = set(torch.serialization.get_safe_globals())
    assert inspect_checkpoint(Path("objects.ckpt")) == inspect_checkpoint(Path("saved.ckpt"))
    assert not Path("trace").exists() and set(torch.serialization.get_safe_globals()) == allowed


def after_three_batches(loader):
    for _ in zip(range(3), loader, strict=False):
        pass
    return loader


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda state: state, "loader"),
        (lambda state: {"step": 3, "data": {"train": state}}, "data.train"),
        (lambda state: {"train": {"per_rank": [state, state]}}, "train"),
    ],
)
def test_a_bare_loaders_state_is_read(wrap, name, capsys):
    loader = after_three_batches(ls.ResumableLoader(Noisy(40), batch_size=4, sampler=ls.RandomSampler(seed=7)))
    torch.save(wrap(loader.state_dict()), "state.pt")
    assert main(["inspect", "state.pt"]) == 0
    expected = f"epoch 0, batch 3\n{name}: RandomSampler, seed 7\n  epoch 0, position 12 of 40 (30.0% done)"
    assert capsys.readouterr().out.startswith(expected)


def test_fabrics_checkpoint_is_read():
    fabric = Fabric(accelerator="cpu", devices=1)
    loader = after_three_batches(ls.setup_loader(fabric, DataLoader(Noisy(40), 4, shuffle=True)))
    fabric.save("fabric.ckpt", {"model": torch.nn.Linear(1, 1), "train": loader})
    report = inspect_checkpoint(Path("fabric.ckpt"))
    assert (report["batch"], report["global_step"], report["loaders"]["train"]["position"]) == (3, None, 12)
