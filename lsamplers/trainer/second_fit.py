"""What a second `fit` on the same Trainer takes over from the first."""

from typing import Any

from lsamplers.stored import State, digest
from lsamplers.trainer import internals
from lsamplers.trainer.tracker import Tracker


def optimization_setup(trainer: Any) -> str:
    """A digest of the optimizers and schedulers as `configure_optimizers` has just built them."""
    optimizers = [
        [
            type(optimizer).__name__,
            [{**group, "params": list(map(id, group["params"]))} for group in optimizer.param_groups],
        ]
        for optimizer in trainer.optimizers
    ]
    return digest([optimizers, [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]])


def _optimizers_and_schedulers(trainer: Any) -> list[Any]:
    return [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]


class EndedFit:
    def __init__(self, trainer: Any, tracker: Tracker, setup: str) -> None:
        self.trainer, self.tracker = trainer, tracker
        self._counters = trainer.current_epoch, trainer.global_step
        # After max_epochs, a new optimizer may well be the point of a second fit.
        inside_epoch = tracker.mark is not None and tracker.mark.point.inside_epoch
        self._setup = setup if inside_epoch or internals.is_stopping(trainer) else None
        self._stateful = _optimizers_and_schedulers(trainer)

    def can_be_continued(self) -> bool:
        """Not if the user has reset Lightning's counters."""
        return self._counters == (self.trainer.current_epoch, self.trainer.global_step)

    def continued(self, saved: State) -> State:
        """After whole epochs, the next fit starts from the weights that the hooks at the end of training left."""
        return saved if self.tracker.moving or self.tracker.mark is None else {**saved, "tensors": {}}

    def undo_partial_epoch_end(self) -> None:
        if self.tracker.snapshot is not None and self.tracker.is_untouched():
            self.tracker.snapshot.restore_datamodule()

    def carry_optimization(self, setup: str) -> None:
        """Lightning builds new optimizers. If they are set up just as before, the user means the run to go on."""
        trainer, snapshot = self.trainer, self.tracker.snapshot
        if setup == self._setup and self.tracker.is_untouched():
            for fresh, used in zip(_optimizers_and_schedulers(trainer), self._stateful, strict=True):
                if len(getattr(fresh, "param_groups", ())) == len(getattr(used, "param_groups", ())):
                    fresh.load_state_dict(used.state_dict())
            if snapshot is not None:
                snapshot.restore_schedules()
