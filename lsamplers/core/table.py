"""Columns of equal length, from which a batch is one indexing operation per column."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch

from lsamplers.core.permutation import Indices

# torch cannot index these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Table:
    """The columns of `data` named in `keys`, renamed in that order. Arrays and tensors are not copied."""

    def __init__(
        self, data: Mapping[str, Any], keys: Sequence[str] | None = None, renames: Sequence[str] | None = None
    ) -> None:
        if isinstance(data, np.ndarray | torch.Tensor | Sequence):
            raise ValueError(f"data must be a dict of columns, but is a {type(data).__name__}. Pass {{'x': data}}.")
        keys = list(data) if keys is None else [keys] if isinstance(keys, str) else list(keys)
        renames = keys if renames is None else [renames] if isinstance(renames, str) else list(renames)
        if missing := [key for key in keys if key not in data]:
            raise ValueError(f"keys names {missing}, but the data has only {list(data)}.")
        if not keys or len(set(renames)) != len(keys) or len(renames) != len(keys):
            raise ValueError(f"keys must name a column, and renames one distinct name for each: {keys} and {renames}.")
        lengths = {key: len(data[key]) for key in keys}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"All columns must have the same length, but they have {lengths}.")
        self.data = data
        self.keys = dict(zip(renames, keys, strict=True))

    def __len__(self) -> int:
        return len(self.data[next(iter(self.keys.values()))])

    def columns(self) -> dict[str, Any]:
        return {name: self.data[key] for name, key in self.keys.items()}


def take_batches(column: Any, block: Iterable[Indices]) -> Iterator[Any]:
    """Each batch of rows of a tensor, array or sequence, as the same kind of thing. Most need no call in Python."""
    if isinstance(column, torch.Tensor):
        if column.dtype in _SIGNED:
            return (batch.view(column.dtype) for batch in take_batches(column.view(_SIGNED[column.dtype]), block))
        rows = map(torch.from_numpy, block)
        moved = (at.to(column.device, non_blocking=column.is_cuda) for at in rows)  # or the host would wait
        return map(column.index_select, repeat(0), rows if column.is_cpu else moved)
    if isinstance(column, list | tuple):
        return ([column[row] for row in rows.tolist()] for rows in block)
    return map(np.asarray(column).take, block, repeat(0))
