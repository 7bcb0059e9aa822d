"""An endless run of passes over n items, each pass shuffled anew."""

import numpy as np

from lsamplers.permutation import Bits, Indices, permute, permute_each, random_bits, runs_of


def in_passes(slots: Indices, size: int, key: int, offset: int = 0) -> Indices:
    """The items at `offset + slots`. The offset may be any Python int."""
    passed, offset = divmod(offset, size)
    slots = slots + offset
    first, last = int(slots.min()) // size, int(slots.max()) // size
    if last - first > len(slots) // 2048:  # too many passes for a table each to pay off
        passes, within = np.divmod(slots, size)
        return permute_each(within, np.full(len(slots), size), random_bits(key, passes + passed))
    keys = random_bits(key, np.arange(passed + first, passed + last + 1, dtype=np.int64)).tolist()
    if first == last:
        return permute(slots - first * size, size, keys[0])
    passes, items = np.divmod(slots, size)
    for number, pass_key in enumerate(keys, start=first):
        chosen = passes == number
        items[chosen] = permute(items[chosen], size, pass_key)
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
    passes, within = np.divmod(slots, sizes)
    few = sizes < 2 * hand
    if few.any():
        passes[few] //= hand // np.gcd(sizes[few], hand)
    pass_keys = random_bits(keys, passes)
    left_over = (slots - within) % hand  # slots of the spanning hand that the old pass filled
    early = np.flatnonzero((within < hand) & (left_over > 0) & ~few)
    if early.size:
        first, run = runs_of(pass_keys[early])
        at = early[first]
        opening = _opening(sizes[at], pass_keys[at], random_bits(keys[at], passes[at] - 1), left_over[at], hand)
        within[early] = opening[run, within[early]]
    return permute_each(within, sizes, pass_keys)


def _opening(sizes: Indices, keys: Bits, old_keys: Bits, left_over: Indices, hand: int) -> Indices:
    """(passes, hand): the order in which each pass uses its first positions, clashes with the old pass last."""
    place = np.arange(hand)
    positions = np.concatenate([np.tile(place, len(sizes)), (sizes[:, None] - 1 - place).ravel()])
    both = permute_each(positions, np.tile(sizes, 2).repeat(hand), np.concatenate([keys, old_keys]).repeat(hand))
    new, old = both.reshape(2, -1, hand) + (sizes.cumsum() - sizes)[:, None]
    ended_with = np.sort(old[place < left_over[:, None]])
    clashes = ended_with.take(np.searchsorted(ended_with, new), mode="clip") == new
    return np.argsort(clashes, axis=1, kind="stable")
