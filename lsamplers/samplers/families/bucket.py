"""Batches of similar length."""

from bisect import bisect_right
from typing import Any, ClassVar

import numpy as np

from lsamplers.core.errors import optional_count
from lsamplers.core.permutation import Indices, permute, permute_each, random_bits, ranges, runs_of, shuffle_runs
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import Array, Column, Groups, numbered, read_amounts


class BucketSampler(ResumableSampler):
    """Batches of `batch_size` items, or of as many as keep count times longest length within `max_tokens`.

    The samples are sorted by length and cut once, so every epoch has the same number of batches. Each epoch then
    shuffles samples of equal length, lets each batch trade members with one neighbour, and shuffles the batches.
    """

    column_kinds: ClassVar = {"lengths": Column("lengths", read_amounts)}
    yields_batches = True

    def __init__(
        self, lengths: Any, *, batch_size: int | None = None, max_tokens: int | None = None, seed: int | None = None
    ) -> None:
        if (batch_size is None) == (max_tokens is None):
            raise ValueError(
                f"BucketSampler needs either batch_size or max_tokens, but they are {batch_size} and {max_tokens}."
            )
        if lengths is None:
            raise ValueError("lengths is None. Pass one length per sample, or the name of a dataset column.")
        self.batch_size = optional_count("batch_size", batch_size)
        self.max_tokens = optional_count("max_tokens", max_tokens)
        super().__init__(seed=seed, lengths=lengths)

    def prepare(self) -> None:
        lengths = self.columns["lengths"]
        if self.max_tokens and lengths.max() > self.max_tokens:
            raise ValueError(
                f"Sample {lengths.argmax()} has length {lengths.max():.12g}, more than max_tokens={self.max_tokens}. "
                "Raise max_tokens, or shorten or leave out that sample."
            )
        distinct, numbers = numbered(-lengths)  # longest first
        self._ties = Groups.of(numbers)
        self._tie_at = np.arange(len(distinct), dtype=np.int32).repeat(self._ties.sizes)
        if self.batch_size:  # the one short batch takes the longest samples, where it saves most padding
            self._cuts = np.arange(len(lengths), -self.batch_size, -self.batch_size)[::-1].clip(min=0)
        else:
            self._cuts = _cut_by_tokens(-distinct, self._ties.starts, len(lengths), self.max_tokens or 0)

    def epoch_length(self) -> int:
        return len(self._cuts) - 1

    def indices_per_position(self) -> int:
        return self._known_size() // len(self)

    def order(self, epoch: int, positions: Indices) -> list[Indices]:
        batches = permute(positions, len(self), self.key(epoch, "batches"))
        cuts, ties = self._cuts, self._ties
        pairs = batches - (batches + epoch) % 2  # the neighbour changes sides every epoch
        pair_start, counts = cuts[pairs.clip(min=0)], cuts[batches + 1] - cuts[batches]
        pair_sizes = cuts.take(pairs + 2, mode="clip") - pair_start
        traded = shuffle_runs(pair_sizes, random_bits(self.key(epoch, "pairs"), pairs))
        own_share = (pair_sizes.cumsum() - pair_sizes + cuts[batches] - pair_start).repeat(counts) + ranges(counts)
        by_length = pair_start.repeat(counts) + traded[own_share]
        tie = self._tie_at[by_length].astype(np.int64)
        starts = ties.starts[tie]
        within = permute_each(by_length - starts, ties.sizes[tie], random_bits(self.key(epoch, "ties"), tie))
        samples, ends = ties.members[starts + within], counts.cumsum().tolist()
        return [samples[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _cut_by_tokens(distinct: Array, starts: Indices, total: int, max_tokens: int) -> Indices:
    """Where batches start. Each is sized for the longest item of the batch before it, which it may trade with."""
    fit = np.minimum(max_tokens // np.maximum(distinct, 1e-9), total).astype(np.int64)
    first, _ = runs_of(fit)
    counts, ends = fit[first].tolist(), [*starts[first[1:]].tolist(), total]
    widths, repeats, previous, start = [0], [1], 0, 0
    while start < total:
        # All batches up to the point where one more item fits are cut at once.
        run = bisect_right(ends, previous)
        widths.append(counts[run])
        repeats.append(max(1, -(-(ends[run] - start) // counts[run])))
        start += counts[run] * repeats[-1]
        previous = start - counts[run]
    return np.repeat(widths, repeats).cumsum().clip(max=total)
