"""The parts of a ConcatDataset in set proportions."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lsamplers.core.errors import optional_count
from lsamplers.core.permutation import Indices, derive_key, random_bits, ranges, runs_of, shuffle_runs
from lsamplers.core.stored import State
from lsamplers.samplers import moves
from lsamplers.samplers.columns import PARTS, Column, read_weights, stable_order
from lsamplers.samplers.families.passes import in_passes_each
from lsamplers.samplers.families.proportions import Proportions, read_names, read_schedule
from lsamplers.samplers.inputs import Reset
from lsamplers.samplers.parts import SIZES, _PartsSampler
from lsamplers.samplers.tables import Latest

_BLOCK = 4096


class _Origin(NamedTuple):
    """What the order from epoch `since` on takes over from the epochs before."""

    weights_since: int = 0  # the epoch from which the proportions are counted
    since: int = 0
    offsets: tuple[int, ...] = ()  # added to each source's count
    weights_from: int = 0  # the position in `weights_since`
    samples: int = 0  # drawn before `since`


class _Stage(NamedTuple):
    """A stretch under one set of weights. Its order is as if it never ended, so a later one cannot change it."""

    start: int  # epoch times epoch length, plus position
    proportions: Proportions
    offsets: Indices

    def drawn(self, at: int) -> Indices:
        """How many samples each source has given by then. It holds at the edges of blocks."""
        return self.proportions.split(at - self.start) + self.offsets


class MixtureSampler(_PartsSampler):
    """Sources in proportion to `weights`, by default their sizes. Counts are exact block by block, not on average.

    Each source is an endless run of shuffled passes that carries on across epochs, and across a change of weights.
    `schedule` maps a number of samples drawn since the run began to the weights from there on. With `names`, a source
    keeps its position when others come or go.
    """

    column_kinds: ClassVar = {"sizes": SIZES, "weights": Column("weights", read_weights, per_sample=False)}

    def __init__(
        self,
        sizes: Any = None,
        weights: Any = None,
        *,
        epoch_size: int | None = None,
        schedule: Mapping[int, Sequence[float]] | None = None,
        names: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        self.epoch_size = optional_count("epoch_size", epoch_size)
        self._schedule = {} if schedule is None else read_schedule(schedule)
        self._names = None if names is None else read_names(names)
        self._origin = _Origin()
        self._shuffles: list[int] = []  # which shuffle each source has, once that is not its own number
        self._absent: dict[str, list[int]] = {}  # the shuffle and the count of each source that has gone
        if isinstance(weights, str):
            raise ValueError(f"weights must hold one number per source, but is {weights!r}.")
        super().__init__(seed=seed, sizes=PARTS if sizes is None else sizes, weights=weights)

    @property
    def schedule(self) -> dict[int, list[float]]:
        return {samples: list(weights) for samples, weights in self._schedule.items()}

    @property
    def names(self) -> list[str] | None:
        return self._names and list(self._names)

    def prepare(self) -> None:
        sizes = self.columns["sizes"]
        if self._names and len(self._names) != len(sizes):
            raise ValueError(f"There are {len(self._names)} names for {len(sizes)} sources. Give one for each.")
        self._proportions = Proportions(self.columns.get("weights", sizes), sizes)
        self._scheduled = {
            samples: Proportions(np.array(weights), sizes, f" in schedule[{samples}]")
            for samples, weights in self._schedule.items()
        }
        self._stages = Latest[list[_Stage]]()

    def check_reset(self, asked: Reset) -> None:
        if self._schedule and "weights" in asked.columns:
            raise ValueError("weights cannot be reset, because this mixture has a schedule. Add a stage to it instead.")

    def epoch_length(self) -> int:
        return self.epoch_size or self._known_size()

    def order(self, epoch: int, positions: Indices) -> Indices:
        stages, begins = self._stages_in(epoch), epoch * len(self)
        low, high = (_stage_at(stages, begins + int(position)) for position in (positions.min(), positions.max()))
        if low == high:
            return self._order_in(stages[low], epoch, positions)
        numbers = low + np.searchsorted(
            [each.start - begins for each in stages[low + 1 : high + 1]], positions, "right"
        )
        items = np.empty_like(positions)
        for number in np.unique(numbers):
            items[numbers == number] = self._order_in(stages[number], epoch, positions[numbers == number])
        return items

    def _order_in(self, stage: _Stage, epoch: int, positions: Indices) -> Indices:
        first, row = runs_of(positions // _BLOCK)
        if len(first) > 2:  # a few blocks at a time: for one rank of many, each batch lies in another
            return np.concatenate([self._order_in(stage, epoch, part) for part in np.split(positions, first[2::2])])
        blocks = positions[first] // _BLOCK
        sources, slots, lengths = self._lay_out(stage, epoch, blocks)
        at = (lengths.cumsum() - lengths - np.maximum(blocks * _BLOCK, self._begin(stage, epoch)))[row] + positions
        sources, sizes = sources[at], self.columns["sizes"]
        keys = random_bits(self.key("passes"), np.array(self._shuffle_numbers(), np.int64))
        starts: Indices = (sizes.cumsum() - sizes)[sources]
        return starts + in_passes_each(slots[at], sizes[sources], keys[sources])

    def _lay_out(self, stage: _Stage, epoch: int, blocks: Indices) -> tuple[Indices, Indices, Indices]:
        """For whole blocks, end to end: each position's source and its slot in that source. And the blocks' lengths."""
        length, begin = len(self), self._begin(stage, epoch)
        edges = {
            edge: stage.drawn(epoch * length + min(max(edge * _BLOCK, begin), length))
            for edge in {*blocks.tolist(), *(blocks + 1).tolist()}
        }
        before = np.array([edges[block] for block in blocks.tolist()])  # (blocks, sources)
        counts = np.array([edges[block + 1] for block in blocks.tolist()]) - before
        lengths, cells = counts.sum(axis=1), counts.ravel()
        # A stage that begins inside a block must not repeat the shuffle whose start has just been drawn.
        keys = random_bits(derive_key(self.seed, epoch, "blocks", *[begin] * bool(begin)), blocks)
        shuffled = (lengths.cumsum() - lengths).repeat(lengths) + shuffle_runs(lengths, keys)
        cell = np.arange(len(cells)).repeat(cells)[shuffled]
        # Only the pattern of sources is shuffled. Each takes its slots in order, so it can carry on from any cursor.
        slots = np.empty_like(cell)
        slots[stable_order(cell)] = before.ravel().repeat(cells) + ranges(cells)
        return np.tile(np.arange(counts.shape[1]), len(blocks))[cell], slots, lengths

    # Stages and counts

    def _origin_in(self, epoch: int) -> _Origin:
        return self._origin if epoch >= self._origin.since else _Origin()

    def _stages_in(self, epoch: int) -> list[_Stage]:
        origin = self._origin_in(epoch)
        return self._stages.get((self.seed, len(self), origin), lambda: self._stages_from(origin))

    def _stages_from(self, origin: _Origin) -> list[_Stage]:
        length, sources = len(self), len(self.columns["sizes"])
        passed = [self._proportions, *(each for samples, each in self._scheduled.items() if samples < origin.samples)]
        offsets = np.array((origin.offsets + (0,) * sources)[:sources], np.int64)
        stages = [_Stage(origin.weights_since * length + origin.weights_from, passed[-1], offsets)]
        for samples, proportions in list(self._scheduled.items())[len(passed) - 1 :]:
            start = origin.since * length + samples - origin.samples
            stages.append(_Stage(start, proportions, self._drawn(stages[-1], *divmod(start, length))))
        return stages

    def _begin(self, stage: _Stage, epoch: int) -> int:
        """The stage's first position in this epoch."""
        return max(0, stage.start - epoch * len(self))

    def _drawn(self, stage: _Stage, epoch: int, position: int) -> Indices:
        """How many samples each source has given before this position."""
        block = position // _BLOCK
        edge = max(block * _BLOCK, self._begin(stage, epoch))
        drawn = stage.drawn(epoch * len(self) + edge)
        if position > edge:
            sources = self._lay_out(stage, epoch, np.array([block]))[0]
            drawn += np.bincount(sources[: position - edge], minlength=len(drawn))
        return drawn

    def _so_far(self) -> tuple[_Stage, Indices, int]:
        """The stage of the last sample drawn, each source's count, and the count since the run began."""
        epoch, cursor = self.epoch, self.cursor
        if (epoch + 1, cursor) == (self._origin.since, len(self)):  # loaded at the end of an epoch over other data
            epoch, cursor = epoch + 1, 0
        origin, stages = self._origin_in(epoch), self._stages_in(epoch)
        stage = stages[_stage_at(stages, epoch * len(self) + cursor - bool(cursor))]
        return stage, self._drawn(stage, epoch, cursor), origin.samples + (epoch - origin.since) * len(self) + cursor

    def leave_early(self) -> None:
        # The samples that this epoch did not reach come first in the next, and the proportions run on undisturbed.
        stage, drawn, samples = self._so_far()
        self.ordered_since = self.epoch + 1
        offsets = drawn - stage.proportions.split(self.ordered_since * len(self) - stage.start)
        epoch, position = divmod(stage.start, len(self))
        self._origin = _Origin(epoch, self.ordered_since, tuple(offsets.tolist()), position, samples)

    # Its state

    def _shuffle_numbers(self) -> list[int]:
        sources, taken = len(self.columns["sizes"]), [*self._shuffles, *(each[0] for each in self._absent.values())]
        unused = max(taken, default=-1) + 1
        return [*self._shuffles, *range(unused, unused + sources)][:sources]

    def _passed(self, samples: int) -> dict[int, list[float]]:
        return {start: weights for start, weights in self.schedule.items() if start < samples}

    def extra_state(self) -> State:
        if self.size is None:
            return {}
        _, drawn, samples = self._so_far()
        return {
            "origin": [list(part) if isinstance(part, tuple) else part for part in self._origin],
            "drawn": drawn.tolist(),
            "samples": samples,
            "stages": [list(stage) for stage in self._passed(samples).items()],
            "names": self.names,
            "shuffles": self._shuffle_numbers(),
            "absent": {name: list(place) for name, place in self._absent.items()},
        }

    def other_history(self, extra: State) -> tuple[str, Any, Any] | None:
        if extra.get("names") not in (None, self._names):
            return "names", extra["names"], self.names
        samples = _samples_in(extra)
        saved, present = dict(extra.get("stages", ())), self._passed(samples)
        return None if saved == present else (f"the schedule for its first {samples:,} samples", saved, present)

    def load_extra_state(self, extra: State) -> None:
        weights_since, since, offsets, *rest = extra.get("origin", _Origin())
        rest = rest or [0, sum(offsets) + (since - weights_since) * len(self)]  # format 1 has neither
        self._origin = _Origin(weights_since, since, tuple(offsets), *rest)
        self._shuffles, self._absent = list(extra.get("shuffles", ())), dict(extra.get("absent", {}))

    def carry_on(self, extra: State) -> None:
        drawn, shuffles, absent = extra.get("drawn", []), extra.get("shuffles", []), dict(extra.get("absent", {}))
        if self._names and extra.get("names"):
            absent |= {name: place for name, *place in zip(extra["names"], shuffles, drawn, strict=True)}
            unused = count(max(shuffle for shuffle, _ in absent.values()) + 1)
            shuffles, drawn = zip(*(absent.pop(name, None) or (next(unused), 0) for name in self._names), strict=True)
        self._shuffles, self._absent = list(shuffles), absent
        self._origin = _Origin(self.ordered_since, self.ordered_since, tuple(drawn), 0, _samples_in(extra))

    def order_check(self) -> Any:
        fresh = moves.trial_copy(self)
        fresh.load_extra_state({})
        unscheduled = _Stage(0, self._proportions, np.zeros_like(self.columns["sizes"]))
        return fresh._order_in(unscheduled, 0, np.arange(min(8, len(self)), dtype=np.int64))


def _stage_at(stages: list[_Stage], at: int) -> int:
    return bisect_right(stages, at, key=lambda stage: stage.start) - 1


def _samples_in(extra: State) -> int:
    return int(extra.get("samples", sum(extra.get("drawn", ()))))
