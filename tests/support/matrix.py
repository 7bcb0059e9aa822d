"""The resume matrix: settings of a run, and the ways in which a checkpoint comes about."""

import os
import signal
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.support.lab import CombinedLoader, Crash, Data, L, Net, Noisy, assert_continues, shuffled, train

PATH = "saved.ckpt"


def scheduled(make, **config):
    return partial(Net, lambda optimizer, trainer: {"scheduler": make(optimizer, trainer), **config})


def decay(optimizer, _):
    return lr_scheduler.StepLR(optimizer, 1, 0.9)


def plateau(optimizer, _):
    # No loss improves by 99%, so each step lowers the rate; and the best value seen goes into the rate as well.
    class Plateau(lr_scheduler.ReduceLROnPlateau):
        def step(self, metrics):
            super().step(metrics)
            self.optimizer.param_groups[0]["lr"] *= 1 + 0.01 * float(metrics)

    return Plateau(optimizer, factor=0.9, patience=0, threshold=0.99)


def linear_to_zero(optimizer, trainer):
    total = trainer.estimated_stepping_batches
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (total + 9))


def loaders(make):
    return partial(Data, make)


def two(mode):
    return loaders(
        lambda data: CombinedLoader(
            {
                "a": shuffled(Noisy(11 + 19 * (mode == "min_size"))),
                "b": shuffled(data.dataset, 3 + (mode != "min_size")),
            },
            mode,
        )
    )


class Reloading(Data):
    def train_dataloader(self):
        self.dataset.size = 30 + 4 * self.trainer.current_epoch
        return shuffled(self.dataset)

    def val_dataloader(self):
        return DataLoader(Noisy(8 + self.trainer.current_epoch), 4)


class Growing(Data):
    def state_dict(self):
        return {"size": self.dataset.size}

    def load_state_dict(self, state):
        self.dataset.size = state["size"]


def growing_in(hook):
    class Grows(Net):
        def visit(self, place):
            if place == hook:
                (self.trainer.datamodule or self.data).dataset.size += 3
            super().visit(place)

    return Grows


class Unhooked(Net):
    on_validation_end = L.LightningModule.on_validation_end


SETTINGS = {
    "no_validation": {"limit_val_batches": 0},
    "validation_per_epoch": {},
    "validation_inside_epochs": {"val_check_interval": 3},
    "no_validation_hook": {
        "val_check_interval": 3,
        "model": partial(
            Unhooked,
            lambda *given: {"scheduler": plateau(*given), "monitor": "val_loss", "interval": "step", "strict": False},
        ),
    },
    "validation_by_fraction": {"val_check_interval": 0.5},
    "validation_across_epochs": {"val_check_interval": 5, "check_val_every_n_epoch": None},
    "validation_every_2_epochs": {"check_val_every_n_epoch": 2},
    "validation_by_time": {"val_check_interval": timedelta(seconds=2500)},
    "by_time_without_hook": {"val_check_interval": timedelta(seconds=2500), "model": Unhooked},
    "max_steps": {"max_steps": 21, "max_epochs": -1},
    "accumulation": {"accumulate_grad_batches": 3},
    "validation_inside_accumulation": {"accumulate_grad_batches": 3, "val_check_interval": 2},
    "scheduled_accumulation": {"callbacks": lambda: [L.callbacks.GradientAccumulationScheduler({1: 2, 2: 3})]},
    "early_stopping": {"val_check_interval": 2, "callbacks": lambda: [L.callbacks.EarlyStopping("val_loss", 1e9, 9)]},
    "limit_train_batches": {"limit_train_batches": 7},
    "overfit_batches": {"overfit_batches": 7},
    "step_scheduler": {"model": scheduled(decay, interval="step")},
    "epoch_scheduler": {"model": scheduled(decay)},
    "epoch_plateau": {"model": scheduled(plateau, monitor="val_loss")},
    "step_plateau": {
        "model": scheduled(plateau, monitor="val_loss", interval="step", strict=False),
        "val_check_interval": 2,
    },
    "step_plateau_on_training_loss": {"model": scheduled(plateau, monitor="train_loss_step", interval="step")},
    "plateau_on_epoch_mean": {"model": scheduled(plateau, monitor="train_loss_epoch"), "limit_val_batches": 0},
    "estimated_stepping_batches": {"model": scheduled(linear_to_zero, interval="step")},
    "reload_every_epoch": {"data": Reloading, "reload_dataloaders_every_n_epochs": 1},
    "reload_every_2_epochs": {
        "data": Reloading,
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 4,
        "model": scheduled(plateau, monitor="val_loss"),
    },
    "growth_at_epoch_end": {"data": Growing, "model": growing_in("epoch_end")},
    "growth_at_epoch_start": {"data": Growing, "model": growing_in("epoch_start")},
    "list": {"data": loaders(lambda data: [shuffled(data.dataset), shuffled(Noisy(30))])},
    "dict": {"data": loaders(lambda data: {"a": shuffled(data.dataset), "b": [shuffled(Noisy(9))]})},
    "min_size": {"data": two("min_size")},
    "max_size": {"data": two("max_size")},
    "max_size_cycle": {"data": two("max_size_cycle")},
    "manual": {"model": partial(Net, lambda optimizer, _: decay(optimizer, _), manual=1)},
    "manual_accumulation": {"model": partial(Net, manual=2)},
    "bf16": {"precision": "bf16-mixed"},
    "workers": {"data": loaders(lambda data: shuffled(data.dataset, num_workers=2))},
    "persistent_workers": {
        "data": loaders(lambda data: shuffled(data.dataset, num_workers=2, persistent_workers=True))
    },
}


