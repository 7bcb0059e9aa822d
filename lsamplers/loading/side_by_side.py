"""Loaders that a plain loop zips. Under a Trainer, the mixin gives each its own seed and ends their epochs."""

from collections.abc import Iterator
from contextlib import contextmanager

from lsamplers.loading.indexed import IndexedReader
from lsamplers.loading.reader import Reader
from lsamplers.permutation import derive_key
from lsamplers.samplers.basic import SequentialSampler

_being_read: list[tuple[Reader, object]] = []


@contextmanager
def being_read(reader: Reader, generator: object) -> Iterator[None]:
    _being_read.append((reader, generator))
    try:
        yield
    finally:
        _being_read.remove((reader, generator))


def _one_batch_into(epoch: int, reader: Reader) -> list[tuple[Reader, object]]:
    return [
        (other, generator)
        for other, generator in _being_read
        if other is not reader and (other.sampler.epoch, other.rank, other.batches_done()) == (epoch, reader.rank, 1)
    ]


def catch_up(reader: Reader) -> None:
    """zip() stops when its first loader ends, so the others have not yet run off the end of their epochs."""
    if _one_batch_into(reader.sampler.epoch + 1, reader) and reader.batches_done() == reader.length():
        reader.finish_epoch()


def set_apart(reader: Reader, generator: object) -> None:
    """Loaders that took one seed from one generator would pair the same samples in every epoch. For a first loop."""
    sampler = reader.sampler
    if sampler.seed_is_explicit or isinstance(sampler, SequentialSampler) or not isinstance(reader, IndexedReader):
        return
    taken = {other.sampler.seed for other, its in _one_batch_into(sampler.epoch, reader) if its is generator}
    while sampler.seed in taken:
        sampler.suggest_seed(derive_key(sampler.seed, "beside"))
