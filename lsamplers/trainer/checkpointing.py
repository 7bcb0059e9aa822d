"""What one fit is made of, and the checkpoints that it reads and writes. `run.py` adds its training."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from lsamplers.core import group
from lsamplers.core.stored import State
from lsamplers.trainer import checkpoint, failure
from lsamplers.trainer.adapter import counters, names
from lsamplers.trainer.adapter.early_hooks import EarlyHooks
from lsamplers.trainer.adapter.package import Trainer, saves_on_exception
from lsamplers.trainer.adapter.patches import Patches
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.data.run_data import RunData
from lsamplers.trainer.options import Controls
from lsamplers.trainer.parts import optimization
from lsamplers.trainer.parts.averages import Averages
from lsamplers.trainer.parts.generators import of_loaders_owner
from lsamplers.trainer.phases import OVER, Phase, Phases
from lsamplers.trainer.resume.reading import Reading, require_the_same
from lsamplers.trainer.resume.resuming import Resume
from lsamplers.trainer.resume.second_fit import EndedFit, optimization_setup
from lsamplers.trainer.saving import Saving
from lsamplers.trainer.signals import Signals
from lsamplers.trainer.tracker import Tracker
from lsamplers.trainer.validating import Validations


class Checkpointing:
    def __init__(
        self, trainer: Trainer, controls: list[Controls], patches: Patches, earlier: "Checkpointing | None"
    ) -> None:
        self.trainer, self._patches = trainer, patches
        self.phases, self.signals = Phases(), Signals(trainer)
        self.data = RunData(trainer, controls, self.phases, self.signals.heartbeat, patches)
        self.feeds, self.saving = self.data.feeds, Saving(self.data.feeds)
        self.hooks = EarlyHooks(trainer, patches)
        self.validations = Validations(trainer, self.phases, self.signals, self.data.seed)
        self._reading: Reading | None = None
        self._resume: Resume | None = None
        self._ended: EndedFit | None = None  # this fit's end, or until it trains that of the one before
        self._optimization_setup = ""
        patches.replace(self, "is_attached", True)
        if earlier is not None and earlier.trainer is trainer and earlier.data.owner is self.data.owner:
            self._continue(earlier)

    is_attached = False
    """Whether its fit is running."""

    @cached_property
    def tracker(self) -> Tracker:
        """It is made for the sanity check, or else as training begins."""
        return Tracker(self.trainer, self.phases, self.feeds)

    @property
    def is_training(self) -> bool:
        return self.feeds.are_lent and self.phases.now is not Phase.TRIAL

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled Trainer or DataModule leaves the run behind

    # Reading

    def _continue(self, earlier: "Checkpointing") -> None:
        ended = earlier._ended
        if ended is not None and ended.can_be_continued() and (saved := earlier._state()) is not None:
            self._ended, saved = ended, saved if earlier.validations.tracker is None else ended.continued(saved)
            self._begin_resuming(Resume(self.trainer, saved, from_file=False))

    def _begin_resuming(self, resume: Resume) -> None:
        self.phases.enter(Phase.RESUMING)
        self._resume = resume
        self.data.resume_from(resume.saved)

    def optimizers_built(self) -> None:
        self._optimization_setup = optimization_setup(self.trainer)

    def before_reading(self, found: bool) -> None:
        if self.phases.now is not Phase.TRIAL:
            require_the_same("whether there is one", found)

    def checkpoint_read(self) -> None:
        if self.phases.now is not Phase.TRIAL and (loaded := names.loaded_checkpoint(self.trainer)):
            self._reading = Reading(self.trainer, loaded)

    def receive_checkpoint(self, loaded: State) -> None:
        if self._reading is not None:
            self._begin_resuming(Resume(self.trainer, checkpoint.read(loaded), True, self._reading.as_read))

    def checkpoint_restored(self) -> None:
        reading, self._reading = self._reading, None
        if reading is not None:
            reading.restore_precision()
        if reading is not None and reading.progress_was_changed():  # the user's hooks outrank our safe point
            self._begin_resuming(Resume(self.trainer, None, from_file=True))
        elif reading is not None and reading.lacks_optimizers() and self._resume and self._resume.saved:
            self._resume.saved.inner_optimizers = {}
        if reading is not None and self._resume and self._resume.saved:
            counters.skip_sanity_check(self.trainer)

    @contextmanager
    def undoing_trial(self) -> Iterator[None]:
        if self._reading is not None:
            raise RuntimeError(
                "A LearningRateFinder or BatchSizeFinder ran while resuming, which makes Lightning drop the "
                "checkpoint's optimizer and progress. Leave that callback out when passing ckpt_path."
            )
        with self.phases.trial():
            yield

    def saved_bucket_order(self) -> list[str] | None:
        return None if self._resume is None or self._resume.saved is None else self._resume.saved.bucket_order

    def loader_epoch(self) -> int:
        """The epoch that train_dataloader() sees: on resume, the one it saw when it was last called."""
        resume = self._resume
        return resume.loader_epoch() if resume and self.validations.tracker else self.trainer.current_epoch

    def build_loaders(self, build: Callable[[], Any]) -> Any:
        resume, generators = self._resume, self.data.generators
        call = partial(generators.call, "train_dataloader", build)
        if resume is not None and resume.saved is not None and resume.from_file and not self.feeds.are_lent:
            repeat = partial(generators.repeat, "train_dataloader", build)
            call = partial(call, of_loaders_owner(self.trainer, resume.saved)) if resume.reloads() else repeat
        return self.data.build(call, resuming=resume is not None)

    # Saving

    def failed(self, error: BaseException) -> None:
        self.phases.enter(Phase.FAILED)
        self.hooks.failed(error)
        if self.validations.tracker is None:
            failure.forbid_saving(self.trainer, self._patches, failure.TOO_EARLY)
        else:
            self.tracker.part(Averages).undo_stock_swap()
            if saves_on_exception(self.trainer) and not self._others_failed_too():
                failure.go_on_alone(self.trainer, self._patches)
        if requeue := self.signals.waiting_requeue():
            self._requeue_alone(requeue)

    def _requeue_alone(self, requeue: Callable[[], None]) -> None:
        """The other ranks may not have had the signal. What goes wrong here must not hide the error."""
        with Patches() as patches, suppress(Exception):
            self._others_failed_too()  # for their states
            if self.trainer.is_global_zero:
                failure.go_on_alone(self.trainer, patches)
                requeue()

    def _others_failed_too(self) -> bool:
        if group.process_count() == 1 or (self.signals.raised and self.is_attached):
            return True
        return self.saving.meet_after_failure(self._own_state())

    def _is_interrupted(self) -> bool:
        return self.signals.raised or self.phases.now is Phase.FAILED

    def write_file(self, path: object, save: Callable[[], None]) -> None:
        if self._is_interrupted() and failure.is_too_early_for_shards(self.trainer):
            failure.report_unwritten(path, failure.NO_STEP_YET)
        else:
            self.validations.before_saving()
            self.saving.on_all_ranks(save)

    def dump_checkpoint(self, dump: Callable[[], State]) -> State:
        """For a whole one. Nobody resumes from the weights alone."""
        if self.is_training and not self.phases.past_safe_point:
            self.hooks.run_callbacks()
        # After an exception the other ranks are elsewhere, and a hook that logs might wait for them.
        may_run_hooks = self.phases.now is not Phase.FAILED or group.process_count() == 1
        if may_run_hooks and self.hooks.finish_batch(lightning_will_call=self.phases.now not in OVER):
            self.tracker.record_again()
        # The run that was never interrupted lacks this save, and so what saving does to an optimizer.
        with optimization.without_empty_steps(self.trainer.optimizers if self._is_interrupted() else []) as unbegun:
            dumped = dump()
        if self._reading is not None:
            dumped.update(names.loaded_checkpoint(self.trainer))  # the optimizer and counters are not restored yet
        else:
            self._write(dumped, unbegun)
        return dumped

    def save_after_fit(self, dumped: State) -> None:
        self.hooks.follow("on_save_checkpoint", lambda: self._write(dumped))

    def _write(self, dumped: State, unbegun_optimizers: Iterable[int] = ()) -> None:
        if self.phases.now is not Phase.TRIAL and (state := self._state()) is not None:
            checkpoint.write(dumped, replace(state, unbegun_optimizers=list(unbegun_optimizers)))
            if self._resume is None:
                self.tracker.amend(dumped)

    def _state(self) -> RunState | None:
        if self._resume is not None:
            return self._resume.saved
        if self.phases.now is Phase.FAILED and self.validations.tracker is not None:
            self._others_failed_too()
        return (state := self._own_state()) and self.saving.completed(state)

    def _own_state(self) -> RunState | None:
        if self._resume is not None or self.validations.tracker is None or self.tracker.point is None:
            return None
        state = self.tracker.state()
        state.data_seeds, state.step_seeds = self.data.seeds.data, self.data.seeds.steps
        state.build_generators = [self.data.generators.drawn]
        if self.hooks.owes_batch_end():
            state.inexact = "the LightningModule's or a callback's on_train_batch_end had not run for the last step"
        return state
