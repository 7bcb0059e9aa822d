"""Cutting one global order into steps, and each step among the ranks."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from lsamplers.core.permutation import Indices


class Tail(Enum):
    """What becomes of an epoch's last samples when they do not fill a step on every rank."""

    PAD = auto()  # repeat a few, so that all ranks have equal shapes
    SPREAD = auto()  # unequal shapes; repeats only where a rank would get nothing
    UNEVEN = auto()  # as SPREAD, but such a rank takes one step less
    TRIM = auto()  # drop a few, so that all ranks have equal shapes
    DROP = auto()  # drop them all


class Sharding(NamedTuple):
    """A step depends only on how many units are left, so any cursor can be continued with any ranks and batch size."""

    per_rank: int
    rank: int
    world_size: int
    tail: Tail

    def steps(self, total: int, cursor: int = 0) -> int:
        """How many steps this rank has left."""
        left, step = total - cursor, self.per_rank * self.world_size
        if self.tail is Tail.DROP:
            return left // step
        if self.tail is Tail.TRIM:
            left -= left % self.world_size
        if self.tail is Tail.UNEVEN and self.per_rank == 1 and total >= self.world_size:
            left -= self.rank
        return -(-left // step)

    def cut(self, total: int, cursor: int, most: int) -> tuple[Indices, int]:
        """This rank's positions in up to `most` steps of equal shape, (steps, units), and the units in each step.

        Positions from `total` on are padding.
        """
        left, ranks = total - cursor, self.world_size
        step = self.per_rank * ranks
        if not self.steps(total, cursor):
            return np.empty((0, 0), np.int64), 0
        if whole := min(most, self._whole_steps(left)):
            start = cursor + self.rank * self.per_rank
            if ranks == 1 or whole == 1:
                return np.arange(start, start + whole * self.per_rank, dtype=np.int64).reshape(whole, -1), step
            return (start + step * np.arange(whole, dtype=np.int64))[:, None] + np.arange(self.per_rank), step
        used = left if left < step else (left + 1) // 2
        shared = max(used, ranks)
        if self.tail in (Tail.PAD, Tail.TRIM):
            shared = (used + (ranks - 1 if self.tail is Tail.PAD else 0)) // ranks * ranks
        each, extra = divmod(shared, ranks)
        start = cursor + self.rank * each + min(self.rank, extra)
        return np.arange(start, start + each + (self.rank < extra), dtype=np.int64)[None], used

    def advance(self, total: int, cursor: int, steps: int) -> int:
        """The cursor that many steps on."""
        whole = min(steps, self._whole_steps(total - cursor))
        cursor += whole * self.per_rank * self.world_size
        for _ in range(steps - whole):
            cursor += self.cut(total, cursor, 1)[1]
        return cursor

    def _whole_steps(self, left: int) -> int:
        whole, rest = divmod(left, self.per_rank * self.world_size)
        # A rest too small to reach every rank is shared out together with the step before it.
        borrows = self.tail in (Tail.SPREAD, Tail.UNEVEN) and self.per_rank > 1 and 0 < rest < self.world_size
        return max(0, whole - borrows)
