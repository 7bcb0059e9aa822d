"""Datasets in memory, whose batches are gathered without a call per sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from lsamplers.core.permutation import Indices
from lsamplers.core.table import Table, take_rows
from lsamplers.samplers.columns import as_indices

Gather = Callable[[Indices], Any]


class ArrayDataset(Dataset[dict[str, Any]]):
    """A dict of arrays, tensors or lists as a dataset of dicts, with the columns in `keys` under `renames`."""

    def __init__(
        self, data: Mapping[str, Any], keys: Sequence[str] | None = None, renames: Sequence[str] | None = None
    ) -> None:
        self.table = Table(data, keys, renames)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> dict[str, Any]:
        # A pandas column would go by its own index, not by position.
        return {name: getattr(column, "iloc", column)[index] for name, column in self.table.columns().items()}


def gatherer(dataset: Any) -> Gather | None:
    """A function from indices to exactly what the default collate would give, if the dataset allows one."""
    if _is_plain_tensor(dataset) or type(dataset) in (np.ndarray, np.memmap):
        return _column_gatherer(dataset) if dataset.ndim else None
    if _reads_like(dataset, TensorDataset):
        tensors = dataset.tensors
        if all(map(_is_plain_tensor, tensors)):
            return lambda rows: [take_rows(tensor, rows) for tensor in tensors]
    elif _reads_like(dataset, ArrayDataset):
        columns = {name: _column_gatherer(column) for name, column in dataset.table.columns().items()}
        return lambda rows: {name: gather(rows) for name, gather in columns.items()}
    elif _reads_like(dataset, Subset) and (inner := gatherer(dataset.dataset)):
        chosen, whole = as_indices(dataset.indices), len(dataset.dataset)
        chosen[chosen < 0] += whole
        return lambda rows: inner(chosen[rows])
    return None


def _reads_like(dataset: Any, kind: type) -> bool:
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), method, None) is getattr(kind, method, None) and method not in vars(dataset)
        for method in ("__getitem__", "__getitems__")
    )


def _is_plain_tensor(column: Any) -> bool:
    return type(column) is torch.Tensor and column.layout == torch.strided


def _column_gatherer(column: Any) -> Gather:
    if _is_plain_tensor(column):
        return lambda rows: take_rows(column, rows)
    if hasattr(column, "iloc"):
        column = np.asarray(column)
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufc" and column.dtype.isnative:
        return lambda rows: torch.from_numpy(take_rows(column, rows))
    return lambda rows: default_collate([column[row] for row in rows.tolist()])
