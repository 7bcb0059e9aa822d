"""Validations inside a fit: when one is due, and what an interruption in the middle of one leads back to."""

from collections.abc import Callable
from dataclasses import dataclass

from lsamplers.trainer.adapter import counters, early_hooks, names
from lsamplers.trainer.adapter.package import Trainer, overrides
from lsamplers.trainer.adapter.patches import Patches
from lsamplers.trainer.checkpoint import Owed
from lsamplers.trainer.parts.averages import VALIDATION_HOOKS, Averages, may_swap
from lsamplers.trainer.parts.base import Work
from lsamplers.trainer.parts.model.unsaved_buffers import UnsavedBuffers
from lsamplers.trainer.phases import Phase, Phases
from lsamplers.trainer.signals import Signals
from lsamplers.trainer.tracker import Tracker

_END = "on_validation_end"


@dataclass
class _Validation:
    left: Phase
    loader: int = -1  # that of the last batch
    holds_signals: bool | None = None  # known once its first hooks have run


class Validations:
    def __init__(self, trainer: Trainer, phases: Phases, signals: Signals, seed: Callable[..., None]) -> None:
        self.trainer, self._phases, self._signals, self._seed = trainer, phases, signals, seed
        self.tracker: Tracker | None = None  # from the start of training
        self.owed: bool | None = None  # whether one was due after the step before a resume
        self._running: _Validation | None = None

    def validate(self) -> None:
        self._seed("validation", counters.batches_done(self.trainer))
        self.trainer.validating = True
        self.trainer.fit_loop.epoch_loop.val_loop.run()
        self.trainer.training = True

    def do_what_is_owed(self) -> None:
        """By the step before a checkpoint."""
        if not self._owes(Owed.NEXT_BATCH):
            self.trainer.fit_loop.epoch_loop.on_advance_end(names.fetcher(self.trainer))
        elif self.owed:
            self.validate()
        self.owed = None

    def decide(self, ask_lightning: Callable[[], bool]) -> bool:
        trainer, heartbeat = self.trainer, self._signals.heartbeat
        if self.owed is not None:
            due, self.owed = self.owed, None
        elif heartbeat.is_shared and names.validation_seconds(trainer) is not None:
            with Patches() as patches:  # clocks differ, so all ranks go by the last beat
                last = float("-inf" if heartbeat.read().validation_due else "inf")
                patches.replace(*names.last_validation_time.place(trainer), last)
                due = self._stop_if_unscheduled(ask_lightning())
        else:
            due = self._stop_if_unscheduled(ask_lightning())
        if due:
            self._seed("validation", counters.batches_done(trainer))
        return due

    def _stop_if_unscheduled(self, due: bool) -> bool:
        """Lightning adds a validation when a run stops, which the uninterrupted run does not have."""
        trainer = self.trainer
        may_be_extra = due and trainer.should_stop and not names.epoch_is_complete(trainer)()
        if may_be_extra and self.tracker is not None and not counters.validation_is_scheduled(trainer):
            self.tracker.stop()
        return due

    def started(self) -> None:
        """The user's hooks come next."""
        left = self._phases.now
        if left is Phase.TRIAL:
            return
        self._running = _Validation(left)
        self._signals.install()  # for the sanity check
        self._signals.heartbeat.send(holds_signals=True, stage=-1)
        if self.tracker is not None:
            if left in (Phase.SAFE, Phase.STEPPING, Phase.STOPPING):
                phase = left if left is Phase.STOPPING else Phase.VALIDATING
                self.tracker.begin(Work(phase, VALIDATION_HOOKS, swaps_weights=may_swap(self.trainer)))
            self._seed("validation start", counters.batches_done(self.trainer))

    def sit_out(self) -> None:
        """On a rank without validation data, where Lightning calls no hook. The others may have some."""
        if self._signals.heartbeat.is_shared and self._phases.now is not Phase.TRIAL:
            self.started()
            self._signals.wait_for_others()
            self.finished()

    def before_batch(self, loader: int) -> None:
        if self._running is not None:
            self._running.loader = loader
            self._signals.tick(loader, self._holds_signals(self._running))

    def after_loader(self) -> None:
        if self._running is not None:
            self._signals.wait_for_others(self._running.loader + 1, self._holds_signals(self._running))

    def after_batches(self) -> None:
        if self._running is not None:
            self._signals.wait_for_others(hold=True)

    def _holds_signals(self, running: _Validation) -> bool:
        """They wait until the live weights are back."""
        if running.holds_signals is None:
            running.holds_signals = self.tracker is not None and self.tracker.part(Averages).are_swapped_in()
        return running.holds_signals

    def ended(self) -> None:
        """The callbacks' on_validation_end is next, then ModelCheckpoint's, and last the module's."""
        if self._running is None:
            return
        users = (each for each in self.trainer.callbacks if early_hooks.is_users(each) and overrides(each, _END))
        self._finish_unless_hooks_follow(next(users, None))  # the first that may save

    def before_saving(self) -> None:
        if self._running is not None:
            saver, hook = next(early_hooks.running(self.trainer), (None, ""))
            if hook == _END:
                self._finish_unless_hooks_follow(saver)

    def _finish_unless_hooks_follow(self, saver: object) -> None:
        """They may need all that the validation has gathered, so until they have run a resume repeats both."""
        trainer, tracker = self.trainer, self.tracker
        if tracker is None:
            return
        repeatable = tracker.part(Averages).callbacks_swap_back() or self._owes(Owed.VALIDATION)
        follow = overrides(trainer.lightning_module, _END) or early_hooks.left_in_round(trainer, saver, _END)
        if not (repeatable and follow):
            self.finished()
            counters.set_seconds_since_validation(self.trainer, 0)  # Lightning does so only after the checkpoint

    def finished(self) -> None:
        running, self._running, tracker = self._running, None, self.tracker
        if running is None:
            return
        self._signals.heartbeat.send()
        if tracker is not None:
            tracker.part(Averages).validation_finished()
            if running.left is Phase.SAFE:
                tracker.part(UnsavedBuffers).after_validation()
                tracker.keep_work()
                if self._owes(Owed.VALIDATION):
                    tracker.now_owes(Owed.STEP_END)
            elif running.left is Phase.STEPPING:
                self._phases.enter(Phase.STEPPING)

    def _owes(self, owed: Owed) -> bool:
        return self.tracker is not None and self.tracker.point is not None and self.tracker.point.owed is owed
