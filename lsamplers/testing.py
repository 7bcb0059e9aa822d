"""Check that your own model and data resume exactly."""

import random
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from lsamplers.core.seeds import HostRandomness
from lsamplers.tools.tracing import Event, first_difference, recorder
from lsamplers.trainer.adapter.package import is_a, lightning_module
from lsamplers.trainer.mixin import ResumableMixin

__all__ = ["assert_exact_resume"]

_BRIEF = {"max_epochs": 2, "limit_train_batches": 8, "limit_val_batches": 2}
_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "devices": 1}


class _Interrupted(Exception):
    pass


def assert_exact_resume(
    make_model: Callable[[], Any], make_datamodule: Callable[[], Any], **trainer_options: Any
) -> None:
    """Train briefly in one go, then with interruptions, and raise `AssertionError` at the first thing that differs.

    Both factories are called anew for every run, after the same global seed, as in a restarted script. By default it
    trains 2 epochs of at most 8 batches on one device; `trainer_options` go to the Trainer and override that.
    """
    limits = {
        name: value for name, value in _BRIEF.items() if name != "max_epochs" or "max_steps" not in trainer_options
    }
    with TemporaryDirectory() as folder, HostRandomness(0):
        options = {**limits, **_QUIET, "default_root_dir": folder, **trainer_options}
        checkpoint = Path(folder) / "interrupted.ckpt"

        def train(stop_after: int | None = None, resume: bool = False) -> tuple[list[Event], Any]:
            return _train(make_model, make_datamodule, options, checkpoint, stop_after, resume)

        whole, datamodule = train()
        batches = [event for event in whole if event.kind == "training"]
        if len(batches) < 2:
            raise ValueError(f"The run has {len(batches)} training batch(es), too few to interrupt. Train for longer.")
        first_epoch = sum(event.epoch == batches[0].epoch for event in batches)
        for stop_after in sorted({max(1, first_epoch // 2), first_epoch, len(batches) * 3 // 4} - {0, len(batches)}):
            before, _ = train(stop_after)
            if difference := first_difference(whole[: len(before)], before, 0):
                cause = "a private generator that is unseeded or outlives a run, or a non-deterministic operation"
                found = difference.describe(cause, when="in the second run")
                raise AssertionError(f"Two runs differ even before any interruption. {found}")
            if difference := first_difference(whole, train(resume=True)[0], len(before)):
                found = difference.describe(_setup_at_fault(datamodule))
                raise AssertionError(f"Resuming after {stop_after} batches is not exact. {found}")


def _setup_at_fault(datamodule: Any) -> str | None:
    if not isinstance(datamodule, ResumableMixin):
        return "the DataModule lacks ResumableMixin"
    if datamodule.unmanaged_loaders:
        return "the loaders in unmanaged_loaders do not resume exactly"
    return None if datamodule.replay_rng else "replay_rng is off, so augmentation and dropout are not replayed"


def _made(name: str, make: Any, kind: str) -> Any:
    # A module is callable too.
    made = make() if callable(make) and not isinstance(make, torch.nn.Module) else None
    if not is_a(made, kind):
        found = f"is a {type(make).__name__}" if made is None else f"returns a {type(made).__name__}"
        raise ValueError(f"{name} must be a function that returns a new {kind}, but {found}.")
    return made


def _train(
    make_model: Callable[[], Any],
    make_datamodule: Callable[[], Any],
    options: dict[str, Any],
    checkpoint: Path,
    stop_after: int | None,
    resume: bool,
) -> tuple[list[Event], Any]:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    model = _made("make_model", make_model, "LightningModule")
    datamodule = _made("make_datamodule", make_datamodule, "LightningDataModule")
    lightning = lightning_module(model)
    record = recorder(lightning)

    class Interrupt(lightning.callbacks.Checkpoint):  # type: ignore[misc, name-defined]
        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            if sum(event.kind == "training" for event in record.events) == stop_after:
                trainer.save_checkpoint(checkpoint)
                raise _Interrupted

    given = deepcopy(options.get("callbacks") or [])
    callbacks = [*(given if isinstance(given, list) else [given]), record, Interrupt()]
    trainer = lightning.Trainer(**{**options, "callbacks": callbacks, "enable_checkpointing": True})
    if trainer.world_size > 1:
        raise ValueError(f"The Trainer has {trainer.world_size} processes, but this check runs in one. Pass devices=1.")
    with suppress(_Interrupted):
        trainer.fit(model, datamodule=datamodule, ckpt_path=checkpoint if resume else None)
    return record.events, datamodule
