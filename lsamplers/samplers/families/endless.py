"""Full batches without end, for loops that count iterations."""

from collections.abc import Sized

import numpy as np

from lsamplers.core.errors import flag, whole_number
from lsamplers.core.permutation import Indices
from lsamplers.samplers import moves
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.families.passes import in_passes
from lsamplers.samplers.order import BLOCK


class EndlessBatchSampler(ResumableSampler):
    """`get_next(batch_size)` always gives that many indices, continuing in a new pass when this one runs out."""

    def __init__(self, size: int | Sized, shuffle: bool = True, *, seed: int | None = None) -> None:
        self.shuffle = flag("shuffle", shuffle)
        self._computed: tuple[object, int, Indices] = (None, 0, np.empty(0, np.int64))
        super().__init__(size, seed=seed)

    @property
    def epochs_completed(self) -> int:
        """How many passes have been left behind. One that is just used up does not count yet."""
        return self.epoch

    def order(self, epoch: int, positions: Indices) -> Indices:
        size = self._known_size()
        return in_passes(positions, size, self.key("passes"), epoch * size) if self.shuffle else positions

    def get_next(self, batch_size: int) -> Indices:
        size = self._known_size()
        if type(batch_size) is not int or not 1 <= batch_size <= size:
            batch_size = whole_number("batch_size", batch_size, low=1, high=size)
        left = size - self.cursor
        if batch_size <= left:
            return self._take(batch_size)
        rest = self._take(left)
        moves.finish_epoch(self)
        return np.concatenate([rest, self._take(batch_size - left)])

    def _take(self, count: int) -> Indices:
        order, cursor = (self._seed, self.epoch, self._size), self.cursor
        computed_for, start, indices = self._computed
        if count and (computed_for != order or not start <= cursor <= start + len(indices) - count):
            stop = min(len(self), cursor + max(count, BLOCK))
            start, indices = cursor, self.order(self.epoch, np.arange(cursor, stop, dtype=np.int64))
            self._computed = order, start, indices
        self._position.move_to(self.epoch, cursor + count)
        return indices[cursor - start : cursor - start + count].copy()
