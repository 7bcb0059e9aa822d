"""A mixture's weights, and their schedule."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate
from math import lcm
from typing import Any

import numpy as np

from lsamplers.core.errors import whole_number
from lsamplers.core.permutation import Indices
from lsamplers.samplers.columns import Array, read_weights


class Proportions:
    """Shares any number of samples out among the sources, in whole numbers."""

    def __init__(self, weights: Array, sizes: Indices, where: str = "") -> None:
        if len(weights) != len(sizes):
            raise ValueError(f"There are {len(weights)} weights{where} for {len(sizes)} sources. Give one for each.")
        if (empty := np.flatnonzero((sizes == 0) & (weights > 0))).size:
            raise ValueError(
                f"Source {empty[0]} is empty, but has weight {weights[empty[0]]}{where}. Give it weight 0."
            )
        shares = [Fraction(weight) for weight in weights.tolist()]
        scale = lcm(*(share.denominator for share in shares))
        self._weight_before = [0, *accumulate(int(share * scale) for share in shares)]

    def split(self, count: int) -> Indices:
        return np.array(self._split(count, 0, len(self._weight_before) - 1), np.int64)

    def _split(self, count: int, low: int, high: int) -> list[int]:
        # Rounding at each halving never takes a sample back as the count grows; rounding cumulative quotas would.
        if high - low == 1 or not count:
            return [count] * (high - low)
        middle, before = (low + high) // 2, self._weight_before
        whole = before[high] - before[low]
        left = (2 * count * (before[middle] - before[low]) + whole) // (2 * whole)
        return self._split(left, low, middle) + self._split(count - left, middle, high)


def read_schedule(schedule: Any) -> dict[int, list[float]]:
    if not isinstance(schedule, Mapping):
        raise ValueError(
            "schedule must map numbers of samples to weights, as in {1_000_000: [0.2, 0.8]}, "
            f"but is {schedule!r:.60}."
        )
    stages = {_read_count(count): read_weights(f"schedule[{count}]", schedule[count]).tolist() for count in schedule}
    return dict(sorted(stages.items()))


def _read_count(count: Any) -> int:
    is_whole = isinstance(count, float) and count.is_integer()  # as in 2e9
    return whole_number("schedule's number of samples", int(count) if is_whole else count)


def read_names(names: Any) -> list[str]:
    listed = [] if isinstance(names, str | set) or not hasattr(names, "__iter__") else list(names)
    if not listed or not all(isinstance(name, str) for name in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"names must be a list with a different string for each source, but is {names!r:.100}.")
    return [str(name) for name in listed]
