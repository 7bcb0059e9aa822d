"""Which classes each batch holds, and how often each of them has come before."""

import numpy as np

from lsamplers.core.permutation import Indices, derive_key, random_bits, shuffle_runs
from lsamplers.samplers.families.passes import in_hands

Deal = tuple[Indices, Indices]  # classes and their turns, each (batches, classes per batch)


def deal_equally(batches: Indices, classes: int, per_batch: int, key: int) -> Deal:
    """Round after round of all classes, computed by position."""
    if per_batch < classes < 2 * per_batch:
        return _deal_by_omission(batches, classes, per_batch, key)
    slots = batches[:, None] * per_batch + np.arange(per_batch)
    return _dealt(slots, classes, per_batch, key), slots // classes


def _dealt(slots: Indices, classes: int, hand: int, key: int) -> Indices:
    sizes, keys = np.full(slots.size, classes), np.full(slots.size, key, np.uint64)
    return in_hands(slots.ravel(), sizes, keys, hand).reshape(slots.shape)


def _deal_by_omission(batches: Indices, classes: int, per_batch: int, key: int) -> Deal:
    """A batch holds most classes, so rounds would hardly mix. The few that sit out are dealt instead."""
    omitted = classes - per_batch
    rounds, gone = np.divmod(batches[:, None] * omitted, classes)
    place = np.arange(classes)
    this_round = _dealt(rounds * classes + place, classes, omitted, key)
    sitting_out = _dealt(batches[:, None] * omitted + np.arange(omitted), classes, omitted, key)
    plays = np.ones((len(batches), classes), bool)
    np.put_along_axis(plays, sitting_out, False, axis=1)
    plays = np.take_along_axis(plays, this_round, axis=1)
    turns = batches[:, None] - rounds - (place < gone)
    return this_round[plays].reshape(-1, per_batch), turns[plays].reshape(-1, per_batch)


def fill_turns(needed: Indices, batches: int, per_batch: int) -> Indices:
    """At least the turns that each class needs, and as many in all as the batches hold. Spare ones go by size."""
    turns = needed.copy()
    while spare := batches * per_batch - int(turns.sum()):
        claims = (needed * (turns < batches)).cumsum()
        turns = np.minimum(batches, turns + np.diff(claims * spare // claims[-1], prepend=0))
    return turns


def deal_by_halving(turns: Indices, batches: int, per_batch: int, key: int) -> Deal:
    """Give each class exactly its turns, spread over all the batches.

    Every span of batches is halved, and each class's turns in it are split in proportion. Rounding the running total
    over shuffled classes keeps both halves exactly full, and never gives a class more turns than batches.
    """
    # One entry per class and span, grouped by span: the class and its first turn there, and how many it has.
    first, counts = np.arange(len(turns), dtype=np.int64) << 32, turns
    spans, entries = np.array([batches]), np.array([len(turns)])
    while len(spans) < batches:
        level_key = derive_key(key, len(spans))
        opening = entries.cumsum() - entries
        starts = opening.repeat(entries)
        shuffled = starts + shuffle_runs(entries, random_bits(level_key, np.arange(len(spans))))
        first, counts = first[shuffled], counts[shuffled]
        halves = np.stack([spans // 2, spans - spans // 2], axis=1)
        total = counts.cumsum() - ((spans.cumsum() - spans) * per_batch).repeat(entries)
        reached = total * halves[:, 0].repeat(entries) // spans.repeat(entries)
        early = reached.copy()
        early[1:] -= reached[:-1]
        early[opening] = reached[opening]
        # Each span's early entries, then its late ones.
        to_early = starts + np.arange(len(starts))
        to_late = to_early + entries.repeat(entries)
        split = np.empty((2, 2 * len(counts)), np.int64)
        split[0, to_early], split[0, to_late] = first, first + early
        split[1, to_early], split[1, to_late] = early, counts - early
        kept = np.flatnonzero(split[1])
        first, counts = split[0, kept], split[1, kept]
        ends = np.searchsorted(kept, entries.repeat(2).cumsum())
        ends[1:] -= ends[:-1].copy()
        entries, spans = ends[halves.ravel() > 0], halves[halves > 0]
    return (first >> 32).reshape(-1, per_batch), (first & (2**32 - 1)).reshape(-1, per_batch)
