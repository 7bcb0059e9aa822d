"""Key derivation and the keyed permutation.

Everything here is integer arithmetic, so results are the same on every platform and NumPy version.
"""

from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Bits = NDArray[np.uint64]

# A Feistel network mixes a small grid badly, so up to here items are sorted by hash instead.
_SORTED_UP_TO = 32
# (largest size, rounds). Two more rounds divide the bias between neighbours by the grid's side.
_ROUNDS = ((2**8, 12), (2**14, 8), (2**62, 6))
# Up to here the round functions fit into tables of 3 MB, and a look-up beats a hash.
_TABULATED_UP_TO = 2**32

_U = np.uint64
_STEP, _MIX_1, _MIX_2 = _U(0x9E3779B97F4A7C15), _U(0xBF58476D1CE4E5B9), _U(0x94D049BB133111EB)
_27, _30, _31, _32 = _U(27), _U(30), _U(31), _U(32)


def derive_key(*parts: int | str) -> int:
    """Hash any number of ints and names into a 64-bit key."""
    return int.from_bytes(blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def random_bits(key: int | Bits, counters: Indices | Bits) -> Bits:
    """64 random bits for each counter: the SplitMix64 stream that starts at `key`."""
    bits: Bits = counters.view(_U) * _STEP + (_U(key) if isinstance(key, int) else key)
    bits ^= bits >> _30
    bits *= _MIX_1
    bits ^= bits >> _27
    bits *= _MIX_2
    bits ^= bits >> _31
    return bits


def random_below(key: int, counters: Indices, bound: int) -> Indices:
    """A uniform draw from range(bound) for each counter."""
    bits = random_bits(key, counters)
    # Redrawing the top slice removes the modulo bias, which would reach a third at the largest sizes.
    last_fair = _U(2**64 - 1 - 2**64 % bound)
    while (unfair := bits > last_fair).any():
        bits[unfair] = random_bits(key, bits[unfair])
    bits -= bits // _U(bound) * _U(bound)
    return bits.view(np.int64)


def permute(positions: Indices, size: int, key: int) -> Indices:
    """The items at `positions` in the shuffle of range(size) that `key` names. Sizes go up to 2**62."""
    if size <= _SORTED_UP_TO:
        return shuffle_runs(np.array([size]), np.array([key], _U))[positions]
    network = _network(size, key)
    items = network(positions.view(_U))
    outside = np.flatnonzero(items >= _U(size))
    while outside.size:
        items[outside] = again = network(items[outside])
        outside = outside[again >= _U(size)]
    return items.view(np.int64)


def permute_each(positions: Indices, sizes: Indices, keys: Bits) -> Indices:
    """`permute` with a size and a key for every position. All three arrays are flat."""
    items = np.empty_like(positions)
    tiers = np.searchsorted([_SORTED_UP_TO, *(largest for largest, _ in _ROUNDS)], sizes)
    present = np.flatnonzero(np.bincount(tiers))
    for tier in present:
        chosen = slice(None) if len(present) == 1 else np.flatnonzero(tiers == tier)
        if tier:
            items[chosen] = _walk(positions[chosen].view(_U), sizes[chosen], keys[chosen], _ROUNDS[tier - 1][1])
        else:
            items[chosen] = _look_up_sorted(positions[chosen], sizes[chosen], keys[chosen])
    return items


def shuffle_runs(sizes: Indices, keys: Bits) -> Indices:
    """A whole shuffle of range(size) for each size and key, end to end."""
    members = ranges(sizes).view(_U)
    runs = np.repeat(np.arange(len(sizes), dtype=_U), sizes)
    # One sort of (run, hash, member). The hash has a fixed width, so that other runs cannot change this one's order.
    member_bits = _U(int(sizes.max(initial=0)).bit_length())
    if int(member_bits) + len(sizes).bit_length() > 32:
        half = len(sizes) // 2
        return np.concatenate([shuffle_runs(sizes[:half], keys[:half]), shuffle_runs(sizes[half:], keys[half:])])
    packed: Bits = ((runs << _32 | random_bits(np.repeat(keys, sizes), members) >> _32) << member_bits) | members
    packed.sort()
    packed &= (_U(1) << member_bits) - _U(1)
    return packed.view(np.int64)


def ranges(sizes: Indices) -> Indices:
    """range(size) for each size, end to end."""
    return np.arange(sizes.sum(), dtype=np.int64) - np.repeat(sizes.cumsum() - sizes, sizes)


def runs_of(values: NDArray[Any]) -> tuple[Indices, Indices]:
    """Where each run of equal neighbours starts, and the run that each value belongs to."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return np.flatnonzero(starts), starts.cumsum() - 1


def _look_up_sorted(positions: Indices, sizes: Indices, keys: Bits) -> Indices:
    first, run = runs_of(keys + sizes.view(_U))
    sizes = sizes[first]
    at: Indices = (sizes.cumsum() - sizes)[run] + positions
    return shuffle_runs(sizes, keys[first])[at]


def _grid(sizes: Indices) -> tuple[Bits, Bits]:
    """The bits of a column number, and the rows, of a near-square grid with less than one row to spare."""
    last = (sizes - 1).view(_U)
    bits = np.searchsorted(2 * 4 ** np.arange(31, dtype=np.int64), sizes).view(_U)
    return bits, (last >> bits) + _U(1)


def _round_offsets(key: int | Bits, number: int, values: Bits, bound: Any) -> Bits:
    offsets = random_bits(key, values + _U(number << 32))
    offsets >>= _32
    offsets *= bound
    offsets >>= _32
    return offsets


def _feistel(cells: Bits, bits: Any, rows: Any, rounds: int, offsets: Callable[[int, Bits, Any], Bits]) -> Bits:
    columns = _U(1) << bits
    row: Bits = cells >> bits
    column = cells & (columns - _U(1))
    for number in range(0, rounds, 2):
        column ^= offsets(number, row, columns)
        row += offsets(number + 1, column, rows)
        np.minimum(row, row - rows, out=row)  # modulo: the difference wraps around when it is negative
    row <<= bits
    row |= column
    return row


def _walk(cells: Bits, sizes: Indices, keys: Bits, rounds: int) -> Indices:
    items = _feistel(cells, *_grid(sizes), rounds, lambda *at: _round_offsets(keys, *at)).view(np.int64)
    outside = np.flatnonzero(items >= sizes)
    if outside.size:
        items[outside] = _walk(items[outside].view(_U), sizes[outside], keys[outside], rounds)
    return items


@lru_cache(maxsize=8)
def _network(size: int, key: int) -> Callable[[Bits], Bits]:
    (bits,), (rows,) = _grid(np.array([size], np.int64))
    rounds = next(rounds for largest, rounds in _ROUNDS if size <= largest)
    if size > _TABULATED_UP_TO:
        return lambda cells: _feistel(cells, bits, rows, rounds, lambda *at: _round_offsets(key, *at))
    sides = (rows, _U(1) << bits)
    tables = [_round_offsets(key, n, np.arange(sides[n % 2], dtype=_U), sides[1 - n % 2]) for n in range(rounds)]
    return lambda cells: _feistel(cells, bits, rows, rounds, lambda n, values, _: tables[n].take(values.view(np.int64)))
