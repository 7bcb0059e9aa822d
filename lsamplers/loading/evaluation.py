"""Validation and test data, shared out among ranks without repeats, and with randomness that a resume repeats."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lsamplers.core import seeds
from lsamplers.core.permutation import derive_key
from lsamplers.loading.loader import ResumableLoader
from lsamplers.samplers.sharding import Tail


@dataclass(frozen=True)
class _Seeded:
    """Indices that seed the worker as it takes them off its queue, so that the dataset needs no wrapper."""

    indices: Any
    key: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_for, (self.indices, self.key)


def _seed_for(indices: Any, key: int) -> Any:
    seeds.seed_globals(key)
    return indices


class _SeededRequests:
    def __init__(self, requests: Any, seed: int | None) -> None:
        self.requests, self.seed = requests, seed

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "requests"), name)

    def __len__(self) -> int:
        return len(self.requests)

    def __iter__(self) -> Iterator[_Seeded]:
        seed = torch.initial_seed() if self.seed is None else self.seed  # the run has just seeded from its position
        return (_Seeded(indices, derive_key(seed, "validation", at)) for at, indices in enumerate(self.requests))


def with_seeded_workers(loader: Any, run_seed: int) -> Any:
    """Persistent workers' generators would run on from one validation to the next, and start afresh on resume."""
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    plain = plain and not isinstance(loader.dataset, IterableDataset)
    if not plain or not loader.persistent_workers:
        return loader
    twin, name = copy(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    seed = None if loader.generator is None else loader.generator.initial_seed()
    # With a generator of its own, starting the workers leaves the global one alone.
    generator = torch.Generator().manual_seed(run_seed if seed is None else seed)
    vars(twin).update({name: _SeededRequests(getattr(loader, name), seed)}, generator=generator, _iterator=None)
    return twin


class EvaluationLoader:
    """Every iteration is the whole of a loader's epoch, however the last one ended.

    `is_padding` is true while the batch last handed over only repeats samples that another rank has.
    """

    def __init__(self, loader: ResumableLoader, exact: bool, equal_steps: bool) -> None:
        self.loader, self.is_padding = loader, False
        self._epoch = 0
        if exact and (batches := loader.batches) is not None:
            if batches.drop_last and not batches.sampler.positions_per_batch(batches.batch_size):
                batches.whole_batches_only = True  # drop what one process would, and no more
            batches.tail = Tail.SPREAD if equal_steps else Tail.UNEVEN

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "sampler", "batch_sampler") or name.startswith("_"):
            raise AttributeError(name)  # without a sampler, Lightning does not try to replace it
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def has_padding(self) -> bool:
        """Whether any rank gets a filler batch."""
        batches = self.loader.batches
        if batches is None or batches.tail is None or not len(batches):
            return False
        last_rank = copy(batches)
        last_rank.place(batches.world_size - 1, batches.world_size)
        return bool(len(last_rank)) and last_rank.is_padding(last_rank.advance(0, len(last_rank) - 1))

    def __iter__(self) -> Iterator[Any]:
        source = self.loader.source
        source.rewind(self._epoch)
        source.refresh()
        source.open("an evaluation loader", seeds.are_the_whole_group(source.world_size))
        batches, cursor, length = self.loader.batches, 0, source.length()
        for number, batch in enumerate(source.read(), start=1):
            self.is_padding = batches is not None and number == length and batches.is_padding(cursor)
            cursor = source.position.cursor
            yield batch
