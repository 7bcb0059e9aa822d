"""The DataLoaders inside a loader that we cannot adopt, whose workers must draw the same again after a resume."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, _DatasetKind, get_worker_info

from lsamplers.core import seeds
from lsamplers.core.generators import FetchGenerators, origins_of
from lsamplers.core.objects import walk
from lsamplers.core.permutation import derive_key
from lsamplers.loading.indexed.worker import SeededFetch, readers
from lsamplers.loading.workers import Crew


class InnerLoaders:
    def __init__(self, loader: Any) -> None:
        held = [loader, *(slot.value for slot in walk(loader))]
        self._loaders = list({id(each): each for each in held if issubclass(type(each), DataLoader)}.values())
        indexed = [each for each in self._loaders if not isinstance(each.dataset, IterableDataset)]
        self.are_indexed = bool(indexed) and len(indexed) == len(self._loaders)
        self.streams_persist = any(each.persistent_workers and each not in indexed for each in self._loaders)
        self._in_process = [readers(each.dataset, each.collate_fn) for each in indexed if not each.num_workers]
        self._generators: list[FetchGenerators] = []
        self._crews: list[Crew] = []
        self._place: torch.Tensor | None = None  # the pass and its first batch, where workers can see them
        self.origins: dict[str, int] | None = None

    def begin_pass(self, seed: int, rank: int, number: int, batch: int, shielded: bool) -> None:
        if self.origins is None:
            roots = (readers(each.dataset, each.collate_fn) for each in self._loaders)
            self.origins = {path: origin for root in roots for path, origin in origins_of(root).items()}
        self._generators = self._generators or [FetchGenerators(root, self.origins) for root in self._in_process]
        with_workers = [each for each in self._loaders if each.num_workers]
        if with_workers and self._place is None:
            self._place = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()
            for loader in with_workers:
                self._prepare(loader, seed, rank, shielded)
        if self._place is not None:
            self._place[0], self._place[1] = number, batch

    def _prepare(self, loader: DataLoader[Any], seed: int, rank: int, shielded: bool) -> None:
        assert self._place is not None and self.origins is not None
        start = _WorkerStart(loader.worker_init_fn, os.getpid(), derive_key(seed, rank), self._place, self.origins)
        # Only a process's first pass draws the seed of persistent workers, which would shift all that follows.
        generator = torch.Generator().manual_seed(seed) if loader.persistent_workers else loader.generator
        self._crews.append(Crew(loader, shielded, worker_init_fn=start, generator=generator))

    def seed(self, key: int) -> None:
        for generators in self._generators:
            generators.seed(key)

    def close(self) -> None:
        for crew in self._crews:
            crew.close()
        for generators in self._generators:
            generators.put_back()
        self._crews, self._generators, self._place = [], [], None


@dataclass
class _WorkerStart:
    """Each pass makes a fetcher, also in a persistent worker. In the worker's process alone, that seeds each fetch."""

    start: Callable[[int], None] | None
    parent: int
    key: int
    place: torch.Tensor
    origins: Mapping[str, int]
    seeded: SeededFetch | None = None

    def __call__(self, worker: int) -> None:
        if self.start is not None:
            self.start(worker)
        if os.getpid() != self.parent:  # and not a thread
            create = partial(self._create_fetcher, _DatasetKind.create_fetcher, seeds.of_worker())
            _DatasetKind.create_fetcher = staticmethod(create)  # type: ignore[method-assign]

    def _create_fetcher(self, create: Any, own_seeds: tuple[int, ...], *arguments: Any) -> Any:
        info: Any = get_worker_info()
        number, first = self.place.tolist()
        turns = count(-((info.id - first) // info.num_workers))  # batches go to the workers in turn
        pass_seeds = seeds.for_pass(own_seeds, number)
        seeds.seed_chunk(pass_seeds, -1)
        fetcher = create(*arguments)
        fetch = fetcher.fetch

        def fetch_seeded(request: Any) -> Any:
            if isinstance(fetcher.dataset, IterableDataset):
                seeds.seed_chunk(pass_seeds, next(turns))
                return fetch(request)
            self.seeded = self.seeded or SeededFetch(readers(fetcher.dataset, fetcher.collate_fn), self.origins)
            return self.seeded(derive_key(self.key, number, info.id, next(turns)), fetch, request)

        fetcher.fetch = fetch_seeded
        return fetcher
