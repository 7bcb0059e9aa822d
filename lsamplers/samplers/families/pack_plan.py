"""How many samples of which length go into each pack. It works on the histogram, so a million cost as much as one."""

from bisect import bisect_left
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from lsamplers.core.permutation import Indices, ranges

_SEARCH_STEPS = 200_000  # a count and not a time, so that every machine finds the same plan


class _Put(NamedTuple):
    """`each` samples of one length go into each of `packs` packs, from number `first` on."""

    tie: int
    first: int
    packs: int
    each: int


def plan_packs(lengths: list[int], counts: list[int], cap: int) -> Indices:
    """The pack of each sample, longest first. `lengths` are distinct, descending and within the cap."""
    empty = counts[-1] if lengths[-1] == 0 else 0
    if empty:
        lengths, counts = lengths[:-1], counts[:-1]
    puts, packs = _best_fit(lengths, counts, cap, 0)
    tokens = sum(length * count for length, count in zip(lengths, counts, strict=True))
    fewest = max(-(-tokens // cap), sum(counts[: bisect_left(lengths, -(cap // 2), key=int.__neg__)]))
    if packs > fewest + fewest // 2000 and cap <= 2**17:
        exact, full, left = _exact_sums(lengths, counts, cap)
        rest, fewer = _best_fit(lengths, left, cap, full)
        if fewer < packs:
            puts, packs = sorted(exact + rest), fewer
    _, first, spans, each = np.array(puts, np.int64).reshape(-1, 4).T
    numbers = (first.repeat(spans) + ranges(spans)).repeat(each.repeat(spans))
    return np.concatenate([numbers, np.arange(empty) % max(packs, 1)])


def _best_fit(lengths: list[int], counts: list[int], cap: int, packs: int) -> tuple[list[_Put], int]:
    """Best-fit-decreasing into new packs from number `packs` on. Packs with the same contents are filled together."""
    puts: list[_Put] = []
    fitting: list[tuple[int, int, int]] = []  # (room, first, packs) with room for this length, the tightest last
    waiting: list[tuple[int, int, int]] = []  # the others, as a heap by minus their room
    for tie, (length, left) in enumerate(zip(lengths, counts, strict=True)):
        while waiting and -waiting[0][0] >= length:
            room, first, span = heappop(waiting)
            fitting.append((-room, first, span))
        while left:
            if not fitting:
                fitting.append((cap, packs, -(-left // (cap // length))))
                packs += fitting[-1][2]
            room, first, span = fitting.pop()
            each = min(room // length, left)
            used = min(span, left // each)
            puts.append(_Put(tie, first, used, each))
            left, after = left - used * each, room - each * length
            if used < span:
                fitting.append((room, first + used, span - used))
            if after >= length:
                fitting.append((after, first, used))
            elif after:
                heappush(waiting, (-after, first, used))
    return puts, packs


def _exact_sums(lengths: list[int], counts: list[int], cap: int) -> tuple[list[_Put], int, list[int]]:
    """Packs filled to the brim, while the search's budget lasts. Also their number, and the counts left over."""
    puts: list[_Put] = []
    left, packs, steps = list(counts), 0, _SEARCH_STEPS // (1 + cap // 2048)
    ties = list(range(len(lengths)))
    while ties and steps > 0:
        taken, cost = _fullest(ties, lengths, left, cap)
        times = min(left[tie] // each for tie, each in taken.items())
        for tie, each in taken.items():
            puts.append(_Put(tie, packs, times, each))
            left[tie] -= times * each
            if not left[tie]:
                del ties[bisect_left(ties, tie)]
        packs, steps = packs + times, steps - cost
    return puts, packs, left


def _fullest(ties: list[int], lengths: list[int], left: list[int], cap: int) -> tuple[dict[int, int], int]:
    """The longest sample and those that best fill its pack, as counts by tie. Also the steps that it took.

    Longer ones are tried first, which keeps the short ones for the last gaps.
    """
    longest = ties[0]
    room = cap - lengths[longest]
    rooms, tried = 1 << room, []  # a bit for each room that some choice leaves
    for tie in ties[bisect_left(ties, -room, key=lambda tie: -lengths[tie]) :]:
        length = lengths[tie]
        for _ in range(min(left[tie] - (tie == longest), room // length)):
            tried.append((tie, rooms))
            rooms |= rooms >> length
        if rooms & 1:
            break
    taken, spare = {longest: 1}, (rooms & -rooms).bit_length() - 1
    for tie, before in reversed(tried):
        if not before >> spare & 1:
            taken[tie] = taken.get(tie, 0) + 1
            spare += lengths[tie]
    return taken, len(tried) + 8
