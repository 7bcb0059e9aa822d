"""Validations inside a fit: when one is due, and what an interruption in the middle of one leads back to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lsamplers import ranks
from lsamplers.trainer import internals
from lsamplers.trainer.averaging import Swap
from lsamplers.trainer.safe_point import Owed

if TYPE_CHECKING:
    from lsamplers.trainer.run import Run

_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end")


class Validations:
    def __init__(self, run: Run) -> None:
        self.run, self.trainer = run, run.trainer
        self.owed: bool | None = None  # by the step before a resume
        self._polled_batches: list[float] = []
        self._began_at_safe_point = False
        self._swap: Swap | None = None

    def validate(self) -> None:
        self.run.seed("validation", internals.batches_done(self.trainer))
        internals.validate(self.trainer)

    def decide(self, due: bool) -> bool:
        trainer = self.trainer
        if self.owed is not None:
            due, self.owed = self.owed, None
        else:
            scheduled = due and (not trainer.should_stop or internals.validation_is_scheduled(trainer))
            if internals.seconds_since_validation(trainer) is not None:
                scheduled = bool(ranks.largest(scheduled))  # clocks differ
            if due and not scheduled and not internals.epoch_is_complete(trainer):
                self.run.tracker.stop()
            due |= scheduled
        if due:
            self.run.seed("validation", internals.batches_done(trainer))
        return due

    def started(self) -> None:
        """The user's hooks come next."""
        tracker = self.run.tracker
        self._began_at_safe_point, self._swap = not tracker.moving, Swap.if_possible(self.trainer)
        tracker.begin_moving(*_HOOKS)
        if self._swap is not None and tracker.snapshot is not None:
            tracker.snapshot.keep_parameters()
        # Ranks can only ask each other about signals in batches that all of them have.
        lengths = zip(*ranks.gather(list(self.trainer.num_val_batches)), strict=True)
        alone = ranks.process_count() == 1
        self._polled_batches = [min(each) if alone or max(each) != float("inf") else 0 for each in lengths]
        self.run.seed("validation start", internals.batches_done(self.trainer))

    def before_batch(self, batch: int, loader: int) -> None:
        if not self._began_at_safe_point or batch >= self._polled_batches[loader]:
            return
        if batch == 0 and ranks.largest(self._swap is not None and self._swap.is_in_effect()):
            self._polled_batches[loader] = 0  # signals wait until the live weights are back
        else:
            self.run.signals.poll()
            self.run.signals.act()

    def ended(self) -> None:
        """The callbacks' on_validation_end is next, then ModelCheckpoint's, and last the module's."""
        if self._swap is not None:
            self._swap.by_callback = False
        # The module's hook may need all that the validation has gathered, so until it has run a resume repeats both.
        repeatable = self._is_owed() or self._swap is not None
        if not (repeatable and internals.overrides(self.trainer.lightning_module, "on_validation_end")):
            self.finished()
            internals.set_seconds_since_validation(self.trainer, 0)  # Lightning does so only after the checkpoint

    def finished(self) -> None:
        tracker = self.run.tracker
        if self._began_at_safe_point:
            tracker.keep_what_moved()
            if self._is_owed():
                tracker.owe_less(Owed.STEP_END)
        self._began_at_safe_point, self._swap = False, None

    def _is_owed(self) -> bool:
        mark = self.run.tracker.mark
        return mark is not None and mark.point.owed is Owed.VALIDATION

    def failed(self) -> None:
        if self._swap is not None and self._swap.by_callback:
            self._swap.undo_if_stock()

    def problem(self) -> str | None:
        """Why a checkpoint written now cannot lead back to the live weights and their average."""
        if self._swap is None or not self._swap.is_in_effect():
            return None
        snapshot = self.run.tracker.snapshot
        restorable = not self._swap.by_callback and snapshot is not None and snapshot.has_parameters()
        return None if restorable else "other weights had been swapped in for a validation"
