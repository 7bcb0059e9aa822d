import json
import re
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

from lsamplers import ResumableDataModule
from lsamplers.tools.cli import main
from tests.support.lab import Crash, Noisy, Saver, train, with_loader
from tests.support.loaders import LOADERS
from tests.support.processes import ROOT, python

pytestmark = pytest.mark.filterwarnings("ignore:.*have no `val_dataloader`", "ignore:.*has `__len__` defined")


@pytest.fixture
def checkpoint():
    train(lambda: ResumableDataModule(Noisy(40), batch_size=4, seed=7), callbacks=[Saver(13)], raises=Crash)
    return Path("saved.ckpt")


def test_inspect_says_where_each_loader_stands(checkpoint, capsys):
    assert (
        "RandomSampler, seed 7\n  epoch 1, position 12 of 40 (30.0% done)"
        in python("-m", "lsamplers", "inspect", checkpoint).stdout
    )
    assert main(["inspect", str(checkpoint), "--json"]) == 0
    loader = json.loads(capsys.readouterr().out)["loaders"]["train"]
    assert (
        loader.items()
        >= {"seed": 7, "epoch": 1, "position": 12, "share_done": 0.3, "world_size": 1, "batch_size": 4}.items()
    )


@pytest.mark.parametrize("name", ["stream", "stream_sampler", "bucket", "hierarchical"])
def test_inspect_reads_every_kind_of_loader(name, capsys):
    train(with_loader(LOADERS[name]), callbacks=[Saver(3)], raises=Crash)
    assert main(["inspect", "saved.ckpt"]) == 0 and "epoch 0, batch 3" in capsys.readouterr().out


def test_inspect_leaves_the_weights_on_disk(checkpoint):
    torch.save({**torch.load(checkpoint), "state_dict": {"large": torch.ones(50_000_000)}}, "large.ckpt")
    peak = "from lsamplers.tools.cli import main; main(['inspect', '{}']); print(open('/proc/self/status').read())"
    small, large = (
        int(re.search(r"VmHWM:\s*(\d+)", python("-c", peak.format(name)).stdout)[1])
        for name in (checkpoint, "large.ckpt")
    )
    assert large - small < 50_000  # kB, of 200,000


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda good, bad: None, "no such file"),
        (lambda good, bad: bad.write_bytes(good.read_bytes()[:3000]), "cut off"),
        (lambda good, bad: bad.write_bytes(b""), "cut off"),
        (lambda good, bad: bad.write_text("hello"), "not a torch checkpoint"),
        (lambda good, bad: torch.save({"a": 1}, bad), "no lsamplers state"),
        (lambda good, bad: torch.save(Noisy(1), bad), "no lsamplers state"),
        (lambda good, bad: torch.save(deque([1]), bad), "running its code would load, so it was not opened. If you"),
        (lambda good, bad: torch.save({"lsamplers": {"version": 9}}, bad), "version 9"),
    ],
)
def test_bad_file_gets_one_line_and_a_failing_exit(checkpoint, capsys, write, message):
    write(checkpoint, Path("bad.ckpt"))
    capsys.readouterr()
    assert main(["inspect", "bad.ckpt"]) == 1
    out, error = capsys.readouterr()
    assert not out and error.count("\n") == 1 and message in error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("random --size 1e3 --world-size 3", ["11 on each of 3", "100.0% (1,000 of 1,000", "2 of 1,002 draws"]),
        ("random --size 100 batch_size=50", ["2 on each of 1"]),
        ("m_per_class --labels labels.txt", ["100.0% (190 of 190", "40 to 44 draws per class (the data has 10 to 40)"]),
        ("weighted sampler.labels= sampler.weights=w --weights weights.npy", ["10.0% (1 of 10"]),
        ("bucket --lengths lengths.txt", ["2 on each", "padding          0.0%"]),
        ("mixture --sizes 100 900", ["75.00%, 25.00%"]),
        (
            "mixture sampler.names=[a,b] sampler.schedule.1500=[1,4] --sizes 100 900",
            ["a 75.00%, b 25.00%", "a 20.00%, b 80.00% from sample 1,500, in epoch 1"],
        ),
        ("shard sampler.window=4 --sizes 64 64 64 64 --world-size 2", ["4.0 of 4 in a step, each read by 1.00 rank"]),
        ("packing --lengths lengths.txt", ["4 on each", "100.00% full, with 32.0 samples each"]),
        ("bucket --lengths lengths.txt --world-size 2", ["slowest rank     1.00 times"]),
        ("stream", ["steps per epoch  32"]),
    ],
)
def test_preview_measures_the_first_epoch(arguments, expected, capsys):
    Path("labels.txt").write_text(
        "\ufeff" + "".join(f"class {n}\r\n" * (40 if n < 3 else 10) for n in range(10)) + "\n"
    )
    Path("lengths.txt").write_text("64\n" * 128)
    np.save("weights.npy", np.eye(10)[3])
    name, *rest = arguments.split()
    assert main(["preview", str(ROOT / "configs" / f"{name}.yaml"), *rest]) == 0
    out = capsys.readouterr().out
    assert all(part in out for part in expected), out


