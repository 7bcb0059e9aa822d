"""A step must not make the host wait for the GPU more often than it does in plain Lightning."""

import warnings
from itertools import pairwise

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lsamplers import ResumableMixin
from tests.support.lab import QUIET, L


class Model(L.LightningModule):
    def __init__(self, waits=False):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        self.register_buffer("constant", torch.ones(200_000))
        self.register_buffer("bank", torch.ones(50_000, 4))
        self.waits = waits

    def training_step(self, batch, batch_idx):
        self.bank[4 * batch_idx : 4 * batch_idx + 4] = batch[0]
        loss = self.net(batch[0]).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=4)
        if self.waits:
            loss.item()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


class Plain(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(160, 4)), 4, shuffle=True, pin_memory=True)


class Resumable(ResumableMixin, Plain):
    pass


def waits_per_step(model, data, **options):
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = L.callbacks.LambdaCallback(
            on_train_start=lambda *_: torch.cuda.set_sync_debug_mode("warn"),
            on_train_batch_start=lambda *_: counts.append(sum("synchronizing" in str(each.message) for each in caught)),
        )
        callbacks = [count, L.callbacks.OnExceptionCheckpoint(".")]
        trainer = L.Trainer(max_epochs=1, devices=1, callbacks=callbacks, **QUIET | {"accelerator": "cuda"} | options)
        try:
            trainer.fit(model, datamodule=data)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [after - before for before, after in pairwise(counts)]


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"precision": "16-mixed"}])
def test_no_step_gains_a_synchronisation(options):
    assert waits_per_step(Model(), Resumable(), **options) == waits_per_step(Model(), Plain(), **options)


class OnDevice(Plain):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(160, 4, device="cuda")), 4, shuffle=True)


def test_nor_does_one_on_data_that_lies_on_the_device():
    resumable = type("Resumable", (ResumableMixin, OnDevice), {})
    assert waits_per_step(Model(), resumable()) == waits_per_step(Model(), OnDevice())


def test_a_synchronisation_would_be_counted():
    assert waits_per_step(Model(waits=True), Plain())[5] == waits_per_step(Model(), Plain())[5] + 1
