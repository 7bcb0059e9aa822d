"""Loaders that a plain loop zips. Under a Trainer, the run gives each its own seed and ends their epochs.

Nothing but the process connects two such loaders, so the loops that are running are listed here.
"""

from typing import ClassVar

from lsamplers.core.permutation import derive_key
from lsamplers.loading.indexed.source import IndexedSource
from lsamplers.loading.source import Source
from lsamplers.samplers.families.basic import SequentialSampler


class BeingRead:
    """Lists a source for as long as a loop is in it."""

    sources: ClassVar[list[Source]] = []

    def __init__(self, source: Source) -> None:
        self._source = source

    def __enter__(self) -> None:
        self.sources.append(self._source)

    def __exit__(self, *_: object) -> None:
        self.sources.remove(self._source)  # by the class, because this may run after the module is gone


def _one_batch_into(epoch: int, source: Source) -> list[Source]:
    others = (other for other in BeingRead.sources if other is not source and other.rank == source.rank)
    return [other for other in others if (other.position.epoch, other.batches_done()) == (epoch, 1)]


def catch_up(source: Source) -> None:
    """zip() stops when its first loader ends, so the others of a state saved on the last batch never see their end."""
    if _one_batch_into(source.position.epoch + 1, source) and source.batches_done() == source.length():
        source.finish_epoch()


def set_apart(source: Source) -> None:
    """Loaders that took one seed from one generator would pair the same samples in every epoch. For a first loop."""
    sampler = source.sampler if isinstance(source, IndexedSource) else None
    if sampler is None or sampler.seed_is_explicit or isinstance(sampler, SequentialSampler):
        return
    taken = {other.seed for other in _one_batch_into(sampler.epoch, source) if other.generator is source.generator}
    while sampler.seed in taken:
        source.suggest_seed(derive_key(sampler.seed, "beside"))
