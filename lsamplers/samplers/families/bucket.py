"""Batches of similar length."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from lsamplers.core.errors import optional_count
from lsamplers.core.permutation import Indices, permute, permute_each, random_bits, ranges, runs_of, shuffle_runs
from lsamplers.core.stored import State
from lsamplers.samplers import moves
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import Column, read_amounts, stable_order
from lsamplers.samplers.order import Ragged
from lsamplers.samplers.tables import ByLength, Latest, require_lengths

_NEIGHBOURS = 8  # so that 1, 2, 4 and 8 ranks have one order


class BucketSampler(ResumableSampler):
    """Batches of `batch_size` items, or of as many as keep count times longest length within `max_tokens`.

    The samples are sorted by length and cut once, so every epoch has the same number of batches. Each epoch then
    shuffles samples of equal length, lets each batch trade members with those beside it, and shuffles the batches.

    They are shuffled in runs of `neighbours`, so that the ranks of one step have about the same work. With `batch_size`
    that is by default 8, or the number of ranks where it does not divide 8. With `max_tokens` it is 1.
    """

    algorithm = 2
    older_algorithms = (1,)
    column_kinds: ClassVar = {"lengths": Column("lengths", read_amounts)}
    yields_batches = True

    def __init__(
        self,
        lengths: Any,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        neighbours: int | None = None,
        seed: int | None = None,
    ) -> None:
        if (batch_size is None) == (max_tokens is None):
            raise ValueError(
                f"BucketSampler needs either batch_size or max_tokens, but they are {batch_size} and {max_tokens}."
            )
        self.batch_size = optional_count("batch_size", batch_size)
        self.max_tokens = optional_count("max_tokens", max_tokens)
        self.neighbours = optional_count("neighbours", neighbours)
        self._ranks = 1
        self._kept_runs: dict[int, int] = {}  # by epoch, for those that were begun on other ranks
        super().__init__(seed=seed, lengths=require_lengths(lengths))

    def prepare(self) -> None:
        line, total = ByLength(self.columns["lengths"], self.max_tokens), self._known_size()
        if self.batch_size:  # the one short batch takes the longest samples, where it saves most padding
            cuts = np.arange(total, -self.batch_size, -self.batch_size)[::-1].clip(min=0)
            reach = (self.batch_size + 1) // 3
            edges = np.add.outer(cuts[1:-1], [-reach, reach]).ravel().clip(min=0)
        else:
            fit = np.minimum((self.max_tokens or 0) // np.maximum(line.lengths, 1e-9), total).astype(np.int64)
            cuts = _cut_by_tokens(fit, line.starts, total, int if self.algorithm == 1 else lambda n: min(4, n // 4))
            middles = (cuts[:-1] + cuts[1:]) // 2
            # A batch takes from the one before it only what is short enough for its size.
            fitting = line.starts[np.searchsorted(fit, np.diff(cuts))]
            edges = np.sort(np.concatenate([middles, np.maximum(fitting[1:], middles[:-1])]))
        self._line, self._cuts = line, cuts
        self._stretches = np.diff(np.concatenate([[0], edges, [total]]))  # of the line, each shuffled in itself
        self._samples, self._batches = Latest[Indices](), Latest[Indices]()

    def epoch_length(self) -> int:
        return len(self._cuts) - 1

    def indices_per_position(self) -> int:
        return self._known_size() // len(self)

    def order(self, epoch: int, positions: Indices) -> Ragged:
        if self.algorithm == 1:
            return self._first_order(epoch, positions)
        key, run = self.key(epoch, "batches"), self._run_in(epoch)
        batches = self._batches.get((key, run), lambda: _in_runs(len(self), run, key))[positions]
        samples = self._samples.get(key, lambda: self._deal(epoch))
        return Ragged(samples, self._cuts[batches], self._cuts[batches + 1] - self._cuts[batches])

    def _deal(self, epoch: int) -> Indices:
        sizes = self._stretches
        places = shuffle_runs(sizes, random_bits(self.key(epoch, "trades"), np.arange(len(sizes))))
        places += (sizes.cumsum() - sizes).repeat(sizes)
        return self._line.shuffled(self.key(epoch, "ties"))[places]

    # The runs follow the ranks, but an epoch that has begun keeps its order

    def _run_in(self, epoch: int) -> int:
        level = self._ranks if _NEIGHBOURS % self._ranks else _NEIGHBOURS
        return self.neighbours or self._kept_runs.get(epoch) or (level if self.batch_size else 1)

    def _keep_run(self, run: int) -> None:
        if run != self._run_in(self.epoch):
            self._kept_runs = {**self._kept_runs, self.epoch: run}

    def meet_ranks(self, world_size: int) -> None:
        run, self._ranks = self._run_in(self.epoch), world_size
        if self._position.has_begun:
            self._keep_run(run)

    def extra_state(self) -> State:
        return {"run": self._run_in(self.epoch), "kept_runs": [list(kept) for kept in self._kept_runs.items()]}

    def load_extra_state(self, extra: State) -> None:
        self._kept_runs = dict(extra.get("kept_runs", ()))
        if self.cursor and "run" in extra:
            self._keep_run(extra["run"])

    def carry_on(self, extra: State) -> None:
        self._kept_runs = {}

    def order_check(self) -> Any:
        alone = moves.trial_copy(self)
        alone._ranks, alone._kept_runs = 1, {}
        return super(BucketSampler, alone).order_check()

    def _first_order(self, epoch: int, positions: Indices) -> Ragged:
        """Algorithm 1: batches in any order, each of which trades with one neighbour."""
        batches = permute(positions, len(self), self.key(epoch, "batches"))
        cuts, line = self._cuts, self._line
        pairs = batches - (batches + epoch) % 2  # the neighbour changes sides every epoch
        pair_start, counts = cuts[pairs.clip(min=0)], cuts[batches + 1] - cuts[batches]
        pair_sizes = cuts.take(pairs + 2, mode="clip") - pair_start
        traded = shuffle_runs(pair_sizes, random_bits(self.key(epoch, "pairs"), pairs))
        own_share = (pair_sizes.cumsum() - pair_sizes + cuts[batches] - pair_start).repeat(counts) + ranges(counts)
        by_length = pair_start.repeat(counts) + traded[own_share]
        members = self._samples.get("unshuffled", lambda: stable_order(line.tie_of))
        tie = line.tie_of[members[by_length]]
        starts = line.starts[tie]
        within = permute_each(by_length - starts, line.counts[tie], random_bits(self.key(epoch, "ties"), tie))
        return Ragged(members[starts + within], counts.cumsum() - counts, counts)


def _in_runs(batches: int, run: int, key: int) -> Indices:
    """A shuffle of the batches in which each `run` in a row are neighbours."""
    whole, rest = divmod(batches, run)
    if run == 1 or not whole:
        return permute(np.arange(batches), batches, key)
    starts = run * permute(np.arange(whole), whole, key)[:, None]
    luck = random_bits(key, np.arange(whole + 1)[:, None]).view(np.int64)
    # The short run comes last. It lies beside the first, with which the last step is padded.
    short = starts[0] + run * (luck[-1] & 1)
    # Within a run only halves change places, or else its direction, so that it is level on fewer ranks too.
    places, luck = np.arange(run), luck[:-1]
    places = places ^ luck % run if run.bit_count() == 1 else np.where(luck & 1, places, places[::-1])
    return np.append(starts + rest * (starts >= short) + places, short + np.arange(rest))


def _cut_by_tokens(fit: Indices, starts: Indices, total: int, reach: Callable[[int], int]) -> Indices:
    """Where batches start, if `fit` samples of each tie fit into one.

    Each is sized for a sample that it may get in a trade, `reach(size)` back in the batch before it.
    """
    first, _ = runs_of(fit)
    counts, ends = fit[first].tolist(), [*starts[first[1:]].tolist(), total]
    widths, repeats, previous, start = [0], [1], 0, 0
    while start < total:
        # All batches up to the point where one more item fits are cut at once.
        run = bisect_right(ends, previous)
        widths.append(counts[run])
        repeats.append(max(1, -(-(ends[run] - start) // counts[run])))
        start += counts[run] * repeats[-1]
        previous = start - reach(counts[run])
    return np.repeat(widths, repeats).cumsum().clip(max=total)
