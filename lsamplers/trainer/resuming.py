"""Leading a Trainer back to a saved safe point."""

import logging
import warnings
from dataclasses import replace
from typing import Any

from lsamplers import ranks
from lsamplers.loading.indexed import IndexedReader
from lsamplers.stored import State
from lsamplers.trainer import averaging, internals
from lsamplers.trainer.buffers import restore_tensors
from lsamplers.trainer.feeds import Feeds
from lsamplers.trainer.safe_point import Owed, SafePoint
from lsamplers.trainer.tracker import Tracker, reseal

log = logging.getLogger("lightning.pytorch.lsamplers")


def _warn(trainer: Any, message: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(message, stacklevel=2)


class Resume:
    """From the moment a checkpoint is read until its epoch is running again.

    `saved` is None for a checkpoint from before the mixin was added, whose counters are all there is.
    """

    def __init__(self, trainer: Any, saved: State | None, from_file: bool) -> None:
        self.checkpoint = internals.take_checkpoint_as_read(trainer)
        self.trainer, self.saved, self.from_file = trainer, saved, from_file
        self.point = internals.point_from_counters(trainer) if saved is None else SafePoint.from_state(saved["point"])
        self.counters_set = False

    def reloads(self) -> bool:
        """Whether the uninterrupted run would have called train_dataloader() again here."""
        if self.point.inside_epoch or self.saved is None:
            return False
        every, built = self.trainer.reload_dataloaders_every_n_epochs, self.saved["loader_epochs"][0]
        return not self.from_file or built is None or bool(every and self.point.epoch - built >= every)

    def loader_epoch(self) -> int:
        built = None if self.saved is None or self.reloads() else self.saved["loader_epochs"][0]
        return self.point.epoch if built is None else int(built)

    def restore_trainer(self, tracker: Tracker) -> None:
        trainer, saved = self.trainer, self.saved
        if saved is None:
            self.point = internals.point_from_counters(trainer)
            if self.point.inside_epoch and not self.point.was_last_batch:
                _warn(
                    trainer,
                    f"This checkpoint was written inside epoch {self.point.epoch} without lsamplers, so its order is "
                    "unknown: the rest of that epoch may repeat some samples and miss others.",
                )
        internals.set_counters(trainer, self.point)
        self.counters_set = True
        if saved is None:
            return
        if saved["inexact"]:
            _warn(
                trainer,
                f"This resume is not exact: when the checkpoint was written, {saved['inexact']}. "
                "Resume from an earlier one if that matters.",
            )
        tracker.switches.restore(saved["switches"])
        tracker.gradients.restore(saved["gradients"])
        if self.from_file:
            tracker.early_stops.restore(saved["early_stops"])
        internals.restore_callback_metrics(trainer, saved["metrics"])
        if self.point.owed is Owed.EPOCH_PLATEAU:
            if self.from_file:
                internals.update_epoch_schedulers(trainer, plateau=True)
            self.point = replace(
                self.point, owed=Owed.EPOCH_START, epoch=self.point.epoch + 1, batch=0, fetched=0, was_last_batch=False
            )
            self.saved = reseal(saved, point=self.point.state())
            internals.set_counters(trainer, self.point)
        if self._trains_on():
            restore_tensors(trainer.lightning_module, saved["tensors"])
        else:
            self._end_as_the_finished_run()

    def _end_as_the_finished_run(self) -> None:
        """With nothing to train, Lightning leaves out on_train_end, where an average replaces the weights."""
        assert self.saved is not None
        self.saved = {**self.saved, "tensors": averaging.live_weights(self.trainer) | self.saved["tensors"]}
        averaging.put_average_in(self.trainer)

    def _trains_on(self) -> bool:
        return self.must_reenter_epoch() or (self._has_epochs_left() and not internals.is_stopping(self.trainer))

    def _has_epochs_left(self) -> bool:
        return self.trainer.max_epochs in (None, -1) or self.point.epoch < self.trainer.max_epochs

    def start_skips(self, name: str) -> int:
        """Batches that on_train_epoch_start had skipped in the epoch that is being reentered."""
        passes = self.saved["passes"] if self.saved is not None and self.point.inside_epoch else {}
        return int(passes[name][3]) if name in passes else 0

    def restore_validation(self) -> None:
        if self.saved is None:
            return
        built = self.saved["loader_epochs"][1]
        if built is not None and self.trainer.reload_dataloaders_every_n_epochs and self.trainer.enable_validation:
            internals.rebuild_validation_loaders(self.trainer, built)
        if self.saved["seconds_since_validation"] is not None:
            internals.set_seconds_since_validation(self.trainer, self.saved["seconds_since_validation"])

    def must_reenter_epoch(self) -> bool:
        """Even with `max_steps` reached, the last step's validation and the epoch's hooks may be owed."""
        within = self._has_epochs_left() and self.trainer.num_training_batches > 0
        return self.saved is not None and self.point.inside_epoch and not self.saved["stopped"] and within

    def load_feeds(self, feeds: Feeds, quiet: bool = False) -> bool:
        """Returns whether the saved batch index still holds."""
        if self.saved is not None:
            return feeds.load(self.saved, self.reloads(), quiet)
        for feed in feeds:
            reader = feed.loader.reader
            reader.sampler.move_to(self.point.epoch, 0)
            if isinstance(reader, IndexedReader):
                feed.done = min(self.point.batch, reader.length())
                reader.skip(feed.done)
        return True

    def reenter_epoch(self, feeds: Feeds, index_holds: bool) -> tuple[SafePoint, bool]:
        """Set the batch index. Returns the point under the present batch size, and whether a validation is due."""
        trainer, point, saved = self.trainer, self.point, self.saved
        due = saved is not None and saved["validation_due"]
        index = point.batch if index_holds or (moved := feeds.batch_index()) is None else moved
        length = trainer.num_training_batches
        if point.was_last_batch and not index_holds and length != float("inf"):
            index = length
        index = min(index, length)
        ended = point.was_last_batch or index == length
        internals.set_batch(trainer, index, ended)
        if saved is None:
            return replace(point, batch=index), False
        before, now = saved["validation_interval"], trainer.val_check_batch
        if index != point.batch and before and now and isinstance(trainer.val_check_interval, float):
            due |= index // now > point.batch // before  # the new index has passed one
        if ended and not point.was_last_batch:  # the new batches leave nothing of this epoch
            internals.update_epoch_schedulers(trainer, plateau=False)
            due |= trainer.check_val_every_n_epoch is not None
        if saved["sums"]:
            internals.restore_epoch_sums(trainer, saved["sums"][ranks.process_rank() % len(saved["sums"])])
        fetched = point.fetched if index == point.batch else index
        return replace(point, batch=index, fetched=fetched), due and internals.validates_this_epoch(trainer)

    def announce(self, feeds: Feeds, batch: int) -> None:
        if self.from_file and self.trainer.is_global_zero:
            length = self.trainer.num_training_batches
            of = "" if length == float("inf") else f" of {length:,}"
            places = ", ".join(f"{feed.name!r} at position {feed.loader.reader.sampler.cursor:,}" for feed in feeds)
            log.info(
                f"lsamplers: resuming in epoch {self.point.epoch} at batch {batch:,}{of} "
                f"(step {self.trainer.global_step:,}; {places})"
            )
