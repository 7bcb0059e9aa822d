"""What the samplers have in common that see a dataset as parts, laid end to end."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lsamplers.core.errors import MAX_SIZE, whole_number
from lsamplers.core.permutation import Indices
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import Array, Column, DatasetView, flat_array
from lsamplers.samplers.order import read_size


def _read_sizes(name: str, sizes: Any) -> Indices:
    sizes = getattr(sizes, "datasets", sizes)
    if not isinstance(sizes, list | tuple | range) and not hasattr(sizes, "tolist"):
        raise ValueError(f"sizes must be a list with one size per source, or a ConcatDataset, but is {sizes!r:.60}.")
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    # Checking a hundred thousand shards one by one would take longer than all the rest.
    if set(map(type, sizes)) != {int} or not 0 <= min(sizes) <= max(sizes) <= MAX_SIZE:
        sizes = [whole_number(name, read_size(name, size)) for size in sizes]
    return flat_array(name, sizes).astype(np.int64)


SIZES = Column("sizes", _read_sizes, per_sample=False)


class _PartsSampler(ResumableSampler):
    """A sampler with the column `SIZES`."""

    def size_of(self, columns: Mapping[str, Array]) -> int:
        return whole_number("The sum of sizes", sum(columns["sizes"].tolist()), low=1)

    def meet_dataset(self, dataset: DatasetView, changed: bool) -> None:
        given = {**self._inputs.arrays, **self._inputs.given.columns}
        sizes, parts = given["sizes"].tolist() if "sizes" in given else [], dataset.parts()
        # Fewer or more sizes than parts are a grouping of the user's own.
        if len(sizes) == len(parts) and sum(sizes) == sum(parts) and sizes != parts:
            raise ValueError(
                f"sizes is {sizes!r:.200}, but the dataset's parts have {parts!r:.200} samples. Leave sizes out."
            )
