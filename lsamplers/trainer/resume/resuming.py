"""Leading a Trainer back to a saved safe point."""

import logging
from dataclasses import replace
from typing import Any, cast

from lsamplers.core.errors import warn_not_exact
from lsamplers.core.stored import State
from lsamplers.core.tensors import restore_tensors
from lsamplers.trainer.adapter import combined, counters, names
from lsamplers.trainer.adapter.package import Trainer, is_a
from lsamplers.trainer.adapter.patches import Patches
from lsamplers.trainer.checkpoint import Owed, RunState, SafePoint
from lsamplers.trainer.data.feeds import Feeds
from lsamplers.trainer.parts.averages import Averages
from lsamplers.trainer.parts.base import Loaded
from lsamplers.trainer.tracker import Tracker

log = logging.getLogger("lightning.pytorch.lsamplers")


class Resume:
    """From the moment a checkpoint is read until its epoch is running again.

    `saved` is None for a checkpoint from before lsamplers was added, whose counters are all there is.
    """

    def __init__(self, trainer: Trainer, saved: RunState | None, from_file: bool, as_read: State | None = None) -> None:
        self.trainer, self.saved, self.from_file, self._as_read = trainer, saved, from_file, as_read
        self.point = counters.nearest_point(trainer) if saved is None else saved.point

    def reloads(self) -> bool:
        """Whether the uninterrupted run would have called train_dataloader() again here."""
        if self.point.inside_epoch or self.saved is None:
            return False
        every, built = self.trainer.reload_dataloaders_every_n_epochs, self.saved.loader_epochs[0]
        return not self.from_file or built is None or bool(every and self.point.epoch - built >= every)

    def loader_epoch(self) -> int:
        built = None if self.saved is None or self.reloads() else self.saved.loader_epochs[0]
        return self.point.epoch if built is None else built

    def restore_trainer(self, tracker: Tracker) -> None:
        trainer, saved = self.trainer, self.saved
        if saved is None:
            self.point = counters.nearest_point(trainer)
            if self.point.inside_epoch and not self.point.was_last_batch:
                self._warn(
                    f"the checkpoint was written inside epoch {self.point.epoch} without lsamplers, so its order is "
                    "unknown, and the rest of that epoch may repeat some samples and miss others",
                    "Resume from the end of an epoch",
                )
        counters.move_to(trainer, self.point)
        if saved is None:
            return
        if saved.inexact:
            self._warn(f"when the checkpoint was written, {saved.inexact}", "Resume from an earlier one")
        for problem in filter(None, [part.load(self._loaded(saved)) for part in tracker.parts]):
            self._warn(problem, "Resume as the checkpoint was written")
        if self.point.owed is Owed.EPOCH_PLATEAU:
            if self.from_file:
                counters.update_epoch_schedulers(trainer, plateau=True)
            start = {"batch": 0, "fetched": 0, "was_last_batch": False}
            self.point = self.point._replace(owed=Owed.EPOCH_START, epoch=self.point.epoch + 1, **start)  # type: ignore[arg-type]
            self.saved = saved = replace(saved, point=self.point)
            counters.move_to(trainer, self.point)
        if self.must_reenter_epoch() or (self._has_epochs_left() and not counters.is_stopping(trainer)):
            restore_tensors(trainer.lightning_module, saved.tensors)
        else:
            self.saved = replace(saved, tensors=tracker.part(Averages).end_as_finished() | saved.tensors)

    def warn_of_unmanaged(self, kinds: list[str]) -> None:
        if kinds and self.from_file and self.point.inside_epoch and not self.point.was_last_batch:
            combined.warn_of_unresumable_loaders(self.trainer)
            counters.move_to(self.trainer, self.point)
            self._warn(f"an unmanaged {kinds[0]} begins its pass afresh", "Take it out of unmanaged_loaders")

    def _loaded(self, saved: RunState) -> Loaded:
        return Loaded(saved, self.from_file, self._as_read)

    def _warn(self, cause: str, remedy: str) -> None:
        if self.trainer.is_global_zero:
            warn_not_exact(cause, f"{remedy} if that matters")

    def _has_epochs_left(self) -> bool:
        most = self.trainer.max_epochs
        return most is None or most == -1 or self.point.epoch < most

    def start_skips(self, name: str) -> int:
        """Batches that on_train_epoch_start had skipped in the epoch that is being reentered."""
        passes = self.saved.passes if self.saved is not None and self.point.inside_epoch else {}
        return passes[name].start_skips if name in passes else 0

    def restore_validation(self) -> None:
        if self.saved is None:
            return
        built = self.saved.loader_epochs[1]
        if built is not None and self.trainer.reload_dataloaders_every_n_epochs and self.trainer.enable_validation:
            combined.rebuild_validation_loaders(self.trainer, built)
        if self.saved.seconds_since_validation is not None:
            counters.set_seconds_since_validation(self.trainer, self.saved.seconds_since_validation)

    def must_reenter_epoch(self) -> bool:
        """Even with `max_steps` reached, the last step's validation and the epoch's hooks may be owed."""
        within = self._has_epochs_left() and self.trainer.num_training_batches > 0
        return self.saved is not None and self.point.inside_epoch and not self.saved.stopped and within

    def undo_start_hooks(self, tracker: Tracker) -> None:
        """They have run a second time in this epoch, for what they set outside the checkpoint."""
        loaded = self._loaded(self.saved or RunState(self.point))
        for problem in filter(None, [part.rewind(loaded) for part in tracker.parts]):
            self._warn(problem, "Resume from the end of an epoch")

    def load_feeds(self, feeds: Feeds, quiet: bool = False) -> bool:
        """Returns whether the saved batch index still holds."""
        if self.saved is not None:
            with Patches() as patches:
                for feed in () if self.from_file else feeds:  # a second fit may bring other data
                    patches.replace(feed.source, "on_mismatch", "restart")
                    patches.replace(feeds, "may_restart", True)
                return feeds.load(self.saved, self.reloads(), quiet)
        for feed in feeds:
            feed.source.guess_position(self.point.epoch, self.point.batch)
            feed.done = feed.source.batches_done()
        return True

    def reenter_epoch(self, feeds: Feeds, index_holds: bool) -> tuple[SafePoint, bool]:
        """Set the batch index. Returns the point under the present batch size, and whether a validation is due."""
        trainer, point, saved = self.trainer, self.point, self.saved
        index = point.batch if index_holds or (moved := feeds.batch_index()) is None else moved
        length = trainer.num_training_batches
        if point.was_last_batch and not index_holds and length != float("inf"):
            index = int(length)
        index = int(min(index, length))
        ended = point.was_last_batch or index == length
        counters.set_batch(trainer, index, ended)
        if saved is None:
            return point._replace(batch=index), False
        due, before, now = saved.validation_due, saved.validation_interval, trainer.val_check_batch
        if index != point.batch and before and now and isinstance(trainer.val_check_interval, float):
            due |= index // now > point.batch // before  # the new index has passed one
        if ended and not point.was_last_batch:  # the new batches leave nothing of this epoch
            counters.update_epoch_schedulers(trainer, plateau=False)
            due |= trainer.check_val_every_n_epoch is not None
        fetched = point.fetched if index == point.batch else index
        return point._replace(batch=index, fetched=fetched), due and names.validates_this_epoch(trainer)()

    def announce(self, feeds: Feeds, batch: int) -> None:
        if batch and is_a(bars := self.trainer.progress_bar_callback, "TQDMProgressBar"):
            bar = cast(Any, bars).train_progress_bar  # it would count the earlier batches into its rate
            bar.initial = bar.n = bar.last_print_n = batch
        if self.from_file and self.trainer.is_global_zero:
            length = self.trainer.num_training_batches
            of = "" if length == float("inf") else f" of {length:,}"
            places = (f"{feed.name!r} {feed.source.resumes}, at {feed.source.position.cursor:,}" for feed in feeds)
            log.info(
                f"lsamplers: resuming in epoch {self.point.epoch} at batch {batch:,}{of} "
                f"(step {self.trainer.global_step:,}; {'; '.join(places)})"
            )
