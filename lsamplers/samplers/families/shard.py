"""A shuffle that reads each shard of a dataset about once."""

from typing import Any, ClassVar

import numpy as np

from lsamplers.core.errors import whole_number
from lsamplers.core.permutation import Indices, permute, permute_each, random_bits
from lsamplers.samplers.columns import PARTS
from lsamplers.samplers.parts import SIZES, _PartsSampler
from lsamplers.samplers.tables import Latest


class ShardSampler(_PartsSampler):
    """Every sample once an epoch, with about `window` shards open at a time over all ranks.

    Each epoch shuffles the shards and the rows of each, and lays them end to end. That line is cut into `window` lanes,
    which give a sample each in turn. A step is sorted by lane before it is shared out, so ranks keep to their lanes.
    """

    column_kinds: ClassVar = {"sizes": SIZES}

    def __init__(self, sizes: Any = None, *, window: int = 32, seed: int | None = None) -> None:
        self.window = whole_number("window", window, low=1, high=2**20)
        super().__init__(seed=seed, sizes=PARTS if sizes is None else sizes)

    def prepare(self) -> None:
        sizes, total = self.columns["sizes"], self._known_size()
        lanes = min(self.window, total)
        # In bit-reversed order, any few turns in a row are spread evenly over the lanes, and so over the ranks.
        turns, mirrored = np.arange(lanes), np.zeros(lanes, np.int64)
        for bit in range(lanes.bit_length()):
            mirrored = mirrored << 1 | turns >> bit & 1
        turn_of_lane = mirrored.argsort()
        self._lane_of_turn = turn_of_lane.argsort()
        lengths = total // lanes + (turn_of_lane < total % lanes)
        self._start_of_turn = (lengths.cumsum() - lengths)[self._lane_of_turn]
        self._first_rows = sizes.cumsum() - sizes
        self._line = Latest[tuple[Indices, Indices]]()

    def order(self, epoch: int, positions: Indices) -> Indices:
        key = self.key(epoch, "shards")
        shuffled, ends = self._line.get(key, lambda: self._lay_out(key))
        along, turns = np.divmod(positions, len(self._start_of_turn))
        along += self._start_of_turn[turns]
        at = np.searchsorted(ends, along, side="right")
        shards = shuffled[at]
        sizes = self.columns["sizes"][shards]
        rows = permute_each(along - ends[at] + sizes, sizes, random_bits(self.key(epoch, "rows"), shards))
        rows += self._first_rows[shards]
        return rows

    def _lay_out(self, key: int) -> tuple[Indices, Indices]:
        sizes = self.columns["sizes"]
        shuffled = permute(np.arange(len(sizes), dtype=np.int64), len(sizes), key)
        return shuffled, sizes[shuffled].cumsum()

    def arrange_steps(self, positions: Indices, cursor: int, step: int) -> Indices:
        # Only a step's first round of turns is sorted, so the cost does not grow with the number of ranks.
        lanes, starts = len(self._lane_of_turn), cursor + step * np.arange(len(positions))[:, None]
        rounds, rest = divmod(step, lanes)
        by_lane = self._lane_of_turn[(starts + np.arange(min(step, lanes))) % lanes].argsort(axis=1).ravel()
        counts = rounds + (by_lane < rest)
        ends = cursor + counts.cumsum()
        at = np.searchsorted(ends[:-1], positions, side="right")
        arranged = starts + by_lane[at] + lanes * (positions - ends[at] + counts[at])
        return np.where(positions < ends[-1], arranged, positions)
