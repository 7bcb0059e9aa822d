"""Running torch's DataLoader on requests that we hand it."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from lsamplers.core.seeds import seed_globals

_GRACE_SECONDS = 120
# Arguments of DataLoader that say how to fetch, and not what.
FETCH_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
)


@dataclass(frozen=True)
class Seeded:
    """Indices that seed the worker as it takes them off its queue, so that the dataset needs no wrapper."""

    indices: Any
    key: int

    def __reduce__(self) -> tuple[Any, ...]:
        return seed_for, (self.indices, self.key)


def seed_for(indices: Any, key: int) -> Any:
    seed_globals(key)
    return indices


def pinned(batch: Any) -> Any:
    return pin_memory(batch) if torch.cuda.is_available() else batch


class _Requests:
    def __init__(self) -> None:
        self.pending: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pending)


class Workers:
    """One DataLoader, kept while its workers persist."""

    def __init__(self, dataset: Any, batched: bool, options: dict[str, Any], shielded: bool) -> None:
        self._requests = _Requests()
        self._iterators: WeakSet[Any] = WeakSet()
        order: dict[str, Any] = (
            {"batch_sampler": self._requests} if batched else {"sampler": self._requests, "batch_size": None}
        )
        if shielded:
            options = {**options, "worker_init_fn": partial(_start_shielded, options["worker_init_fn"])}
        # With a generator of its own, iter() leaves the global one alone.
        self._generator = torch.Generator()
        self._loader = DataLoader(dataset, generator=self._generator, **order, **options)

    def fetch(self, requests: Iterable[Any], seed: int) -> Iterator[Any]:
        self._requests.pending = requests
        self._generator.manual_seed(seed)
        iterator = iter(self._loader)
        self._iterators.add(iterator)
        return iterator

    def stop(self) -> None:
        """Also workers that do not persist, whose iterator a traceback may be keeping alive."""
        for iterator in self._iterators if self._loader.num_workers else ():
            iterator._shutdown_workers()
        self._loader._iterator = None


def _start_shielded(start: Callable[[int], None] | None, worker: int) -> None:
    # Handlers, because a mask or SIG_IGN would pass to any program that the dataset starts.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), outlast_signal)
    if start is not None:
        start(worker)


def outlast_signal(number: int, _: object) -> None:
    """A terminal or a scheduler signals every process of a job, but workers must last until the next safe point."""
    if number == signal.SIGTERM:
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()
