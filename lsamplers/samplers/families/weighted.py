"""Drawing samples by weight."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lsamplers.core.errors import flag, optional_count
from lsamplers.core.permutation import Bits, Indices, random_bits
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import Column, read_labels, read_weights
from lsamplers.samplers.order import BLOCK

Floats = NDArray[np.float64]


def _inverse_frequency(name: str, labels: Any) -> Floats:
    classes = read_labels(name, labels)
    return (1.0 / np.bincount(classes))[classes]


class WeightedSampler(ResumableSampler):
    """Samples in proportion to `weights`, or to the inverse frequency of their `labels`.

    An epoch has `epoch_size` draws: by default one per sample, or without replacement one per positive weight.
    """

    column_kinds: ClassVar = {
        "weights": Column("weights", read_weights),
        "labels": Column("weights", _inverse_frequency),
    }

    def __init__(
        self,
        weights: Any = None,
        epoch_size: int | None = None,
        replacement: bool = True,
        *,
        labels: Any = None,
        seed: int | None = None,
    ) -> None:
        if (weights is None) == (labels is None):
            raise ValueError("WeightedSampler needs either weights or labels, and not both.")
        self.epoch_size = optional_count("epoch_size", epoch_size)
        self.replacement = flag("replacement", replacement)
        super().__init__(seed=seed, weights=weights, labels=labels)

    def prepare(self) -> None:
        weights = self.columns["weights"]
        self._positive = int(np.count_nonzero(weights))
        self._ranked: dict[int, Indices] = {}
        if self.replacement:
            self._shift = 62 - len(weights).bit_length()
            self._ends, self._guide = _tables(weights, self._shift)
        elif self.epoch_size is not None and self.epoch_size > self._positive:
            raise ValueError(
                f"epoch_size is {self.epoch_size:,}, but only {self._positive:,} weights are positive. "
                "Lower it, or draw with replacement=True."
            )

    def epoch_length(self) -> int:
        return self.epoch_size or (self._known_size() if self.replacement else self._positive)

    def order(self, epoch: int, positions: Indices) -> Indices:
        key = self.key(epoch, "draws")
        if not self.replacement:
            if key not in self._ranked:
                self._ranked.clear()
                self._ranked[key] = _race(self.columns["weights"], key)
            return self._ranked[key][positions]
        draws = (random_bits(key, positions) >> np.uint64(2)).view(np.int64)
        found: Indices = self._guide.take(draws >> self._shift).astype(np.int64)
        for _ in range(2):
            found += self._ends.take(found) <= draws
        further = np.flatnonzero(self._ends.take(found) <= draws)
        found[further] = np.searchsorted(self._ends, draws[further], side="right")
        return found

    def order_check(self) -> Any:
        return super().order_check() if self.replacement else _race(self.columns["weights"][:64], self.key("check"))


def _tables(weights: Floats, shift: int) -> tuple[Indices, NDArray[Any]]:
    """Sample i owns the 62-bit numbers from ends[i - 1] to ends[i]. The search begins at guide[number >> shift]."""
    total = weights / weights.max()
    np.cumsum(total, out=total)
    # Block by block and in place, because fresh memory costs more than the arithmetic.
    whole, ends = float(total[-1]), total.view(np.int64)
    guide, filled = np.empty(2 ** (62 - shift), np.min_scalar_type(-len(weights) - 1)), 0
    for start in range(0, len(weights), BLOCK):
        ends[start : start + BLOCK] = block = (total[start : start + BLOCK] / whole * 2.0**62).astype(np.int64)
        beyond = (block + (2**shift - 1)) >> shift
        guide[filled : beyond[-1]] = start + np.bincount(beyond - filled).cumsum()[:-1]
        filled = beyond[-1]
    return ends, guide


def _race(weights: Floats, key: int) -> Indices:
    """Samples by exponential waiting time over weight, which is the order of draws without replacement."""
    index_mask = 2 ** len(weights).bit_length() - 1
    largest, ranked, filled = weights.max(), np.empty(np.count_nonzero(weights), np.int64), 0
    for start in range(0, len(weights), BLOCK):
        samples = start + np.flatnonzero(weights[start : start + BLOCK])
        with np.errstate(over="ignore", divide="ignore"):
            times = _exponential(random_bits(key, samples)) / (weights[samples] / largest)
        # Positive floats sort like their bits, whose lowest make room for the index.
        ranked[filled : filled + len(samples)] = times.view(np.int64) & ~index_mask | samples
        filled += len(samples)
    ranked.sort()
    ranked &= index_mask
    return ranked


def _exponential(bits: Bits) -> Floats:
    """-log(uniform), from a series: `np.log` rounds differently from one CPU to the next."""
    uniform = ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
    exponent = ((uniform * 2**0.5).view(np.int64) >> 52) - 1023
    mantissa = (uniform.view(np.int64) - (exponent << 52)).view(np.float64)  # from 0.71 to 1.41
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return exponent * -0.6931471805599453 - ratio * series
