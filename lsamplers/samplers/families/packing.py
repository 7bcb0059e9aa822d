"""Whole samples packed into a budget of tokens."""

from typing import Any, ClassVar

import numpy as np

from lsamplers.core.errors import whole_number
from lsamplers.core.permutation import Indices, derive_key, permute, random_bits, ranges, shuffle_runs
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import Column, Groups, read_amounts, stable_order
from lsamplers.samplers.families.pack_plan import plan_packs
from lsamplers.samplers.order import Ragged
from lsamplers.samplers.tables import ByLength, Latest, require_lengths


def _read_lengths(name: str, values: Any) -> Indices:
    amounts = read_amounts(name, values)
    lengths: Indices = amounts.clip(max=2**62).astype(np.int64)
    if (broken := np.flatnonzero(lengths != amounts)).size:
        raise ValueError(
            f"{name} must be whole numbers, but {name}[{broken[0]}] is {amounts[broken[0]]}. "
            "Round them up, in a smaller unit if need be."
        )
    return lengths


class PackingSampler(ResumableSampler):
    """Batches whose lengths add up to at most `max_tokens`. Every sample comes once an epoch, uncut.

    The packs are planned once, by length alone, so every epoch has as many. Each epoch then shuffles samples of equal
    length, lets packs with rare lengths trade samples, and shuffles the packs.
    """

    column_kinds: ClassVar = {"lengths": Column("lengths", _read_lengths)}
    yields_batches = True

    def __init__(self, lengths: Any, max_tokens: int, *, seed: int | None = None) -> None:
        self.max_tokens = whole_number("max_tokens", max_tokens, low=1, high=2**31 - 1)
        super().__init__(seed=seed, lengths=require_lengths(lengths))

    def prepare(self) -> None:
        line = self._line = ByLength(self.columns["lengths"], self.max_tokens)
        self._pack_at = plan_packs(line.lengths.tolist(), line.counts.tolist(), self.max_tokens)
        members = np.bincount(self._pack_at)
        # Shuffling a tie changes little where one or two packs hold all of it.
        has_rare = np.zeros(len(members), bool)
        has_rare[self._pack_at[line.counts.repeat(line.counts) <= 2 * members[self._pack_at]]] = True
        self._traded = np.flatnonzero(has_rare[self._pack_at])
        self._packs = len(members)
        self._epoch_packs = Latest[Groups]()

    def epoch_length(self) -> int:
        return self._packs

    def indices_per_position(self) -> int:
        return self._known_size() // self._packs

    def order(self, epoch: int, positions: Indices) -> Ragged:
        key = self.key(epoch, "members")
        samples, starts, sizes = self._epoch_packs.get(key, lambda: self._fill(key))
        packs = permute(positions, self._packs, self.key(epoch, "packs"))
        return Ragged(samples, starts[packs], sizes[packs])

    def _fill(self, key: int) -> Groups:
        samples, pack_at, traded = self._line.shuffled(key), self._pack_at.copy(), self._traded
        if traded.size:
            numbers, packs = np.unique(pack_at[traded], return_inverse=True)
            lengths = self.columns["lengths"][samples[traded]]
            for turn in range(min(24, 2 + 50_000 // len(traded))):
                packs = _trade(packs, lengths, self.max_tokens, derive_key(key, turn))
            pack_at[traded] = numbers[packs]
        groups = Groups.of(pack_at)
        return groups._replace(members=samples[groups.members])


def _trade(packs: Indices, lengths: Indices, cap: int, key: int) -> Indices:
    """Each sample's pack after a round of swaps. Samples form small bundles, and those next in length swap packs."""
    members, starts, sizes = Groups.of(packs)
    members = members[starts.repeat(sizes) + shuffle_runs(sizes, random_bits(key, np.arange(len(sizes))))]
    leads = ranges(sizes) == 0
    begins = leads | (random_bits(derive_key(key, "bundles"), members).view(np.int64) < 0)
    firsts = np.flatnonzero(begins)
    totals, homes = np.add.reduceat(lengths[members], firsts), packs[members[firsts]]
    # Only a pack's first bundle may use its spare room, so that two swaps cannot overfill it together.
    spare = (cap - np.add.reduceat(lengths[members], starts))[homes] * leads[firsts]
    mixed = permute(np.arange(len(firsts)), len(firsts), key)
    line = mixed[stable_order(totals[mixed])][key % 2 :]
    shorter, longer = line[:-1:2], line[1::2]
    fits = totals[longer] - totals[shorter] <= spare[shorter]
    shorter, longer = shorter[fits], longer[fits]
    homes[shorter], homes[longer] = homes[longer], homes[shorter]
    traded = np.empty_like(packs)
    traded[members] = homes[begins.cumsum() - 1]
    return traded
