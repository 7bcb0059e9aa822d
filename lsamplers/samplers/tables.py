"""What samplers work out ahead of reading an order."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np

from lsamplers.core.permutation import Indices, random_bits
from lsamplers.samplers.columns import Array, numbered

T = TypeVar("T")


class Latest(Generic[T]):
    """The table that was last asked for. Copies of a sampler share it, and a pickled one leaves it behind."""

    def __init__(self) -> None:
        self._held: tuple[Hashable, T] | None = None

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        held = self._held
        if held is None or held[0] != key:
            held = self._held = None  # frees the old one first
            held = self._held = key, build()
        return held[1]

    def __reduce__(self) -> Any:
        return type(self), ()


class ByLength:
    """The samples in a line, longest first. Those of one length are a tie."""

    def __init__(self, lengths: Array, max_tokens: int | None) -> None:
        if lengths.max() > (max_tokens or np.inf):
            raise ValueError(
                f"Sample {lengths.argmax()} has length {lengths.max():.12g}, more than max_tokens={max_tokens}. "
                "Raise max_tokens, or shorten or leave out that sample."
            )
        negated, self.tie_of = numbered(-lengths)  # (samples,)
        self.lengths, self.counts = -negated, np.bincount(self.tie_of)  # (ties,)
        self.starts = self.counts.cumsum() - self.counts

    def shuffled(self, key: int) -> Indices:
        """The line with each tie shuffled, from one sort of (tie, hash, sample)."""
        samples = np.arange(len(self.tie_of), dtype=np.uint64)
        tie_bits, sample_bits = len(self.counts).bit_length(), len(samples).bit_length()
        packed = random_bits(key, samples)
        packed >>= np.uint64(tie_bits + sample_bits)
        packed <<= np.uint64(sample_bits)
        packed |= samples
        packed |= np.left_shift(self.tie_of.view(np.uint64), np.uint64(64 - tie_bits), out=samples)
        packed.sort()
        packed &= np.uint64(2**sample_bits - 1)
        return packed.view(np.int64)


def require_lengths(lengths: Any) -> Any:
    if lengths is None:
        raise ValueError("lengths is None. Pass one length per sample, or the name of a dataset column.")
    return lengths
