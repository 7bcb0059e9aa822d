"""One DataModule under one Trainer: what happens at each place in Lightning's loops, in the order it gets there."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

from lsamplers import ranks
from lsamplers.errors import StateMismatchError
from lsamplers.loading.loader import STATE_FOLLOWS
from lsamplers.permutation import derive_key
from lsamplers.stored import State
from lsamplers.trainer import building, callbacks, failure, internals, skipping
from lsamplers.trainer.feeds import Feeds
from lsamplers.trainer.module_hook import ModuleHook
from lsamplers.trainer.resuming import Resume
from lsamplers.trainer.safe_point import Owed
from lsamplers.trainer.second_fit import EndedFit, optimization_setup
from lsamplers.trainer.seeds import Seeds
from lsamplers.trainer.signals import Signals
from lsamplers.trainer.tracker import KEY, Tracker, check_intact
from lsamplers.trainer.validating import Validations

log = logging.getLogger("lightning.pytorch.lsamplers")


class Run:
    # From the start of training:
    tracker: Tracker
    validations: Validations

    def __init__(self, datamodule: Any, trainer: Any) -> None:
        self.datamodule, self.trainer = datamodule, trainer
        self.feeds = Feeds(datamodule)
        self.module_hook = ModuleHook(trainer)
        self.signals = Signals(trainer)
        self._seeds = Seeds()
        self._resume: Resume | None = None
        self._ended: EndedFit | None = None
        self._optimization_setup = ""
        self._training = self._started = self._failed = self._stale_loaders = False
        self._owed = Owed.NEXT_BATCH  # by the step before a resume
        self._resumed_at_epoch_end = False

    @classmethod
    def for_fit(cls, datamodule: Any, trainer: Any) -> "Run":
        run = internals.fit_run(trainer)
        if run is None or run.datamodule is not datamodule:
            run = vars(trainer)[internals.RUN_ATTRIBUTE] = cls(datamodule, trainer)
        run._started = run._failed = False
        return run

    def is_watching(self) -> bool:
        return callbacks.is_watched(self.trainer)

    def is_training(self) -> bool:
        return self._training and self.is_watching()

    # Before training

    def prepare_fit(self) -> None:
        if not internals.feeds_from(self.trainer, self.datamodule):
            del vars(self.trainer)[internals.RUN_ATTRIBUTE]  # this fit has other data, without the mixin
            return
        saved = None
        if self._ended is not None and self._ended.can_be_continued():
            saved = (found := self._saved()) and self._ended.continued(found)
            self._ended.undo_partial_epoch_end()
        self._resume = None if saved is None else Resume(self.trainer, saved, from_file=False)
        self._seeds = Seeds(saved)

    def optimizers_built(self) -> None:
        self._optimization_setup = optimization_setup(self.trainer)

    def receive_checkpoint(self, checkpoint: State) -> None:
        if PurePath(str(self.trainer.ckpt_path)).name.startswith((".lr_find_", ".scale_batch_size_")):
            if self._resume is not None and self._resume.from_file and not self._started:
                raise RuntimeError(
                    "A LearningRateFinder or BatchSizeFinder ran while resuming, which makes Lightning drop the "
                    "checkpoint's optimizer and progress. Leave that callback out when passing ckpt_path."
                )
            return
        saved = checkpoint.get(KEY)
        if KEY in checkpoint:
            check_intact(saved)
        self._resume, self._seeds = Resume(self.trainer, saved, from_file=True), Seeds(saved)
        self._stale_loaders = internals.loader_epochs(self.trainer)[0] is not None

    def loader_epoch(self) -> int:
        """The epoch that train_dataloader() sees: on resume, the one it saw when it was last called."""
        resume = self._resume
        return resume.loader_epoch() if resume is not None and resume.counters_set else int(self.trainer.current_epoch)

    def build_loaders(self, build: Callable[[], Any]) -> Any:
        trainer, feeds, resuming = self.trainer, self.feeds, self._resume is not None
        if trainer.world_size != ranks.process_count():
            raise RuntimeError(
                f"{type(trainer.strategy).__name__} does not use torch.distributed, which lsamplers needs."
            )
        run_seeds = self._seeds.for_data()
        # Loaders that replace others between epochs take over their seeds and resets.
        old = feeds.describe(feeds.marks(), {}) if self._training and not resuming else self.datamodule._unused_state()
        if trainer.current_epoch:
            self.seed("reload")
        around, token = internals.surroundings(trainer), STATE_FOLLOWS.set(resuming)
        try:
            returned, mode = internals.split_combined(build())
            structure, loaders = building.adopt_all(self.datamodule, returned, around)
        finally:
            STATE_FOLLOWS.reset(token)
        follow = not trainer.reload_dataloaders_every_n_epochs
        structure = feeds.replace(structure, loaders, mode or "max_size_cycle", self, follow)
        for loader in loaders.values():
            loader.place_under_trainer(around.rank, around.world_size)
            loader.reader.rewind()
            loader.reader.sampler.move_to(trainer.current_epoch, 0)
        building.seed_loaders(loaders, run_seeds)
        if old is not None and not resuming:
            feeds.load(old, reloaded=True)
            if not self._training:  # those were built outside a Trainer, and their seeds mean nothing
                building.seed_loaders(loaders, run_seeds)
        if self._training:
            for feed in feeds:
                feed.manage()
        return internals.combine_feeds(trainer, structure, feeds.mode, feeds.marks, first=resuming or not self._started)

    def evaluation_seed(self) -> int:
        return derive_key(self._seeds.for_data()[0], "evaluation")

    def follow_dataset(self) -> None:
        """Between epochs, ask for the loaders again if their dataset was replaced by one of another length."""
        between_epochs = not any(feed.loader.reader.sampler.held for feed in self.feeds)
        if between_epochs and self.feeds.attributes.dataset_was_resized():
            internals.build_training_loaders(self.trainer, anew=True)

    @contextmanager
    def training(self) -> Iterator[None]:
        trainer, resume = self.trainer, self._resume
        if resume is not None and not resume.from_file and self._ended is not None:
            self._ended.carry_optimization(self._optimization_setup)
        self.tracker, self.signals, self._ended = Tracker(trainer, self.feeds), Signals(trainer), None
        self.validations = Validations(self)
        self.signals.install()
        anew = False
        if resume is not None:
            resume.restore_trainer(self.tracker)
            anew = self._stale_loaders or internals.loader_epochs(trainer)[0] != resume.loader_epoch()
        self._seeds.settle_steps(only_if_saved=True)
        internals.build_training_loaders(trainer, anew)
        internals.forget_restart(trainer)
        for feed in self.feeds:
            feed.manage()
        self._training = self._started = True
        trainer.callbacks.append(callbacks.make(callbacks.Last, trainer))
        try:
            if resume is None:
                self.tracker.set(Owed.EPOCH_START, None)
            else:
                resume.restore_validation()
                self._preview(resume)
            yield
            self.signals.uninstall()
            self.tracker.finish()
        finally:
            self._training = self._stale_loaders = False
            self.tracker.freeze_volatile()
            self.module_hook.put_back()
            trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, callbacks.Last)]
            for feed in self.feeds:
                feed.release()
            self._ended = EndedFit(trainer, self.tracker, self._optimization_setup)

    def _preview(self, resume: Resume) -> None:
        """Let early hooks see the saved position. A mismatch counts later: those hooks may still change the data."""
        if all(feed.loader.on_mismatch == "error" for feed in self.feeds) and not resume.reloads():
            with suppress(StateMismatchError):
                resume.load_feeds(self.feeds, quiet=True)
            for feed in self.feeds:
                feed.loader.skipping = 0

    def must_reenter_epoch(self) -> bool:
        return self._resume is not None and self._resume.must_reenter_epoch()

    def seed(self, *place: int | str) -> None:
        if self.datamodule.replay_rng and self.feeds.replays_rng():
            self._seeds.apply(self.trainer.current_epoch, *place)

    # An epoch

    def before_epoch(self) -> None:
        self._seeds.settle_steps()
        self.follow_dataset()

    def open_epoch(self) -> None:
        """The on_train_epoch_start hooks come next. Inside a resumed epoch they run again, for what they set."""
        resume = self._resume
        if resume is None or not resume.point.inside_epoch:
            if resume is not None:
                self._load(resume)
            self.datamodule._apply_waiting_resets()
            self.feeds.refresh(strict=False)
        internals.update_lengths(self.trainer)
        self.tracker.buffers.find()
        if resume is None or not resume.point.inside_epoch:
            self.tracker.set(Owed.EPOCH_START, self.feeds.marks())
            if resume is not None:
                resume.announce(self.feeds, 0)
            self._resume = None
        self.tracker.begin_moving("on_train_epoch_start")
        if self._resume is not None and self.tracker.snapshot is not None:
            self.tracker.snapshot.keep_model()
        for feed in self.feeds:
            feed.before_start_hooks(0 if resume is None else resume.start_skips(feed.name))
        self.seed("epoch start")

    def _load(self, resume: Resume) -> bool:
        asked = [feed.loader.skipping for feed in self.feeds]
        index_holds = resume.load_feeds(self.feeds)
        for feed, batches in zip(self.feeds, asked, strict=True):
            feed.loader.skipping += batches
        return index_holds

    def start_hooks_ran(self) -> None:
        for feed in self.feeds:
            feed.after_start_hooks()
        if self._resume is not None and not self.tracker.undo_hooks(self._resume.checkpoint):
            message = (
                "on_train_epoch_start ran again and changed parameters, and the model is too large to put them back"
            )
            warnings.warn(
                f"This resume is not exact: {message}. Resume from the end of an epoch if that matters.", stacklevel=2
            )
        self.follow_dataset()

    def begin_epoch(self) -> int:
        """The first fetch is next. Returns the number of batches already fetched."""
        trainer, resume, index_holds = self.trainer, self._resume, True
        if resume is None:
            self.feeds.refresh(strict=True)
        else:
            self.feeds.attributes.pass_on_batch_size()
            index_holds = self._load(resume)
        for feed in self.feeds:
            feed.begin_epoch()
        self.datamodule._apply_waiting_resets()
        if internals.update_lengths(trainer) and trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
        fetched, self._owed, self.validations.owed = 0, Owed.NEXT_BATCH, None
        if resume is not None:
            point, self.validations.owed = resume.reenter_epoch(self.feeds, index_holds)
            fetched, self._owed = point.fetched, point.owed
            resume.announce(self.feeds, point.batch)
        self._resumed_at_epoch_end = internals.epoch_is_complete(trainer)
        self.tracker.buffers.find()
        internals.set_fetched(trainer, fetched)
        self.tracker.set(self._owed, self.feeds.marks())
        self._resume = None
        return fetched

    def settle_step(self) -> None:
        """Do what the step before a checkpoint had left to do."""
        if self._owed is not Owed.NEXT_BATCH:
            internals.finish_step(self.trainer)
        elif self.validations.owed:
            self.validations.validate()
        self.validations.owed = None

    def before_batch(self) -> bool:
        """Returns whether the epoch has another batch."""
        self.signals.poll_if_alone()
        if not self.tracker.moving:
            self.signals.act()
        if any(feed.loader.skipping for feed in self.feeds) and not self._skip():
            return False
        self.tracker.begin_moving()
        return True

    def _skip(self) -> bool:
        trainer = self.trainer
        self.tracker.take_changes(for_good=False)
        marks, ended = skipping.carry_out(trainer, self.feeds)
        if ended:
            internals.update_epoch_schedulers(trainer, plateau=False)
        if not self.tracker.moving:
            trainer.lightning_module.zero_grad()  # Lightning does so only at the start of an accumulation window
            if marks is not None:
                self.tracker.set(Owed.NEXT_BATCH, marks)
        if ended and trainer.check_val_every_n_epoch is not None and internals.validates_this_epoch(trainer):
            self.validations.validate()
        return not ended

    def batch_ended(self, arguments: tuple[Any, ...]) -> None:
        if self._step_is_whole():
            self.tracker.set(Owed.VALIDATION, internals.fetch_of_last_batch(self.trainer))
            self.module_hook.is_coming("on_train_batch_end", arguments)
            self.signals.poll()

    def _step_is_whole(self) -> bool:
        """Whether no gradient is waiting for a later batch, so that none needs saving."""
        trainer, mark = self.trainer, self.tracker.mark
        module = trainer.lightning_module
        if module.automatic_optimization:
            return not internals.is_accumulating(trainer)
        stepped = (
            mark is None or trainer.global_step != mark.point.global_step or self.tracker.buffers.parameters_moved()
        )
        return stepped or all(parameter.grad is None for parameter in module.parameters())

    def after_batch(self) -> None:
        if not self.tracker.moving:
            self.signals.poll_if_alone()
            self.signals.act()

    def after_step(self) -> None:
        self.tracker.owe_less(Owed.NEXT_BATCH)

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        trainer, tracker = self.trainer, self.tracker
        if not internals.epoch_is_complete(trainer) and internals.is_stopping(trainer):
            tracker.stop()
        else:
            tracker.begin_moving("on_train_epoch_end")
            tracker.take_changes(for_good=True)
            for feed in self.feeds:
                feed.finish_epoch()
        stand_ins = internals.flush_epoch_sums(trainer)
        self.seed("epoch end")
        try:
            yield
        except Exception:
            if self._resumed_at_epoch_end:
                log.error(
                    "lsamplers: this run resumed after the epoch's last batch, so on_train_epoch_end follows no "
                    "training_step here. If it reduces a list that the steps fill, let it pass over an empty one."
                )
            raise
        internals.drop_metrics(trainer, stand_ins)

    def epoch_hooks_ran(self) -> None:
        if not self.tracker.stopped:
            self.feeds.refresh(strict=False)
            self.tracker.set(Owed.EPOCH_PLATEAU, None)

    def after_epoch(self) -> None:
        if not self.tracker.stopped:
            self.tracker.set(Owed.EPOCH_START, None)
        self.signals.poll()
        self.signals.act()

    # Saving

    def failed(self) -> None:
        self._failed = True
        if not self._started:
            failure.forbid_saving(self.trainer)
            return
        self.validations.failed()
        if not self.signals.raised:
            failure.save_alone_if_need_be(self.trainer)

    def before_saving(self) -> None:
        # After an exception the other ranks are elsewhere, and a hook that logs might wait for them.
        if not self._failed or ranks.process_count() == 1:
            self.module_hook.run_early(lightning_will_call=not self._failed)

    def write_checkpoint(self, checkpoint: State) -> None:
        loading = internals.checkpoint_being_loaded(self.trainer)
        if loading and self.trainer.state.fn == "fit" and not self._started:
            checkpoint.update(loading)  # the optimizer and the counters are not restored yet
        elif (saved := self._saved()) is not None:
            checkpoint[KEY] = saved
            if self._started and self.tracker.snapshot is not None and self.tracker.is_untouched():
                self.tracker.snapshot.write_into(checkpoint)

    def _saved(self) -> State | None:
        if self._resume is not None:
            return self._resume.saved
        if not (self._started or self._ended) or self.tracker.mark is None:
            return None
        hook = self.module_hook.owed()
        problem = f"the LightningModule's {hook} had not run for the last step" if hook else self.validations.problem()
        return self.tracker.describe(self._seeds.state(), problem)
