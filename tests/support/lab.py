"""A small model and data in which everything that can go wrong on resume shows in the weights."""

import importlib
import os
import random
import time
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lsamplers import ExactResume, ResumableMixin
from lsamplers.tools.tracing import first_difference, recorder
from tests.support.processes import world_size

L = importlib.import_module(os.environ.get("LSAMPLERS_TEST_PACKAGE", "lightning.pytorch"))
CombinedLoader = L.utilities.CombinedLoader
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Crash(Exception):
    pass


def augmented(index):
    return torch.sin(torch.arange(4.0) + index) + 0.1 * (torch.randn(4) + np.random.rand() + random.random())


class Noisy(Dataset):
    def __init__(self, size, fails_on=None, noise=True):
        self.size, self.fails_on, self.noise, self.read = size, fails_on, noise, []

    targets = property(lambda self: np.arange(self.size) % 5)
    lengths = property(lambda self: np.arange(self.size) * 7 % 23 + 1)
    weights = property(lambda self: np.arange(self.size) % 3 + 1)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        if self.fails_on is not None and self.fails_on(index):
            raise Crash
        self.read.append(index)
        return {"index": index, "x": augmented(index) if self.noise else torch.sin(torch.arange(4.0) + index)}


class Chosen(Dataset):
    """A subset as people write it themselves."""

    def __init__(self, indices):
        self.indices = indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, position):
        index = int(self.indices[position])
        return {"index": index, "x": augmented(index)}


def leaves(batch):
    if isinstance(batch, dict) and "index" in batch:
        return [batch]
    parts = batch.values() if isinstance(batch, dict) else batch or ()
    return [leaf for part in parts for leaf in leaves(part)]


class Clock:
    """Stands in for `time.monotonic`. Each training step takes 1,000 seconds."""

    offset, real = 0, time.monotonic

    @classmethod
    def now(cls):
        return cls.real() + cls.offset


class Net(L.LightningModule):
    def __init__(self, scheduler=None, manual=0, at=None, lr=0.01, momentum=0.9):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(8, 1)
        )
        self.register_buffer("average", torch.zeros(1))
        self.register_buffer("hook_calls", torch.zeros(3))
        self.scheduler, self.manual, self.lr, self.momentum = scheduler, manual, lr, momentum
        self.automatic_optimization = not manual
        self.at, self.seen, self.validated = at or {}, [], []

    def visit(self, place):
        if place in self.at:
            self.at[place](self.trainer)

    def on_train_epoch_start(self):
        self.temperature = 1 + 0.1 * self.current_epoch + 0.01 * random.random()  # not in the checkpoint
        self.hook_calls[0] += 1
        self.visit("epoch_start")

    def on_train_batch_start(self, batch, batch_idx):
        self.visit("batch_start")

    def on_after_batch_transfer(self, batch, dataloader_idx):
        for leaf in leaves(batch) if self.training else ():
            leaf["x"] = leaf["x"] + 0.01 * torch.rand(1, device=self.device)
        return batch

    def loss(self, batch):
        x, index = (torch.cat([leaf[key] for leaf in leaves(batch)]) for key in ("x", "index"))
        return (self.layers(x).float().squeeze(1) - index % 3).square().mean(), index.tolist()

    def training_step(self, batch, batch_idx):
        Clock.offset += 1000
        loss, indices = self.loss(batch)
        loss = loss * self.temperature
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=len(indices), sync_dist=True)
        self.visit("step")
        self.seen.append((self.current_epoch, indices))
        if self.manual:
            self.manual_backward(loss)
            if (batch_idx + 1) % self.manual == 0:
                self.optimizers().step()
                self.visit("stepped")
                self.optimizers().zero_grad()
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average.mul_(0.9).add_(self.layers[-1].bias.detach())
        self.visit("batch_end")

    def validation_step(self, batch, batch_idx):
        self.visit("validation")
        loss, indices = self.loss(batch)
        self.log("val_loss", loss, batch_size=len(indices), sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.hook_calls[1] += 1
            self.validated.append((self.current_epoch, len(self.seen)))

    def on_train_epoch_end(self):
        self.hook_calls[2] += 1
        if self.manual and self.scheduler:
            self.lr_schedulers().step()
        self.visit("epoch_end")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=self.momentum)
        return {"optimizer": optimizer} | (
            {"lr_scheduler": self.scheduler(optimizer, self.trainer)} if self.scheduler else {}
        )