def test_preview_shows_the_batches_that_training_gets(capsys):
    config = ROOT / "configs" / "random.yaml"
    main(["preview", str(config), "batch_size=4", "--size", "30"])
    first = train(
        lambda: ResumableDataModule.from_config(config, train=Noisy(30), overrides=["batch_size=4"])
    ).model.seen[0][1]
    assert f"batch 0          {' '.join(map(str, first))}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("random", "--size"), ("m_per_class --size 9", "--labels"), ("bucket --lengths no.txt", "no.txt")],
)
def test_preview_says_what_it_lacks(arguments, message, capsys):
    name, *rest = arguments.split()
    assert main(["preview", str(ROOT / "configs" / f"{name}.yaml"), *rest]) == 1 and message in capsys.readouterr().err


def test_preview_reads_numbers_in_a_label_file_as_numbers(capsys):
    labels, shown = np.arange(400) % 20, []
    np.save("labels.npy", labels)
    np.savetxt("labels.txt", labels, "%d")
    for path in ("labels.npy", "labels.txt"):
        assert main(["preview", str(ROOT / "configs" / "m_per_class.yaml"), "--labels", path]) == 0
        shown.append(capsys.readouterr().out)
    assert shown[0] == shown[1]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("label\n1\n2\n", "random --labels file", "no header"),
        ("0,cat\n1,cat\n", "random --labels file", "one value a line"),
        ("1\nn/a\n", "bucket --lengths file", "plain numbers, such as 1200 or 0.5, but one is 'n/a'"),
        ("1\n2\n", "random --weights file", "reads no weights"),
        ("", "mixture --size 5 --sizes 3 4", "add up to 7"),
    ],
)
def test_preview_refuses_what_it_would_misread_or_ignore(text, arguments, message, capsys):
    Path("file").write_text(text)
    name, *rest = arguments.split()
    assert main(["preview", str(ROOT / "configs" / f"{name}.yaml"), *rest]) == 1 and message in capsys.readouterr().err


TABLE = "path,targets,label\n" + "".join(f'"{row}, large.png",{row % 20},cat {row % 10}\n' for row in range(400))


def preview_labels(path, *arguments):
    return main(["preview", str(ROOT / "configs" / "m_per_class.yaml"), "--labels", path, *arguments])


@pytest.mark.parametrize(
    ("path", "text", "arguments", "classes"),
    [
        ("train.csv", TABLE, [], 20),
        ("train.csv", "\ufeff" + TABLE.replace("\n", "\r\n") + ",,\n", ["--column", "label"], 10),
        ("train.tsv", TABLE.replace(",", "\t"), ["sampler.labels=df.label"], 10),
        ("bare.csv", "".join(f"cat {row % 10}\n" for row in range(400)), [], 10),
    ],
    ids=range(4),
)
def test_preview_reads_the_named_column_of_a_table(path, text, arguments, classes, capsys):
    Path(path).write_bytes(text.encode())
    np.save("labels.npy", np.arange(400) % classes)
    assert preview_labels(path, *arguments) == 0
    shown = capsys.readouterr().out
    assert preview_labels("labels.npy") == 0 and capsys.readouterr().out == shown


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("train.csv", b"path,label\n0.png,1\n", "column 'targets' once, but is ['path', 'label']. Choose another"),
        ("train.csv", b"path;targets\n0.png;1\n", "split at ','"),
        ("train.csv", b"path,targets\n0.png,1\n1.png,\n", "Line 3"),
        ("train.csv", b"path,targets\n0,1.png,1\n", "Line 2"),
        ("train.csv", "path,targets\né,1\n".encode("cp1252"), "Save it as UTF-8"),
        ("train.csv", b"label\ncat\ncat\n", "but is ['label']"),
        ("train.txt", b"path,targets\n0.png,1\n1.png,1\n", "several columns"),
    ],
)
def test_preview_refuses_a_table_with_the_cause(path, content, message, capsys):
    Path(path).write_bytes(content)
    assert preview_labels(path) == 1 and message in capsys.readouterr().err
