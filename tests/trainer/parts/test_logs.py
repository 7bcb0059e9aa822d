"""What loggers and the progress bar are given goes on as it would have."""

from functools import partial

import pytest

from tests.support.crashes import CRASH_WARNINGS
from tests.support.lab import Crash, L, Net, interrupted, train
from tests.support.matrix import crash, on_call

pytestmark = CRASH_WARNINGS


class Rows(L.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.of_validation = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        if "each_batch" in metrics:
            self.of_validation.append((step, metrics["each_batch"]))


class LogsEachBatch(Net):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("each_batch", float(self.global_step), on_step=True, on_epoch=False, batch_size=1)
        self.log("shown", float(self.global_step), prog_bar=True, batch_size=1)


def rows(run):
    return run.trainer.logger.of_validation


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"check_val_every_n_epoch": 2},
        {"val_check_interval": 3, "reload_dataloaders_every_n_epochs": 1},
        {"reload_dataloaders_every_n_epochs": 2},
    ],
    ids=["each_epoch", "every_other", "reloaded_each_epoch", "reloaded_every_other"],
)
def test_validation_batches_are_logged_at_the_steps_they_would_have(options):
    setup = {"model": LogsEachBatch, "max_epochs": 4, "log_every_n_steps": 1, **options}
    whole = rows(train(logger=Rows(), **setup))
    for after in (12, 17):
        first = interrupted(after, logger=Rows(), **setup)
        second = interrupted(1, logger=Rows(), resume="saved.ckpt", **setup)
        assert rows(first) + rows(second) + rows(train(logger=Rows(), resume="saved.ckpt", **setup)) == whole


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_validation_that_is_repeated_is_logged_at_the_same_steps(accumulation):
    setup = {"val_check_interval": 3, "accumulate_grad_batches": accumulation, "log_every_n_steps": 1}
    whole = rows(train(model=LogsEachBatch, logger=Rows(), **setup))
    fails = partial(LogsEachBatch, at={"validation": on_call(8, crash)})
    saver = L.callbacks.OnExceptionCheckpoint(".", "saved")
    assert rows(train(model=fails, logger=Rows(), callbacks=[saver], raises=Crash, **setup)) == whole[:5]
    assert rows(train(model=LogsEachBatch, logger=Rows(), resume="saved.ckpt", **setup)) == whole[4:]


def test_the_last_validations_values_are_still_there_to_read():
    interrupted(11, model=LogsEachBatch)
    trainer = train(model=LogsEachBatch, resume="saved.ckpt", max_steps=13).trainer
    assert trainer.logged_metrics["shown"] == trainer.progress_bar_metrics["shown"] == 8