class Unlogged(Net):
    def log(self, *_, **__):
        """A logged value brings a collective, and a sum that only its rank knows."""


def shuffled(dataset, batch_size=4, **options):
    return DataLoader(dataset, batch_size, shuffle=True, **options)


class Data(ResumableMixin, L.LightningDataModule):
    def __init__(self, loaders=None, size=30, **options):
        super().__init__()
        self.dataset, self.loaders = Noisy(size), loaders
        vars(self).update(options)

    def train_dataloader(self):
        return shuffled(self.dataset) if self.loaders is None else self.loaders(self)

    def val_dataloader(self):
        return DataLoader(Noisy(8), 4)


class Outcome:
    def __init__(self, model, data, trainer, events, saved_after, error):
        self.model, self.data, self.trainer, self.events = model, data, trainer, events
        self.saved_after, self.error = saved_after, error

    def epoch(self, number):
        return [index for epoch, batch in self.model.seen if epoch == number for index in batch]


class LoadersOnModule:
    """Does the DataModule's jobs, for a Trainer that has none."""

    def train_dataloader(self):
        return self.data.train_dataloader()

    def val_dataloader(self):
        return self.data.val_dataloader()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["data"] = self.data.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.data.load_state_dict(checkpoint["data"])


def train(data=Data, model=Net, resume=None, callbacks=(), seed=0, raises=(), form="mixin", **options):
    """`resume` runs under another global seed, as a new process would."""
    L.seed_everything(seed + 1000 * bool(resume), verbose=False)
    model, data, record, saved_after = model(), data(), recorder(L), []
    record.on_save_checkpoint = lambda *_: saved_after.append(len(record.events))
    has_checkpoints = any(isinstance(callback, L.callbacks.Checkpoint) for callback in callbacks)
    options = {"max_epochs": 3, **QUIET, "enable_checkpointing": has_checkpoints, **options}
    trainer, error = L.Trainer(callbacks=[record, *callbacks], **options), None
    if form == "callback":
        trainer.callbacks.append(ExactResume())
        model.__class__, model.data, data.trainer = type("Net", (LoadersOnModule, type(model)), {}), data, trainer
    try:
        trainer.fit(model, datamodule=data if form == "mixin" else None, ckpt_path=resume)
    except raises as caught:
        error = caught
    assert error is not None or not raises, "the run was meant to be interrupted"
    assert model.layers[-1].weight.isfinite().all(), "NaN would make any two runs look alike"
    return Outcome(model, data, trainer, record.events, saved_after, error)


class Saver(L.callbacks.Checkpoint):
    """Saves and crashes after that many batches in this process."""

    def __init__(self, after, path="saved.ckpt"):
        self.left, self.path = after, path

    def on_train_batch_end(self, trainer, *_):
        self.left -= 1
        if not self.left:
            trainer.save_checkpoint(self.path)
            raise Crash


def assert_continues(whole, first, rest):
    common = next(
        (at for at, (a, b) in enumerate(zip(whole.events, first.events, strict=False)) if a != b), len(first.events)
    )
    done = min(common, first.saved_after[-1], len(whole.events) - 1)
    difference = first_difference(whole.events, rest.events, done)
    assert difference is None, difference.describe()


def assert_resumes(after=(3, 11), **setup):
    """Interrupt once after each of these numbers of batches. Returns the uninterrupted run."""
    whole = train(**setup)
    for batches in after:
        first = train(callbacks=[Saver(batches)], raises=Crash, **setup)
        assert_continues(whole, first, train(resume="saved.ckpt", **setup))
    return whole


ALL = list(range(30))


def with_loader(make, **options):
    return partial(Data, lambda module: make(module.dataset), **options)


def interrupted(after=3, **setup):
    return train(callbacks=[Saver(after)], raises=Crash, **setup)


class Plain(L.LightningDataModule):
    def train_dataloader(self):
        return shuffled(Noisy(30))

    def val_dataloader(self):
        return DataLoader(Noisy(8), 4)


def ddp(**options):
    return {"strategy": L.strategies.DDPStrategy(), "devices": world_size(), **options}
