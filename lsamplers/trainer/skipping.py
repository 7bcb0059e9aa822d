"""Carrying out `loader.skip` under a Trainer, whose batch index has to move along."""

from typing import Any

from lsamplers.trainer import internals
from lsamplers.trainer.feeds import Feeds, Marks


def carry_out(trainer: Any, feeds: Feeds) -> tuple[Marks | None, bool]:
    """Returns where the loaders then stand, unless the batch index is unknown, and whether the epoch is over."""
    if internals.reads_ahead(trainer):
        return _discard(trainer, feeds)
    for feed in feeds:
        feed.skip()
    if (index := feeds.batch_index()) is None:
        return None, False
    length = trainer.num_training_batches
    internals.set_batch(trainer, min(index, length), index >= length, move_fetcher=True)
    return feeds.marks(), index >= length


def _discard(trainer: Any, feeds: Feeds) -> tuple[Marks, bool]:
    """Lightning already holds the next batch of a stream without a length, so the batches are taken from it."""
    asked = {feed.name: feed.loader.skipping for feed in feeds}
    if len(set(asked.values())) > 1:
        raise ValueError(
            f"The loaders are to skip {asked} batches, but beside a stream without a length they are read ahead "
            "together. Call skip with the same number on every loader."
        )
    for feed in feeds:
        feed.loader.skipping = 0
    ended = internals.discard_batches(trainer, max(asked.values()))
    return {name: mark._replace(skipping=0) for name, mark in internals.fetch_of_last_batch(trainer).items()}, ended
