"""Acting on the queue of changes before a batch. A skip has to move Lightning's batch index along."""

import warnings

from lsamplers.trainer.adapter import combined, counters, names
from lsamplers.trainer.adapter.package import Trainer
from lsamplers.trainer.checkpoint import Owed
from lsamplers.trainer.data.feed import Mark
from lsamplers.trainer.data.feeds import Feeds, Marks
from lsamplers.trainer.tracker import Tracker
from lsamplers.trainer.validating import Validations


def carry_out(tracker: Tracker, validations: Validations) -> bool:
    """Returns whether the epoch has another batch."""
    trainer = tracker.trainer
    for feed in tracker.feeds:
        if feed.has_new_changes() and not _has_another_epoch(trainer):
            warnings.warn(
                f"The reset or batch size of loader {feed.name!r} waits for the next epoch, but this run ends before "
                "that. Make it in on_train_epoch_start, shorten the epochs with epoch_size, or give a mixture a "
                "schedule.",
                stacklevel=2,
            )
    if not any(feed.skipping for feed in tracker.feeds):
        return True
    tracker.take_changes()
    marks, ended = (_discard if combined.reads_ahead(trainer) else _step_over)(trainer, tracker.feeds)
    if ended:
        counters.update_epoch_schedulers(trainer, plateau=False)
    if not tracker.phases.past_safe_point:
        trainer.lightning_module.zero_grad()  # Lightning does so only at the start of an accumulation window
        if marks is not None:
            tracker.reach(Owed.NEXT_BATCH, marks)
    if ended and trainer.check_val_every_n_epoch is not None and names.validates_this_epoch(trainer)():
        validations.validate()
    return not ended


def _has_another_epoch(trainer: Trainer) -> bool:
    steps_left = (trainer.num_training_batches - counters.batches_done(trainer)) / trainer.accumulate_grad_batches
    has_steps = (
        trainer.max_steps == -1 or steps_left == float("inf") or trainer.global_step + steps_left < trainer.max_steps
    )
    return has_steps and trainer.max_epochs != trainer.current_epoch + 1


def _step_over(trainer: Trainer, feeds: Feeds) -> tuple[Marks | None, bool]:
    """Returns where the loaders then stand, unless the batch index is unknown, and whether the epoch is over."""
    for feed in feeds:
        feed.skip()
    if (index := feeds.batch_index()) is None:
        return None, False
    index, ended = int(min(index, trainer.num_training_batches)), index >= trainer.num_training_batches
    names.fetcher(trainer).fetched += index - counters.batches_done(trainer)
    counters.set_batch(trainer, index, ended)
    return feeds.marks(), ended


def _discard(trainer: Trainer, feeds: Feeds) -> tuple[Marks | None, bool]:
    """Lightning already holds the next batch of a stream without a length, so the batches are taken from it."""
    asked = {feed.name: feed.skipping for feed in feeds}
    if len(set(asked.values())) > 1:
        raise ValueError(
            f"The loaders are to skip {asked} batches, but beside a stream without a length they are read ahead "
            "together. Call skip with the same number on every loader."
        )
    for feed in feeds:
        feed.skipping = 0
    ended = combined.discard_batches(trainer, max(asked.values()))
    marks: Marks = combined.fetch_of_last_batch(trainer)
    return {name: Mark(source, passes._replace(skipping=0)) for name, (source, passes) in marks.items()}, ended
