"""From DataLoader's arguments to a source."""

from dataclasses import dataclass
from typing import Any

from torch.utils import data

from lsamplers.core.errors import flag, length_of, optional_count
from lsamplers.loading.indexed.foreign import ForeignSource
from lsamplers.loading.indexed.source import IndexedSource
from lsamplers.loading.source import Source
from lsamplers.loading.streams.cut import CutStreamSource
from lsamplers.loading.streams.source import StreamSource
from lsamplers.loading.translation import counted_by, splits_by_rank, translate, watch_for
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.batch import BatchSampler
from lsamplers.samplers.families.basic import RandomSampler, SequentialSampler
from lsamplers.samplers.families.stream import StreamSampler
from lsamplers.samplers.families.wrapped import WrappedSampler
from lsamplers.samplers.sharding import Tail


@dataclass(frozen=True)
class Arguments:
    """Those that say what to fetch."""

    dataset: Any
    batch_size: int | None
    shuffle: bool | None
    sampler: Any
    batch_sampler: Any
    drop_last: bool

    def unwrapped(self) -> "Arguments":
        """The same, with torch's plain BatchSampler spelled out as sampler, batch_size and drop_last."""
        batches = self.batch_sampler
        if batches is None:
            return self
        if self.batch_size not in (1, None) or self.shuffle or self.sampler is not None or self.drop_last:
            raise ValueError(
                "batch_sampler makes the batches, so leave out batch_size, shuffle, sampler and drop_last."
            )
        if type(batches) is not data.BatchSampler:
            return self
        return Arguments(self.dataset, batches.batch_size, None, batches.sampler, None, batches.drop_last)

    @property
    def given(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def collated(self) -> bool:
        return self.batch_sampler is not None or self.batch_size is not None

    def check(self) -> None:
        optional_count("batch_size", self.batch_size)
        flag("drop_last", self.drop_last)
        if self.shuffle is not None and flag("shuffle", self.shuffle) and self.sampler is not None:
            raise ValueError("shuffle is True, but the sampler decides the order. Leave out one of them.")
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):
            raise ValueError(
                "dataset is a DataPipe, which DataLoader shards and seeds in its own way. Use a plain DataLoader."
            )


def source_for(arguments: Arguments, options: dict[str, Any], pad: bool) -> Source:
    is_stream = isinstance(arguments.dataset, data.IterableDataset)
    return _stream_source(arguments, options) if is_stream else _indexed_source(arguments, options, pad)


def _stream_source(arguments: Arguments, options: dict[str, Any]) -> Source:
    sampler = arguments.given
    if arguments.shuffle or not (sampler is None or isinstance(sampler, StreamSampler)):
        raise ValueError(
            f"An IterableDataset decides its own order, but shuffle is {arguments.shuffle} and sampler is {sampler!r}. "
            "Only a StreamSampler can be used with it."
        )
    kind = StreamSource if sampler is None else CutStreamSource
    return kind(arguments.dataset, options, arguments.batch_size, arguments.drop_last, sampler)


def _indexed_source(arguments: Arguments, options: dict[str, Any], pad: bool) -> Source:
    given, dataset = arguments.given, arguments.dataset
    if not hasattr(dataset, "__getitem__") or (given is None and length_of(dataset) is None):
        raise ValueError(
            f"dataset must be an IterableDataset, or have __getitem__ and either __len__ or a sampler, but is a "
            f"{type(dataset).__name__}."
        )
    if isinstance(given, StreamSampler):
        raise ValueError("sampler is a StreamSampler, but the dataset has indices. Use RandomSampler(epoch_size=...).")
    if given is None:
        given = RandomSampler() if arguments.shuffle else SequentialSampler()
    if isinstance(given, BatchSampler):
        if arguments.batch_size not in (1, None, given.batch_size):
            raise ValueError(
                f"batch_size is {arguments.batch_size}, but the BatchSampler's is {given.batch_size}. Leave it out."
            )
        given.pad &= pad
        given.drop_last |= arguments.drop_last
        source = _source_around(given, arguments, options)
        source.counted = counted_by(given, dataset)
        source.asked_place = (given.rank, given.world_size) if given.place_is_explicit else None
        return source

    # Without collation each item is one key, which may itself be a list of indices.
    batched = arguments.batch_sampler is not None or not (arguments.collated or _yields_keys(given))
    sampler = translate(given, dataset, batched)
    batches = BatchSampler(sampler, _batch_size(arguments, sampler), arguments.drop_last, pad=pad)
    source = _source_around(batches, arguments, options)
    source.single = not arguments.collated and not sampler.yields_batches
    source.watch, source.counted = watch_for(given, sampler), counted_by(given, dataset)
    if type(given) is data.DistributedSampler:
        source.asked_place = given.rank, given.num_replicas
        batches.tail = Tail.TRIM if given.drop_last and not arguments.drop_last else None
    elif isinstance(sampler, WrappedSampler):
        source.splits_itself = splits_by_rank(sampler.sampler)
    return source


def _yields_keys(sampler: Any) -> bool:
    """Unless it is known to yield lists, which are cheaper to store."""
    first = sampler[0] if isinstance(sampler, list) and sampler else None
    return not (isinstance(sampler, data.BatchSampler) or isinstance(first, list))


def _source_around(batches: BatchSampler, arguments: Arguments, options: dict[str, Any]) -> IndexedSource:
    kind = ForeignSource if isinstance(batches.sampler, WrappedSampler) else IndexedSource
    return kind(arguments.dataset, options, batches, arguments.collated)


def _batch_size(arguments: Arguments, sampler: ResumableSampler) -> int | None:
    if sampler.yields_batches:
        return None if arguments.batch_size == 1 else arguments.batch_size
    if arguments.batch_sampler is not None:
        raise ValueError(
            f"batch_sampler is a {type(sampler).__name__}, which yields single indices. Pass it as sampler."
        )
    own = getattr(sampler, "batch_size", None)
    return own if arguments.batch_size == 1 and own else arguments.batch_size or 1
