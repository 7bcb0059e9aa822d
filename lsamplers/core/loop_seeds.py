"""The seeds of a plain loop's steps. People seed after they have built their loaders, often each rank by itself."""

from typing import ClassVar

import torch

from lsamplers.core import seeds

SINCE_BUILT, SINCE_LOADED = "built", "loaded"  # from when on a seed of the user's counts after a load
_TYPED = 2**40  # a larger seed is one of our keys, or torch's choice for a process that was never seeded


def _users_seed() -> int | None:
    return seed if (seed := torch.initial_seed()) < _TYPED else None


class _Start:
    """The next time that any loader is read. It settles the seed of all that were built before."""

    upcoming: ClassVar["_Start"]

    def __init__(self) -> None:
        self.is_over = False
        self.seed: int | None = None
        self.all_ranks: dict[int, list[int]] = {}  # by this rank's seed, as loaders that are read have gathered them

    def close(self) -> None:
        if not self.is_over:
            self.is_over, self.seed = True, _users_seed()
        if self is _Start.upcoming:
            _Start.upcoming = _Start()


_Start.upcoming = _Start()


class LoopSeeds:
    def __init__(self) -> None:
        self._built = torch.initial_seed()
        self.by_rank = [self._built]
        self.wait(SINCE_BUILT)

    def wait(self, since: str | None) -> None:
        """For a seed that is set before the next start. None waits for none."""
        self._since, self._start = since, _Start.upcoming
        self._known = self._built if since == SINCE_BUILT else torch.initial_seed()

    def begin(self) -> None:
        self._start.close()
        _Start.upcoming.close()

    def follow(self) -> int | None:
        """Returns the user's seed if that is new."""
        start = self._start
        own = start.seed if start.is_over else _users_seed()
        new = own if self._since and own != self._known else None
        if new is not None:
            self.by_rank, self._known = [new], new
        if self._since == SINCE_BUILT:
            self.by_rank = start.all_ranks.get(self._known, self.by_rank)
        return new

    def share(self, rank: int) -> None:
        """On every process. Under tensor parallelism, several have one rank."""
        own = seeds.of_rank(self.by_rank, rank)
        self.by_rank = seeds.of_all_ranks(own, rank)
        if self._start.is_over:
            self._start.all_ranks[own] = self.by_rank

    def awaited(self, knows_all_ranks: bool) -> str | None:
        """For a state. Where it lacks the other ranks' seeds, they take those that their script sets again."""
        if not self._since or self._known in self._start.all_ranks:
            return None
        return SINCE_BUILT if not knows_all_ranks else None if self._start.is_over else SINCE_LOADED
