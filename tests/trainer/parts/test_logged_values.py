"""What a run logs for an epoch or a validation is what it would have logged without the interruption."""

from functools import partial

import pytest
import torch
import torchmetrics

from tests.support.crashes import CRASH_WARNINGS
from tests.support.lab import Crash, L, Net, Saver, assert_continues, assert_resumes, interrupted, train
from tests.support.matrix import CrashAfterSaving, crash, on_call, save

pytestmark = CRASH_WARNINGS


class KeepsItsWeight(torchmetrics.MeanMetric):
    """As FID can keep the real images' features."""

    def reset(self):
        weight = self.weight
        super().reset()
        self.weight = weight


class LogsObjects(Net):
    """Lightning resets these, after its checkpoints. Each value ends up in a buffer."""

    def __init__(self):
        super().__init__()
        self.of_epoch, self.of_step = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.of_validation, self.partly = torchmetrics.MeanMetric(), KeepsItsWeight()

    def loss(self, batch):
        loss, indices = super().loss(batch)
        for name in ("of_epoch", "of_step", "partly") if self.training else ("of_validation",):
            getattr(self, name)(loss.detach())
            self.log(name, getattr(self, name), on_step=name == "of_step", on_epoch=name != "of_step")
        return loss, indices

    def on_validation_epoch_end(self):
        self.average += 0 if self.trainer.sanity_checking else self.trainer.callback_metrics["of_validation"]

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.average += metrics["of_epoch"] + metrics["partly"] + self.of_step.compute()

    on_validation_end = L.LightningModule.on_validation_end


@pytest.mark.parametrize(
    ("saver", "options"),
    [
        (partial(CrashAfterSaving, save_on_train_epoch_end=True), {}),
        (partial(CrashAfterSaving, save_on_train_epoch_end=False), {}),
        (CrashAfterSaving, {"val_check_interval": 3}),
        (partial(Saver, 8), {}),
    ],
    ids=["epoch_end", "validation_end", "inside_an_epoch", "last_batch"],
)
def test_a_logged_metric_object_is_reset_as_lightning_would_have(saver, options):
    setup = {"model": LogsObjects, **options}
    first = train(callbacks=[saver()], raises=Crash, **setup)
    assert_continues(train(**setup), first, train(resume="saved.ckpt", **setup))


class LogsLate(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("late", outputs["loss"], on_step=False, on_epoch=True, batch_size=1)

    def on_train_epoch_end(self):
        self.average += self.trainer.callback_metrics["late"]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_what_on_train_batch_end_logs_counts_in_the_epochs_mean(accumulation):
    assert_resumes((3, 8), model=LogsLate, accumulate_grad_batches=accumulation)


class Counts(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.hook_calls[1] += 1


def failed_in_a_callback(*savers):
    third = on_call(3, crash)
    fails = L.callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: third(trainer))
    return train(model=LogsLate, callbacks=[fails, Counts(), *savers], raises=Crash)


def test_the_hooks_behind_a_callback_that_raises_run_before_its_checkpoint():
    first = failed_in_a_callback(L.callbacks.OnExceptionCheckpoint(".", "saved"))
    rest = train(model=LogsLate, callbacks=[Counts()], resume="saved.ckpt")
    assert_continues(train(model=LogsLate, callbacks=[Counts()]), first, rest)


def test_a_save_after_that_fit_is_too_late_for_them_and_is_marked():
    failed_in_a_callback().trainer.save_checkpoint("saved.ckpt")
    assert "on_train_batch_end had not run" in torch.load("saved.ckpt")["lsamplers"]["inexact"]


class LogsAroundAStep(Net):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.log("after", 1.0, batch_size=1)

    def on_before_optimizer_step(self, optimizer):
        self.log("between", 1.0, batch_size=1)

    def on_train_epoch_end(self):
        self.average += self.trainer.callback_metrics["train_loss_epoch"]


def test_another_hooks_logging_does_not_clear_a_sum_in_the_first_resumed_step():
    assert_resumes((1, 3), model=partial(LogsAroundAStep, manual=1))


class EndsEarly(Net):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 5 else None


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_epoch_that_a_hook_ends_steps_its_scheduler_once(interval, accumulation):
    def scheduler(optimizer, _):
        return {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": interval}

    model, options = partial(EndsEarly, scheduler), {"accumulate_grad_batches": accumulation}
    first = train(model=partial(model, at={"epoch_end": on_call(2, save)}), raises=Crash, **options)
    assert_continues(train(model=model, **options), first, train(model=model, resume="saved.ckpt", **options))


def test_what_a_start_hook_logs_a_second_time_is_not_kept():
    class Reporting(Net):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            self.trainer.callback_metrics["began_at"] = torch.tensor(self.global_step)  # as LearningRateMonitor does

    interrupted(11, model=Reporting)
    assert train(model=Reporting, resume="saved.ckpt", max_epochs=2).trainer.callback_metrics["began_at"] == 8
