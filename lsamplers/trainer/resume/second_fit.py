"""What a second `fit` on the same Trainer takes over from the first."""

from dataclasses import replace
from typing import Any

from lsamplers.core.stored import digest
from lsamplers.trainer.adapter import counters
from lsamplers.trainer.adapter.package import Trainer
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.datamodule_state import DataModuleState
from lsamplers.trainer.parts.optimization import Optimization
from lsamplers.trainer.tracker import Tracker


def optimization_setup(trainer: Trainer) -> str:
    """A digest of the optimizers and schedulers as `configure_optimizers` has just built them."""
    optimizers = [
        [type(each).__name__, [{**group, "params": list(map(id, group["params"]))} for group in each.param_groups]]
        for each in trainer.optimizers
    ]
    return digest([optimizers, [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]])


def _optimizers_and_schedulers(trainer: Trainer) -> list[Any]:
    return [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]


class EndedFit:
    def __init__(self, trainer: Trainer, tracker: Tracker, setup: str) -> None:
        self.trainer, self.tracker = trainer, tracker
        self._counters = trainer.current_epoch, trainer.global_step
        # After max_epochs, a new optimizer may well be the point of a second fit.
        inside_epoch = tracker.point is not None and tracker.point.inside_epoch
        self._setup = setup if inside_epoch or counters.is_stopping(trainer) else None
        self._stateful = _optimizers_and_schedulers(trainer)

    def can_be_continued(self) -> bool:
        """Not if the user has reset Lightning's counters."""
        return self._counters == (self.trainer.current_epoch, self.trainer.global_step)

    def continued(self, saved: RunState) -> RunState:
        """After whole epochs, the next fit starts from the weights that the hooks at the end of training left."""
        if self.tracker.is_untouched():
            self.tracker.part(DataModuleState).put_back()
        return (
            saved if self.tracker.phases.past_safe_point or self.tracker.point is None else replace(saved, tensors={})
        )

    def carry_optimization(self, setup: str) -> None:
        """Lightning builds new optimizers. If they are set up just as before, the user means the run to go on."""
        if setup == self._setup and self.tracker.is_untouched():
            for fresh, used in zip(_optimizers_and_schedulers(self.trainer), self._stateful, strict=True):
                if len(getattr(fresh, "param_groups", ())) == len(getattr(used, "param_groups", ())):
                    fresh.load_state_dict(used.state_dict())
            self.tracker.part(Optimization).put_schedules_back()
