"""An endless run of passes over n items, each pass shuffled anew."""

from functools import lru_cache

import numpy as np

from lsamplers.core.permutation import Bits, Indices, permute, permute_each, random_bits, runs_of


@lru_cache(maxsize=8)
def pass_key(key: int, number: int) -> int:
    return int(random_bits(key, np.array([number], np.int64))[0])


def in_passes(slots: Indices, size: int, key: int, offset: int = 0) -> Indices:
    """The items at `offset + slots`. The offset may be any Python int."""
    passed, offset = divmod(offset, size)
    slots = slots + offset if offset else slots
    first, last = int(slots.min()) // size, int(slots.max()) // size
    if last - first > len(slots) // 2048:  # too many passes for a table each to pay off
        passes, within = np.divmod(slots, size)
        return permute_each(within, np.full(len(slots), size), random_bits(key, passes + passed))
    if first == last:
        return permute(slots - first * size if first else slots, size, pass_key(key, passed + first))
    passes, items = np.divmod(slots, size)
    for number in range(first, last + 1):
        chosen = passes == number
        items[chosen] = permute(items[chosen], size, pass_key(key, passed + number))
    return items


def in_passes_each(slots: Indices, sizes: Indices, keys: Bits) -> Indices:
    """`in_passes` with a size and a key for every slot."""
    passes, within = np.divmod(slots, sizes)
    return permute_each(within, sizes, random_bits(keys, passes))


def in_hands(slots: Indices, sizes: Indices, keys: Bits, hand: int) -> Indices:
    """Like `in_passes_each`, but no aligned run of `hand` slots repeats an item before it holds them all.

    A hand that spans two passes needs care. With at least two hands' worth of items, the new pass puts off those that
    the old one ended with. With fewer, one shuffle is kept until a pass and a hand end together.
    """
    passes = slots // sizes
    begun = passes * sizes
    within, few = slots - begun, sizes < 2 * hand
    if (rare := np.flatnonzero(few)).size:
        passes[rare] //= (hand // np.gcd(np.arange(2 * hand), hand))[sizes[rare]]
    pass_keys = random_bits(keys, passes)
    early = np.flatnonzero((within < hand) & ~few)
    early = early[begun[early] % hand > 0]
    # One call gives the slots' own items, and the first and last few of the passes that meet inside a hand.
    first, run = runs_of(pass_keys[early])
    at, place = early[first], np.arange(hand)
    ends = np.concatenate([np.tile(place, len(at)), (sizes[at, None] - 1 - place).ravel()])
    end_keys = np.concatenate([pass_keys[at], random_bits(keys[at], passes[at] - 1)]).repeat(hand)
    found = permute_each(
        np.concatenate([within, ends]),
        np.concatenate([sizes, np.tile(sizes[at], 2).repeat(hand)]),
        np.concatenate([pass_keys, end_keys]),
    )
    items = found[: len(slots)]
    if early.size:
        new, old = found[len(slots) :].reshape(2, -1, hand)
        items[early] = _clashes_last(new, old, begun[at] % hand, sizes[at])[run, within[early]]
    return items


def _clashes_last(new: Indices, old: Indices, left_over: Indices, sizes: Indices) -> Indices:
    """Each row of `new`, with those items last that are among the first `left_over` in that row of `old`."""
    apart = (sizes.cumsum() - sizes)[:, None]
    ended_with = np.sort((old + apart)[np.arange(old.shape[1]) < left_over[:, None]])
    clashes = ended_with.take(np.searchsorted(ended_with, new + apart), mode="clip") == new + apart
    rows = np.flatnonzero(clashes.any(axis=1))
    new[rows] = np.take_along_axis(new[rows], np.argsort(clashes[rows], axis=1, kind="stable"), axis=1)
    return new
