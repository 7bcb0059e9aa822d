"""Looking into a dataset for its named columns."""

from inspect import getattr_static
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from lsamplers.loading.arrays import ArrayDataset
from lsamplers.samplers.columns import PARTS, Array, as_array, as_indices


class SampledDataset:
    """A dataset as a sampler sees it. `limit` shows it as it was before it grew.

    `counted` stands in for its length, where a torch sampler was built over something else.
    """

    def __init__(self, dataset: Any, counted: Any, limit: int | None = None) -> None:
        self.dataset, self.limit = dataset, limit
        self.counted = dataset if counted is None else counted

    def __len__(self) -> int:
        return len(self.counted) if self.limit is None else self.limit

    def column(self, name: str) -> Any:
        if name != PARTS:
            return read_column(self.dataset, name)[: self.limit]
        if not (parts := self.parts()):
            raise ValueError(
                f"sizes is missing, and a {type(self.dataset).__name__} has no parts. Pass sizes, or a ConcatDataset."
            )
        return parts

    def parts(self) -> list[int]:
        ends = self.dataset.cumulative_sizes if isinstance(self.dataset, ConcatDataset) else []
        return [end - start for start, end in pairwise([0, *ends])]


def read_column(dataset: Any, name: str) -> Array:
    inherited = getattr_static(dataset, name, None) is None  # a __getattr__ may hand on the whole dataset's column
    if isinstance(dataset, Subset) and inherited:
        return read_column(dataset.dataset, name)[as_indices(dataset.indices)]
    if isinstance(dataset, ConcatDataset) and inherited:
        return np.concatenate([read_column(part, name) for part in dataset.datasets])
    columns = dataset.table.columns() if isinstance(dataset, ArrayDataset) else {}
    if name in columns:
        values = columns[name]
    elif name in getattr(dataset, "column_names", ()):  # Hugging Face, whose own format may be a transform
        values = dataset.with_format("numpy", columns=[name], dtype=None)[:][name]
    elif hasattr(dataset, name):
        values = getattr(dataset, name)
    else:
        public = [key for key in getattr(dataset, "__dict__", ()) if not key.startswith("_")]
        known = getattr(dataset, "column_names", None) or list(columns) or public
        raise ValueError(f"{type(dataset).__name__} has no attribute or column {name!r}. It has {known}.")
    array = as_array(values)
    if array.shape[:1] != (len(dataset),):
        raise ValueError(
            f"{type(dataset).__name__}.{name} has shape {array.shape}, but there are {len(dataset):,} samples."
        )
    return array