def save(trainer):
    trainer.save_checkpoint(PATH)
    raise Crash


def crash(_):
    raise Crash


def on_call(number, action):
    calls = iter(range(1, 10**6))
    return lambda trainer: action(trainer) if next(calls) == number else None


class CrashAfterSaving(L.callbacks.ModelCheckpoint):
    def __init__(self, saves=1, **options):
        super().__init__(".", "saved", enable_version_counter=False, **options)
        self.left = saves

    def _save_checkpoint(self, *arguments):
        super()._save_checkpoint(*arguments)
        self.left -= 1
        if not self.left:
            raise Crash


def on_exception(raises=Crash, **at):
    return {"at": at, "callbacks": [L.callbacks.OnExceptionCheckpoint(".", "saved")], "raises": raises}


def checkpointed(saves=1, **options):
    return {"callbacks": [CrashAfterSaving(saves, **options)], "raises": Crash}


def in_hook(hook, call):
    return {"at": {hook: on_call(call, save)}, "raises": Crash}


def stop(trainer):
    trainer.should_stop = True


# Each takes the global steps at the end of the first epoch and in the middle of the second.
ORIGINS = {
    "steps": lambda end, middle: checkpointed(every_n_train_steps=middle),
    "steps_on_last_batch": lambda end, middle: checkpointed(every_n_train_steps=end),
    "time": lambda *_: checkpointed(train_time_interval=timedelta(seconds=9500)),
    "epoch_end": lambda *_: checkpointed(2, save_on_train_epoch_end=True),
    "validation_end": lambda *_: checkpointed(save_on_train_epoch_end=False),
    "on_train_epoch_start": lambda *_: in_hook("epoch_start", 2),
    "on_train_batch_start": lambda *_: in_hook("batch_start", 13),
    "training_step": lambda *_: in_hook("step", 10),
    "on_train_batch_end": lambda *_: in_hook("batch_end", 12),
    "on_train_epoch_end": lambda *_: in_hook("epoch_end", 2),
    "exception_in_step": lambda *_: on_exception(step=on_call(13, crash)),
    "exception_in_loader": lambda *_: on_exception() | {"fail_loader": True},
    "exception_in_validation": lambda *_: on_exception(validation=on_call(4, crash)),
    "exception_at_epoch_end": lambda *_: on_exception(epoch_end=on_call(1, crash)),
    "sigterm": lambda *_: on_exception(SystemExit, step=on_call(10, lambda _: os.kill(os.getpid(), signal.SIGTERM))),
    "max_steps": lambda end, middle: {
        "at": {"batch_start": on_call(1, lambda t: setattr(t.fit_loop.epoch_loop, "max_steps", middle))}
    },
    "max_time": lambda *_: {"max_time": timedelta(seconds=12_500)},
    "should_stop": lambda *_: {"at": {"batch_end": on_call(13, stop)}},
    "finished": lambda *_: {
        "at": {"epoch_start": on_call(2, lambda trainer: setattr(trainer.fit_loop, "max_epochs", 2))}
    },
}


NEEDS_VALIDATION = ("validation_end", "exception_in_validation")


def run_under(setting, at=None, callbacks=(), fail_loader=False, **more):
    options = {"data": Data, "model": Net, "callbacks": list, **setting}
    if isinstance(options.get("val_check_interval"), timedelta) and L.__version__ < "2.6":
        pytest.skip("Lightning has time-based validation from 2.6 on")

    def data():
        made = options["data"]()
        if fail_loader:  # on one sample of the second epoch, in workers too
            visits = []
            made.dataset.fails_on = lambda index: (
                index == 5 and (visits.append(1) or len(visits) > 1 or made.trainer.current_epoch > 0)
            )
        return made

    setup = {
        "data": data,
        "model": partial(options["model"], at=at),
        "callbacks": [*options["callbacks"](), *callbacks],
    }
    setup |= {name: options[name]() for name in ("plugins", "strategy") if name in options}  # each serves one Trainer
    return train(**options | setup | more)


def assert_origin_resumes(setting, origin, whole):
    """Interrupt a run in this way, resume it, and compare with the `whole` one."""
    Path(PATH).unlink(missing_ok=True)  # OnExceptionCheckpoint would resume from it
    steps = [[event.global_step for event in whole.events if event.epoch == epoch] for epoch in (0, 1)]
    first = run_under(setting, **ORIGINS[origin](steps[0][-1], steps[1][len(steps[1]) // 2]))
    if first.error is None:
        first.trainer.save_checkpoint(PATH)
    assert 0 < len(first.model.seen) < len(whole.model.seen)
    assert_continues(whole, first, run_under(setting, resume=PATH))
