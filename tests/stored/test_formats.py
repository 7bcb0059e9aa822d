"""Checkpoints that a release has written. They, and the setups here that read them, never change.

`python -m tests.stored.test_formats` writes those of the present format that do not exist yet.
"""

import json
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils import data

import lsamplers as ls
from lsamplers.core.stored import FORMAT_VERSION

HERE = Path(__file__).parent
SIZE = 40
pytestmark = pytest.mark.filterwarnings("ignore:.*which may round differently")  # under another torch


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(SIZE))


class Backwards:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(SIZE - 1 - self.epoch, -1, -2))


def indexed(make, batch_size=4):
    return lambda: ls.ResumableLoader(range(SIZE), batch_size, sampler=make())


LOADERS = {
    "sequential": indexed(ls.SequentialSampler),
    "random": indexed(ls.RandomSampler),
    "m_per_class": indexed(lambda: ls.MPerClassSampler([index**2 % 7 for index in range(SIZE)], 2)),
    "m_per_class_samples": indexed(
        lambda: ls.MPerClassSampler([index**2 % 7 for index in range(SIZE)], 2, balance="samples")
    ),
    "endless": indexed(lambda: ls.EndlessBatchSampler(SIZE)),
    "epoch_batch": indexed(lambda: ls.EpochBatchSampler(4, 6)),
    "simple_batch": indexed(lambda: ls.SimpleBatchSampler(4, 2)),
    "weighted": indexed(lambda: ls.WeightedSampler([1] * SIZE)),
    "weighted_unique": indexed(lambda: ls.WeightedSampler(range(SIZE), replacement=False)),
    "mixture": indexed(lambda: ls.MixtureSampler([10, 30], [1, 1])),
    "bucket": indexed(lambda: ls.BucketSampler([index % 9 + 1 for index in range(SIZE)], max_tokens=20), 1),
    "subset": indexed(lambda: data.SubsetRandomSampler(range(5, 30))),
    "wrapped": indexed(Backwards),
    "stream": lambda: data.DataLoader(Stream(), 4),
    "stream_sampler": lambda: ls.ResumableLoader(Stream(), 4, sampler=ls.StreamSampler(26)),
}


class Data(ls.ResumableMixin, L.LightningDataModule):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def train_dataloader(self):
        return LOADERS[self.name]()


class Model(L.LightningModule):
    def __init__(self, save=None):
        super().__init__()
        self.weight, self.save, self.batches = torch.nn.Parameter(torch.ones(1)), save, []

    def training_step(self, batch):
        if self.save and self.global_step == 1 and self.trainer.datamodule.name == "weighted":
            self.trainer.datamodule.reset(weights=range(SIZE))
        if self.save and self.global_step == 3:
            self.save(self.trainer)
            self.batches.clear()
        self.batches.append([self.current_epoch, self.global_step, batch.tolist()])
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def fit(name, model, resume=None):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    L.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(model, Data(name), ckpt_path=resume)
    return model.batches


@pytest.mark.parametrize(
    "checkpoint", sorted(HERE.glob("format_*/*.ckpt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_stored_checkpoint_continues_with_its_batches(checkpoint):
    assert fit(checkpoint.stem, Model(), checkpoint) == json.loads(checkpoint.with_suffix(".json").read_text())


def test_the_present_format_is_stored_for_every_family():
    assert {path.stem for path in HERE.glob(f"format_{FORMAT_VERSION}/*.ckpt")} == LOADERS.keys()


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 99}, "format version 99.*Upgrade"), ({"step_seeds": [1]}, "damaged")]
)
def test_newer_or_damaged_checkpoint_is_refused(change, message):
    checkpoint = torch.load(HERE / "format_1" / "random.ckpt", weights_only=True)
    checkpoint["lsamplers"].update(change)
    torch.save(checkpoint, "changed.ckpt")
    with pytest.raises(ls.StateMismatchError, match=message):
        fit("random", Model(), "changed.ckpt")


def test_format_1_still_recognises_its_subsets():
    def resumed(stride):
        split = data.Subset(range(50), [stride * index % 50 for index in range(40)])
        parts = data.ConcatDataset([data.Subset(split, range(first, first + 10)) for first in (0, 20)])
        loader = ls.ResumableLoader(parts, 4, shuffle=True)
        loader.load_state_dict(stored["state"])
        return [batch.tolist() for batch in loader]

    stored = torch.load(HERE / "format_1" / "shared_split.pt", weights_only=True)
    assert resumed(7) == stored["rest"]
    with pytest.raises(ls.StateMismatchError, match="Subset indices"):
        resumed(9)


if __name__ == "__main__":
    for family in LOADERS:
        path = HERE / f"format_{FORMAT_VERSION}" / f"{family}.ckpt"
        if not path.exists():
            torch.manual_seed(1234)
            following = fit(family, Model(partial(L.Trainer.save_checkpoint, filepath=path)))
            path.with_suffix(".json").write_text(json.dumps(following) + "\n")
