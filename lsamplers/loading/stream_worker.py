"""A stream, served chunk by chunk on request, in a worker or in the main process.

To the DataLoader this is a map-style dataset. It deals requests to the workers in turn, just as it would deal a
stream's batches, and the requests carry what a worker needs to know, even a persistent one.
"""

import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from lsamplers.core.permutation import derive_key
from lsamplers.core.seeds import seed_accelerator, seed_host
from lsamplers.core.stored import digest, pack, unpack


class Opening(NamedTuple):
    """How a worker begins a pass."""

    number: int
    seed: int  # for the main process; a worker has its own
    state: Any
    from_start: bool


class Request(NamedTuple):
    first: int  # counted within this worker's pass
    count: int  # type: ignore[assignment]
    deliver: bool = False
    want_state: bool = False  # after this chunk
    opening: Opening | None = None


class Reply(NamedTuple):
    filled: bool
    content: Any
    state: Any
    first_digest: str | None


class StreamServer(Dataset[Reply]):
    def __init__(self, dataset: Any, chunk: int, finish: Callable[[list[Any]], Any] | None, drop_last: bool) -> None:
        self.dataset, self.chunk, self.finish, self.drop_last = dataset, chunk, finish, drop_last
        self.replay_rng, self.stateful = True, False
        self.start_worker: Callable[[int], None] | None = None
        self._worker_seeds: tuple[int, ...] = ()
        self._seeds: tuple[int, ...] = ()
        self._items: Iterator[Any] = iter(())

    def __getitem__(self, request: Request) -> Reply:
        if request.opening is not None:
            return Reply(False, None, self._open(request.opening), None)
        items: list[Any] = []
        first_digest = None
        for number in range(request.first, request.first + request.count):
            self._seed(number)
            items = list(islice(self._items, self.chunk))
            if len(items) < self.chunk:
                self._items = iter(())
            if number == 0:
                first_digest = digest(items)
        if not request.deliver:
            return Reply(bool(items), None, None, first_digest)
        if len(items) < (self.chunk if self.drop_last else 1):
            return Reply(False, None, self._state(), first_digest)  # from which the next pass begins
        state = self._state() if request.want_state and len(items) == self.chunk else None
        return Reply(True, items if self.finish is None else self.finish(items), state, first_digest)

    def _state(self) -> Any:
        return pack(self.dataset.state_dict()) if self.stateful else None

    def _open(self, opening: Opening) -> Any:
        """Returns the dataset's state, if this is the start of the pass."""
        if opening.from_start:
            begin_pass_from(self.dataset, opening.state)
        self._seeds = tuple(derive_key(seed, opening.number) for seed in self._worker_seeds or (opening.seed,) * 3)
        if self.finish is None and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(opening.number)  # passes are not epochs here, so the user cannot
        if not opening.from_start:
            self.dataset.load_state_dict(unpack(opening.state))
        state = self._state() if opening.from_start else None
        self._seed(-1)
        self._items = iter(self.dataset)
        return state

    def _seed(self, number: int) -> None:
        if self.replay_rng:
            keys = [derive_key(seed, number) for seed in self._seeds]
            seed_host(*keys)
            seed_accelerator(keys[0])


def begin_pass_from(dataset: Any, state: Any) -> None:
    if state is not None:
        dataset.load_state_dict(unpack(state))
    if getattr(dataset, "_starting_state_dict", None) is not None:
        dataset._starting_state_dict = None  # Hugging Face would skip to a loaded position in every later pass too


def start_stream_worker(worker: int) -> None:
    info: Any = get_worker_info()
    server: StreamServer = info.dataset
    object.__setattr__(info, "dataset", server.dataset)  # frozen, and the user's code expects its own dataset there
    if server.start_worker is not None:
        server.start_worker(worker)
    # One draw from each generator: those that two workers or ranks share stay shared, and the others stay apart.
    server._worker_seeds = (
        int(torch.randint(2**62, ())),
        int(np.random.randint(2**62, dtype=np.int64)),
        random.getrandbits(62),
    )


def as_is(reply: Reply) -> Reply:
    return reply
