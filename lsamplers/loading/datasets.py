"""Looking into a dataset for its named columns."""

from collections.abc import Mapping
from functools import reduce
from inspect import getattr_static
from itertools import pairwise
from operator import getitem
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from lsamplers.loading.indexed.arrays import ArrayDataset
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

    def column(self, name: str, per_sample: bool = True) -> Any:
        if name != PARTS:
            return read_column(self.dataset, name, per_sample)[: self.limit]
        if not (parts := self.parts()):
            raise ValueError(
                f"sizes is missing, and a {type(self.dataset).__name__} has no parts. Pass sizes, or a ConcatDataset."
            )
        return parts

    def parts(self) -> list[int]:
        ends = self.dataset.cumulative_sizes if isinstance(self.dataset, ConcatDataset) else []
        return [end - start for start, end in pairwise([0, *ends])]


def holds_datasets(value: Any, train: Any) -> bool:
    """Whether this is a list or dict of datasets, and not itself a dataset of samples like those of `train`."""

    def is_dataset(part: Any) -> bool:
        if isinstance(part, list):  # a sample can be a list too, as a conversation is
            return isinstance(train, list) and bool(part and train) and type(part[0]) is type(train[0]) is not list
        return isinstance(part, Dataset) or hasattr(type(part), "column_names")

    if isinstance(value, Mapping):  # a sampler cannot index one by name
        return bool(value) and (all(isinstance(key, str) for key in value) or all(map(is_dataset, value.values())))
    return isinstance(value, list | tuple) and bool(value) and all(map(is_dataset, value))


def read_column(dataset: Any, name: str, per_sample: bool = True) -> Array:
    """The attribute or column `name`, which may be a dotted path."""
    first = name.partition(".")[0]
    # A __getattr__ may hand on the whole dataset's column.
    inherited = all(getattr_static(dataset, each, None) is None for each in (name, first))
    if isinstance(dataset, Subset) and inherited:
        return read_column(dataset.dataset, name)[as_indices(dataset.indices)]
    if isinstance(dataset, ConcatDataset) and inherited:
        return np.concatenate([read_column(part, name, per_sample) for part in dataset.datasets])
    array = as_array(_follow(dataset, name))
    if not array.ndim or (per_sample and len(array) != len(dataset)):
        raise ValueError(
            f"{type(dataset).__name__}.{name} has shape {array.shape}, but there are {len(dataset):,} samples."
        )
    return array


def _follow(holder: Any, path: str) -> Any:
    first, _, rest = path.partition(".")
    is_own = hasattr(holder, first) and not hasattr(list, first)
    if isinstance(holder, list | tuple) and not is_own and holder and isinstance(holder[0], Mapping):
        return [_in_row(row, path, number) for number, row in enumerate(holder)]
    keyed = holder.table.columns() if isinstance(holder, ArrayDataset) else holder
    # A table's columns come before its attributes: a DataFrame has a `size` of its own.
    keys = list(keyed.keys() if isinstance(keyed, Mapping) else _table_columns(keyed))
    for name, further in ((path, ""), (first, rest)):  # a column's own name may have a dot
        if name in keys and hasattr(holder, "with_format"):  # Hugging Face, whose own format may be a transform
            found = holder.with_format("numpy", columns=[name], dtype=None)[:][name]
            found = list(found) if further else found
        elif name in keys:
            found = keyed[name]
        elif hasattr(holder, name):
            found = getattr(holder, name)
        else:
            continue
        return _follow(found, further) if further else found
    known = keys or [key for key in getattr(holder, "__dict__", ()) if not key.startswith("_")]
    raise ValueError(f"{type(holder).__name__} has no attribute or column {first!r}. It has {known}.")


def _table_columns(table: Any) -> Any:
    if hasattr(table, "column_names"):
        return table.column_names or ()
    return getattr(table, "columns", ()) if hasattr(type(table), "dtypes") else ()  # pandas or Polars


def _in_row(row: Any, path: str, number: int) -> Any:
    try:
        return row[path] if path in row else reduce(getitem, path.split("."), row)
    except (LookupError, TypeError):
        known = list(row) if isinstance(row, Mapping) else row
        raise ValueError(f"Row {number} has no column {path!r}. It has {known!r:.200}.") from None
