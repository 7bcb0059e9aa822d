"""Given indices, shuffled: what torch's SubsetRandomSampler becomes."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from lsamplers.core.permutation import Indices
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import Array, Column, flat_array
from lsamplers.samplers.families.passes import in_passes


def _read_indices(name: str, values: Any) -> Indices:
    indices = flat_array(name, values)
    if indices.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers, but {name}[0] is {indices[0]!r}.")
    return indices.astype(np.int64)


class SubsetSampler(ResumableSampler):
    """Each of `indices` once an epoch, in a new order."""

    column_kinds: ClassVar = {"indices": Column("indices", _read_indices, per_sample=False)}

    def __init__(self, indices: Any, *, seed: int | None = None) -> None:
        super().__init__(seed=seed, indices=indices)

    def size_of(self, columns: Mapping[str, Array]) -> None:
        return None

    def __len__(self) -> int:
        return self.epoch_length()

    def epoch_length(self) -> int:
        return len(self.columns["indices"])

    def order(self, epoch: int, positions: Indices) -> Indices:
        return self.columns["indices"][in_passes(positions, len(self), self.key(epoch, "passes"))]
