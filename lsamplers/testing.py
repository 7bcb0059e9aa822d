"""Check that your own model and data resume exactly."""

import inspect
import os
import random
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.spawn import start_processes

from lsamplers.core import group
from lsamplers.core.seeds import HostRandomness
from lsamplers.tools import suspects
from lsamplers.tools.tracing import Event, first_difference, recorder
from lsamplers.trainer.adapter.package import is_a, lightning_module
from lsamplers.trainer.options import Controls, options_of

__all__ = ["assert_exact_resume"]

_BRIEF = {"max_epochs": 2, "limit_train_batches": 8, "limit_val_batches": 2}
_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "devices": 1}


class _Interrupted(Exception):
    pass


def assert_exact_resume(
    make_model: Callable[[], Any], make_datamodule: Callable[[], Any] | None = None, **trainer_options: Any
) -> None:
    """Train briefly in one go, then with interruptions, and raise `AssertionError` at the first thing that differs.

    Both factories are called anew for every run, after the same global seed, as in a restarted script. With
    `callbacks=[ExactResume()]`, the second may return the training loaders, or be left out if the model has them.
    By default it trains 2 epochs of at most 8 batches on one device; `trainer_options` go to the Trainer and override
    that. For several devices it starts the ranks itself, unless a launcher such as torchrun has.
    """
    limits = {
        name: value for name, value in _BRIEF.items() if name != "max_epochs" or "max_steps" not in trainer_options
    }
    if root := trainer_options.pop("default_root_dir", None):
        os.makedirs(root, exist_ok=True)
    with TemporaryDirectory(dir=root) as folder, HostRandomness(0):
        check = _Check(make_model, make_datamodule, {**limits, **_QUIET, **trainer_options}, Path(folder))
        problem = check.on_all_ranks()
    if problem:
        raise AssertionError(problem)


class _Trained(NamedTuple):
    events: list[Event]
    snapshots: dict[int, suspects.Snapshot]  # by the identity of each event
    setup_fault: str | None


