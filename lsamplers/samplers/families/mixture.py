"""The parts of a ConcatDataset in set proportions."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate
from math import lcm
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lsamplers.core.errors import optional_count, whole_number
from lsamplers.core.permutation import Indices, derive_key, random_bits, ranges, runs_of, shuffle_runs
from lsamplers.core.stored import State
from lsamplers.samplers import moves
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import PARTS, Array, Column, DatasetView, flat_array, read_weights, stable_order
from lsamplers.samplers.families.passes import in_passes_each
from lsamplers.samplers.order import read_size

_BLOCK = 4096


class _Origin(NamedTuple):
    weights_since: int = 0  # the epoch from which the proportions are counted
    since: int = 0  # the epoch from which each source's count has this added
    offsets: tuple[int, ...] = ()


def _read_sizes(name: str, sizes: Any) -> Indices:
    sizes = getattr(sizes, "datasets", sizes)
    if not isinstance(sizes, list | tuple | range) and not hasattr(sizes, "tolist"):
        raise ValueError(f"sizes must be a list with one size per source, or a ConcatDataset, but is {sizes!r:.60}.")
    sizes = [read_size(name, size) for size in (sizes.tolist() if hasattr(sizes, "tolist") else sizes)]
    return np.array([whole_number(name, size) for size in flat_array(name, sizes).tolist()], np.int64)


class MixtureSampler(ResumableSampler):
    """Sources in proportion to `weights`, by default their sizes. Counts are exact block by block, not on average.

    Each source is an endless run of shuffled passes that carries on across epochs, and across a change of weights.
    """

    column_kinds: ClassVar = {
        "sizes": Column("sizes", _read_sizes, per_sample=False),
        "weights": Column("weights", read_weights, per_sample=False),
    }

    def __init__(
        self, sizes: Any = None, weights: Any = None, *, epoch_size: int | None = None, seed: int | None = None
    ) -> None:
        self.epoch_size = optional_count("epoch_size", epoch_size)
        self._origin = _Origin()
        if isinstance(weights, str):
            raise ValueError(f"weights must hold one number per source, but is {weights!r}.")
        super().__init__(seed=seed, sizes=PARTS if sizes is None else sizes, weights=weights)

    def size_of(self, columns: Mapping[str, Array]) -> int:
        return whole_number("The sum of sizes", sum(columns["sizes"].tolist()), low=1)

    def prepare(self) -> None:
        sizes = self.columns["sizes"]
        weights = self.columns.get("weights", sizes)
        if len(weights) != len(sizes):
            raise ValueError(f"There are {len(weights)} weights for {len(sizes)} sources. Give one for each.")
        if (empty := np.flatnonzero((sizes == 0) & (weights > 0))).size:
            raise ValueError(f"Source {empty[0]} is empty, but has weight {weights[empty[0]]}. Give it weight 0.")
        shares = [Fraction(weight) for weight in weights.tolist()]
        scale = lcm(*(share.denominator for share in shares))
        self._weight_before = [0, *accumulate(int(share * scale) for share in shares)]

    def meet_dataset(self, dataset: DatasetView, changed: bool) -> None:
        given = {**self._inputs.arrays, **self._inputs.given.columns}
        sizes, parts = given["sizes"].tolist() if "sizes" in given else [], dataset.parts()
        # Fewer or more sizes than parts are a grouping of the user's own.
        if len(sizes) == len(parts) and sum(sizes) == sum(parts) and sizes != parts:
            raise ValueError(f"sizes is {sizes}, but the dataset's parts have {parts} samples. Leave sizes out.")

    def epoch_length(self) -> int:
        return self.epoch_size or self._known_size()

    def order(self, epoch: int, positions: Indices) -> Indices:
        first, row = runs_of(positions // _BLOCK)
        if len(first) > 2:  # a few blocks at a time: for one rank of many, each batch lies in another
            return np.concatenate([self.order(epoch, part) for part in np.split(positions, first[2::2])])
        blocks = positions[first] // _BLOCK
        sources, slots, lengths = self._lay_out(epoch, blocks)
        at = (lengths.cumsum() - lengths)[row] + positions % _BLOCK
        sources, sizes = sources[at], self.columns["sizes"]
        keys = random_bits(self.key("passes"), np.arange(len(sizes)))
        starts: Indices = (sizes.cumsum() - sizes)[sources]
        return starts + in_passes_each(slots[at], sizes[sources], keys[sources])

    def extra_state(self) -> State:
        if self.size is None:
            return {}
        origin = self._origin
        return {
            "origin": [origin.weights_since, origin.since, list(origin.offsets)],
            "drawn": self._drawn_so_far().tolist(),
        }

    def load_extra_state(self, extra: State) -> None:
        weights_since, since, offsets = extra.get("origin", _Origin())
        self._origin = _Origin(weights_since, since, tuple(offsets))

    def carry_on(self, extra: State) -> None:
        self._origin = _Origin(self.ordered_since, self.ordered_since, tuple(extra.get("drawn", ())))

    def leave_early(self) -> None:
        # The samples that this epoch did not reach come first in the next, and the proportions run on undisturbed.
        origin = self._origin_in(self.epoch)
        given_back = self._drawn(self.epoch, len(self)) - self._drawn_so_far()
        self.ordered_since = self.epoch + 1
        self._origin = _Origin(
            origin.weights_since, self.ordered_since, tuple((self._offsets(origin) - given_back).tolist())
        )

    def order_check(self) -> Any:
        fresh = moves.trial_copy(self)
        fresh.load_extra_state({})
        return fresh.order(0, np.arange(min(8, len(self)), dtype=np.int64))

    def _drawn_so_far(self) -> Indices:
        block, within = divmod(self.cursor, _BLOCK)
        drawn = self._drawn(self.epoch, block * _BLOCK)
        if within:
            drawn += np.bincount(self._lay_out(self.epoch, np.array([block]))[0][:within], minlength=len(drawn))
        return drawn

    def _origin_in(self, epoch: int) -> _Origin:
        return self._origin if epoch >= self._origin.since else _Origin()

    def _offsets(self, origin: _Origin) -> Indices:
        sources = len(self._weight_before) - 1
        return np.array((origin.offsets + (0,) * sources)[:sources], np.int64)

    def _lay_out(self, epoch: int, blocks: Indices) -> tuple[Indices, Indices, Indices]:
        """For whole blocks, end to end: each position's source and its slot in that source. And the blocks' lengths."""
        edges = {
            edge: self._drawn(epoch, min(edge * _BLOCK, len(self)))
            for edge in {*blocks.tolist(), *(blocks + 1).tolist()}
        }
        before = np.array([edges[block] for block in blocks.tolist()])  # (blocks, sources)
        counts = np.array([edges[block + 1] for block in blocks.tolist()]) - before
        lengths, cells = counts.sum(axis=1), counts.ravel()
        keys = random_bits(derive_key(self.seed, epoch, "blocks"), blocks)
        shuffled = (lengths.cumsum() - lengths).repeat(lengths) + shuffle_runs(lengths, keys)
        cell = np.arange(len(cells)).repeat(cells)[shuffled]
        # Only the pattern of sources is shuffled. Each takes its slots in order, so it can carry on from any cursor.
        slots = np.empty_like(cell)
        slots[stable_order(cell)] = before.ravel().repeat(cells) + ranges(cells)
        return np.tile(np.arange(counts.shape[1]), len(blocks))[cell], slots, lengths

    def _drawn(self, epoch: int, position: int) -> Indices:
        """How many samples each source has given before this position."""
        origin = self._origin_in(epoch)
        counts = self._split((epoch - origin.weights_since) * len(self) + position, 0, len(self._weight_before) - 1)
        return np.array(counts, np.int64) + self._offsets(origin)

    def _split(self, count: int, low: int, high: int) -> list[int]:
        # Rounding at each halving never takes a sample back as the count grows; rounding cumulative quotas would.
        if high - low == 1 or not count:
            return [count] * (high - low)
        middle, before = (low + high) // 2, self._weight_before
        whole = before[high] - before[low]
        left = (2 * count * (before[middle] - before[low]) + whole) // (2 * whole)
        return self._split(left, low, middle) + self._split(count - left, middle, high)
