"""Looking into a dataset: its named columns, and which samples it is made of."""

from collections.abc import Mapping
from inspect import getattr_static
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from lsamplers.loading.arrays import ArrayDataset
from lsamplers.samplers.columns import PARTS, Array, as_array, as_indices
from lsamplers.stored import digest


class DatasetSource:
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


def fingerprint(dataset: Any) -> str:
    """A digest of the selections and parts that make up a dataset. No sample is read."""
    return digest(_make_up(dataset, set()))


def _make_up(dataset: Any, seen: set[int]) -> Any:
    if id(dataset) in seen:
        return None
    seen = seen | {id(dataset)}
    if isinstance(dataset, Subset):
        chosen = dataset.indices
        return [chosen if isinstance(chosen, range) else as_indices(chosen), _make_up(dataset.dataset, seen)]
    if isinstance(dataset, ConcatDataset):
        return [dataset.cumulative_sizes, [_make_up(part, seen) for part in dataset.datasets]]
    if hasattr(dataset, "column_names") and getattr(dataset, "_indices", None) is not None:
        return np.asarray(dataset._indices.column(0), np.int64)  # a Hugging Face selection or split
    # A split is often hidden in a wrapper that adds a transform.
    attributes: Mapping[str, Any] = getattr(dataset, "__dict__", {})
    inner = [
        value for value in attributes.values() if isinstance(value, Dataset) or hasattr(type(value), "column_names")
    ]
    return [found for value in inner if (found := _make_up(value, seen)) is not None] or None