@dataclass
class _Check:
    make_model: Callable[[], Any]
    make_data: Callable[[], Any] | None
    options: dict[str, Any]
    folder: Path

    def on_all_ranks(self) -> str | None:
        trainer = self._trainer(lightning_module(self._model()), [])
        if trainer.world_size == 1 or trainer.strategy.cluster_environment.creates_processes_externally:
            return self._first_problem()
        if trainer.num_nodes > 1:
            raise ValueError(f"num_nodes is {trainer.num_nodes}, so start this script on each, as with torchrun.")
        # A fork takes lambdas along, but does not survive an accelerator's driver.
        method = "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"
        arguments = trainer.strategy.cluster_environment.main_port, trainer.world_size
        start_processes(self._as_rank, arguments, trainer.world_size, start_method=method)
        return (self.folder / "problem").read_text()

    def _as_rank(self, rank: int, port: int, ranks: int) -> None:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork either
        if isinstance(strategy := self.options.get("strategy", "auto"), str):  # these ranks last for all the runs
            self.options["strategy"] = re.sub("^(auto|ddp_spawn|ddp_fork|ddp_notebook)", "ddp", strategy)
        problem = self._first_problem()
        if not rank:
            (self.folder / "problem").write_text(problem or "")
        group.gather(None)  # a rank that exits early breaks the others' connections

    def _first_problem(self) -> str | None:
        whole = self._train()
        self.folder = group.from_first(self.folder)
        batches = [event for event in whole.events if event.kind == "training"]
        if len(batches) < 2:
            raise ValueError(f"The run has {len(batches)} training batch(es), too few to interrupt. Train for longer.")
        first_epoch = sum(event.epoch == batches[0].epoch for event in batches)
        for stop_after in sorted({max(1, first_epoch // 2), first_epoch, len(batches) * 3 // 4} - {0, len(batches)}):
            before = self._train(stop_after)
            done, cause = len(before.events), "state that is unseeded or outlives a run, or a non-deterministic kernel"
            if found := _compared(whole._replace(events=whole.events[:done]), before, 0, cause, "in the second run"):
                return f"Two runs differ even before any interruption{found}"
            if found := _compared(whole, self._train(resume=True), done, whole.setup_fault, "after resuming"):
                return f"Resuming after {stop_after} batches is not exact{found}"
        return None

    def _model(self) -> Any:
        return _made("make_model", self.make_model, "LightningModule")

    def _trainer(self, lightning: Any, ours: list[Any]) -> Any:
        options = {name: each if name == "logger" else deepcopy(each) for name, each in self.options.items()}
        given = options.get("callbacks") or []
        options["callbacks"] = [*(given if isinstance(given, list) else [given]), *ours]
        return lightning.Trainer(**{**options, "default_root_dir": self.folder, "enable_checkpointing": True})

    def _train(self, stop_after: int | None = None, resume: bool = False) -> _Trained:
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        model = self._model()
        data = None if self.make_data is None else _made("make_datamodule", self.make_data, None)
        lightning, checkpoint = lightning_module(model), self.folder / "interrupted.ckpt"
        record, snapshots = recorder(lightning), {}

        class Watch(lightning.callbacks.Checkpoint):  # type: ignore[misc, name-defined]
            def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
                self.before_step = suspects.snapshot(trainer)

            def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
                snapshots[id(record.events[-1])] = self.before_step
                if sum(event.kind == "training" for event in record.events) == stop_after:
                    trainer.save_checkpoint(checkpoint)
                    raise _Interrupted

            def on_validation_end(self, trainer: Any, *_: Any) -> None:
                if not trainer.sanity_checking:
                    snapshots[id(record.events[-1])] = suspects.snapshot(trainer)

        trainer = self._trainer(lightning, [record, Watch()])
        # The file is our own, and hyperparameters may hold any object.
        trust = {"weights_only": False} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
        with suppress(_Interrupted):
            trainer.fit(model, data, ckpt_path=checkpoint if resume else None, **trust)
        holders = [each for each in (*trainer.callbacks, data) if isinstance(each, Controls)]
        return _Trained(record.events, snapshots, _setup_at_fault(holders))


def _compared(whole: _Trained, other: _Trained, done: int, cause: str | None, when: str) -> str | None:
    """The first difference of any rank. All get the same answer, so that they stop together."""
    found = None
    if difference := first_difference(whole.events, other.events, done):
        then, now = whole.snapshots.get(id(difference.expected)), other.snapshots.get(id(difference.found))
        in_data = difference.aspect in ("samples", "batch contents")
        named = suspects.differing(then, now, in_data) if then and now else []
        text = difference.describe(cause, when)
        if named:
            text += f" These attributes differ there: {', '.join(named[:6])}{', ...' if named[6:] else '.'}"
        # One rank's fault gives all of them other weights, so the one with the most to show is reported.
        found = whole.events.index(difference.expected), not in_data, -len(named), group.process_rank(), text
    if (first := min(filter(None, group.gather(found)), default=None)) is None:
        return None
    return f" on rank {first[3]}. {first[4]}" if group.process_count() > 1 else f". {first[4]}"


def _setup_at_fault(holders: list[Controls]) -> str | None:
    if not holders:
        return "the DataModule lacks ResumableMixin, and the Trainer has no ExactResume callback"
    options = options_of(*holders)
    if options.unmanaged_loaders:
        return "the loaders in unmanaged_loaders do not resume exactly"
    return None if options.replay_rng else "replay_rng is off, so augmentation and dropout are not replayed"


def _made(name: str, make: Any, kind: str | None) -> Any:
    # A module is callable too.
    made = make() if callable(make) and not isinstance(make, torch.nn.Module) else None
    if made is None or (kind and not is_a(made, kind)):
        found = f"is a {type(make).__name__}" if made is None else f"returns a {type(made).__name__}"
        raise ValueError(f"{name} must be a function that returns a new {kind or 'DataModule or loader'}, but {found}.")
    return made
