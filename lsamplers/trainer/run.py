"""One fit: what happens at each place in Lightning's loops, in the order it gets there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from lsamplers.core import group
from lsamplers.trainer import failure
from lsamplers.trainer.adapter import combined, counters, names
from lsamplers.trainer.adapter.package import AnyCallback, is_ours, overrides
from lsamplers.trainer.adapter.patches import Patches
from lsamplers.trainer.checkpoint import Owed
from lsamplers.trainer.checkpointing import Checkpointing
from lsamplers.trainer.data import changing
from lsamplers.trainer.parts.base import Work
from lsamplers.trainer.parts.generators import Generators
from lsamplers.trainer.parts.model.parameters import Parameters
from lsamplers.trainer.parts.sums import Sums
from lsamplers.trainer.phases import Phase
from lsamplers.trainer.resume.second_fit import EndedFit

_STEP = Work(Phase.STEPPING)


class Run(Checkpointing):
    @contextmanager
    def training(self) -> Iterator[None]:
        trainer = self.trainer
        if self.feeds.are_lent or not any(map(is_ours, trainer.callbacks)):  # the Tuner puts the callbacks away
            with self.phases.trial():
                yield
            return
        with Patches() as patches:
            try:
                self._begin_training(patches)
                yield
                self.signals.uninstall()
            except BaseException:
                with suppress(Exception):  # a broken device or rank must not hide the error that is on its way
                    self._end_training(Phase.FAILED)
                raise
            self._end_training(Phase.ENDED)

    def before_sanity_check(self) -> None:
        if self.phases.now is not Phase.TRIAL:
            _ = self.tracker

    def _begin_training(self, patches: Patches) -> None:
        trainer, resume = self.trainer, self._resume
        if resume is not None and not resume.from_file and self._ended is not None:
            self._ended.carry_optimization(self._optimization_setup)
        self.validations.tracker = self.tracker
        self.signals.install()
        for part in self.tracker.parts:
            part.attach(patches)
        if resume is not None:
            resume.restore_trainer(self.tracker)
            if combined.loader_epochs(trainer)[0] != resume.loader_epoch():
                combined.drop_training_loaders(trainer)
        trainer.fit_loop.setup_data()
        if resume is not None:
            resume.warn_of_unmanaged(self.data.unresumable_loaders())
            drawn = self.data.generators.drawn.get("train_dataloader", {})
            self.tracker.part(Generators).leave_out(drawn if resume.reloads() else ())
        counters.forget_restart(trainer)
        self.feeds.lend()
        patches.callback(self.feeds.give_back)
        if overrides(trainer.lightning_module, "on_train_batch_end"):  # a callback costs every step six calls
            patches.enter_context(self._following_callbacks())
        if resume is None:
            self.tracker.reach(Owed.EPOCH_START, None)
        else:
            resume.restore_validation()
            if not resume.reloads():
                self.feeds.preview(lambda: resume.load_feeds(self.feeds, quiet=True))

    @contextmanager
    def _following_callbacks(self) -> Iterator[None]:
        trainer, last = self.trainer, AfterCallbacks(self)
        if not any(type(each) is AfterCallbacks for each in trainer.callbacks):
            trainer.callbacks.append(last)
        try:
            yield
        finally:
            trainer.callbacks = [each for each in trainer.callbacks if each is not last]

    def _end_training(self, phase: Phase) -> None:
        try:
            self.tracker.finish(failed=phase is Phase.FAILED)
        finally:
            self.phases.enter(phase)
        self._ended = EndedFit(self.trainer, self.tracker, self._optimization_setup)
        if phase is Phase.ENDED and self._resume is None and group.process_count() > 1:
            self.saving.gather_for_good(self.tracker.state())

    def must_reenter_epoch(self) -> bool:
        return self.is_training and self._resume is not None and self._resume.must_reenter_epoch()

    # An epoch

    def before_epoch(self) -> None:
        self.data.follow_dataset()

    def before_start_hooks(self) -> None:
        """Inside a resumed epoch they run again, for what they set."""
        resume = self._resume
        reenters = resume is not None and resume.point.inside_epoch
        if resume is not None and not reenters:
            resume.load_feeds(self.feeds)
        self.data.settle_seeds()
        if not reenters:
            self.data.repeat_early_resets()
            self.feeds.refresh(strict=False)
        combined.update_lengths(self.trainer)
        if not reenters:
            self.tracker.reach(Owed.EPOCH_START, self.feeds.marks())
            if resume is not None:
                resume.announce(self.feeds, 0)
            self._resume = None
        self.tracker.begin(Work(Phase.STARTING, ("on_train_epoch_start",), runs_twice=reenters))
        for feed in self.feeds:
            feed.before_start_hooks(self.trainer.current_epoch, 0 if resume is None else resume.start_skips(feed.name))
        self.data.seed("epoch start")

    def after_start_hooks(self) -> None:
        for feed in self.feeds:
            feed.after_start_hooks()
        if self._resume is not None:
            self._resume.undo_start_hooks(self.tracker)
        self.data.follow_dataset()

    def begin_epoch(self) -> int:
        """The first fetch is next. Returns the number of batches already fetched."""
        trainer, resume, fetched, owed = self.trainer, self._resume, 0, Owed.NEXT_BATCH
        if resume is None:
            self.feeds.refresh(strict=True)
        else:
            self.feeds.attributes.pass_on_batch_size()
        index_holds = resume is None or resume.load_feeds(self.feeds)
        self.feeds.open()
        self.data.repeat_early_resets()
        if combined.update_lengths(trainer) and trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
        if resume is not None:
            point, self.validations.owed = resume.reenter_epoch(self.feeds, index_holds)
            fetched, owed = point.fetched, point.owed
            resume.announce(self.feeds, point.batch)
        self._first_batch = counters.batches_done(trainer)
        self.feeds.set_limit(trainer.num_training_batches)
        names.fetcher(trainer).fetched = fetched
        self.tracker.reach(owed, self.feeds.marks())
        self._resume = None
        if not (names.batch_progress(trainer).is_last_batch or counters.is_stopping(trainer)):
            self.signals.act_during(chain.from_iterable(feed.source.catch_up() for feed in self.feeds))
        return fetched

    def before_batch(self) -> bool:
        """Returns whether the epoch has another batch."""
        if self.phases.now is Phase.SAFE:
            self.signals.act()
        if self.feeds.have_changes() and not changing.carry_out(self.tracker, self.validations):
            return False
        self.tracker.begin(_STEP)
        return True

    def after_fetch(self) -> None:
        self.data.seed("step", counters.batches_done(self.trainer))

    def batch_ended(self, arguments: tuple[Any, ...]) -> None:
        if self.tracker.part(Parameters).step_is_whole():
            self.tracker.reach_by_step(combined.fetch_of_last_batch(self.trainer))
            self.hooks.batch_end = arguments
            self.signals.poll()

    def after_batch(self) -> None:
        self.hooks.batch_end = None
        if self.phases.now is Phase.SAFE:
            self.signals.act()

    def epoch_cut_short(self) -> None:
        """Where `on_train_batch_start` has returned -1, Lightning has stepped the schedulers as for a last batch."""
        if counters.ended_with_batch_left_out(self.trainer) and self.tracker.part(Parameters).step_is_whole():
            self.tracker.reach(Owed.NEXT_BATCH, combined.fetch_of_last_batch(self.trainer))

    def after_step(self) -> None:
        self.tracker.now_owes(Owed.NEXT_BATCH)

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        trainer, tracker = self.trainer, self.tracker
        if not names.epoch_is_complete(trainer)() and counters.is_stopping(trainer):
            tracker.stop()
        else:
            tracker.take_changes()
            tracker.begin(Work(Phase.ENDING, ("on_train_epoch_end",)))
            for feed in self.feeds:
                feed.finish_epoch()
            tracker.part(Generators).after_passes(self.feeds.seeded_generators)
        try:
            with tracker.part(Sums).all_logged(), self._following_callbacks():
                self.data.seed("epoch end")
                yield
        except Exception:
            if 0 < self._first_batch == counters.batches_done(trainer):
                failure.explain_end_without_steps()
            raise

    def after_end_hooks(self) -> None:
        if self.phases.now is Phase.ENDING:
            self.feeds.refresh(strict=False)
            self.tracker.reach(Owed.EPOCH_PLATEAU, None)

    def after_epoch(self) -> None:
        if self.phases.now is Phase.BETWEEN:
            self.tracker.reach(Owed.EPOCH_START, None)
        self.signals.act_now()


class AfterCallbacks(AnyCallback):
    """Comes after all others, where a hook of the LightningModule follows."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._run.hooks.batch_end = None

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._run.is_training:
            self._run.hooks.follow("on_train_epoch_end", self._run.after_end_hooks)
