"""Reading labels, weights and lengths as users hold them."""

import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from lsamplers.core.permutation import Indices

Array = NDArray[Any]
PARTS = "<sizes of the parts>"


class DatasetView(Protocol):
    """What a loader tells a sampler about its dataset."""

    def __len__(self) -> int: ...

    def column(self, name: str, per_sample: bool = True) -> Any: ...

    def parts(self) -> list[int]:
        """The sizes of a ConcatDataset's parts. Other datasets have none."""


class Column(NamedTuple):
    """How a constructor argument becomes `sampler.columns[slot]`."""

    slot: str
    read: Callable[[str, Any], Array]
    per_sample: bool = True


class Groups(NamedTuple):
    """Samples sorted by group number."""

    members: Indices  # (samples,)
    starts: Indices  # (groups,)
    sizes: Indices  # (groups,)

    @classmethod
    def of(cls, numbers: Indices) -> "Groups":
        sizes = np.bincount(numbers)
        return cls(stable_order(numbers), sizes.cumsum() - sizes, sizes)


def stable_order(numbers: Indices) -> Indices:
    """A stable argsort of numbers below 2**31. Sorting packed pairs is several times faster than NumPy's own."""
    packed = numbers << 32 | np.arange(len(numbers))
    packed.sort()
    packed &= 2**32 - 1
    return packed


def as_array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()  # type: ignore[no-any-return]
    is_list = isinstance(values, list | tuple) and len(values) > 0
    if is_list and isinstance(values[0], torch.Tensor):  # which may be on a GPU, or need gradients
        values = [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]
    result = np.asarray(values)
    # NumPy turns a missing value among strings into "nan".
    mixed = is_list and result.dtype.kind == "U" and not all(isinstance(value, str) for value in values)
    return np.array(values, object) if mixed else result


def as_indices(values: Any) -> Indices:
    if hasattr(values, "sort_index"):  # torch looks a pandas Series up by label
        values = values.sort_index()
    if isinstance(values, list):
        with suppress(OverflowError):  # twice as fast as any other way, but not for negative numbers
            return np.frombuffer(array.array("Q", values), np.int64)
    return as_array(values).astype(np.int64)


def flat_array(name: str, values: Any) -> Array:
    try:
        result = as_array(values)
    except ValueError as error:
        raise ValueError(f"{name} must hold one value per sample, but its rows differ in length.") from error
    if not result.ndim:
        raise ValueError(f"{name} must be a list, array or tensor with one value per sample, but is {values!r:.60}.")
    if result.ndim != 1 or not result.size:
        raise ValueError(f"{name} must be one-dimensional and not empty, but has shape {result.shape}.")
    return result


def numbered(values: Array) -> tuple[Array, Indices]:
    """The distinct values in order, and the number of each value among them."""
    if (
        values.dtype.kind in "if"
        and (low := values.min().item()) > -(2**52)
        and values.max().item() < min(2**52, low + len(values))
    ):
        # Whole numbers in a narrow range are counted, which is several times faster than sorting them.
        whole = values.astype(np.int64)
        if values.dtype.kind == "i" or np.array_equal(whole, values):
            whole -= int(low)
            present = np.bincount(whole) > 0
            return np.flatnonzero(present) + int(low), (present.cumsum() - 1)[whole]
    distinct, numbers = np.unique(values, return_inverse=True)
    return distinct, numbers.astype(np.int64, copy=False)


def read_labels(name: str, values: Any) -> Indices:
    """Class numbers from 0, in the order of the sorted labels."""
    labels = flat_array(name, values)
    try:
        if (missing := np.flatnonzero(labels != labels)).size:
            raise ValueError(f"{name}[{missing[0]}] is NaN. Give every sample a label, or leave those samples out.")
        return numbered(labels)[1]
    except TypeError as error:
        raise ValueError(f"{name} must be all numbers or all strings, with none missing: {error}.") from error


def read_amounts(name: str, values: Any) -> NDArray[np.float64]:
    """Finite numbers, none negative."""
    given = flat_array(name, values)
    if given.dtype.kind not in "biufO":
        raise ValueError(f"{name} must be numbers, but {name}[0] is {given[0].item()!r}.")
    try:
        amounts = given.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers: {error}.") from error
    if not (amounts.min() >= 0 and amounts.max() < np.inf):
        bad = np.flatnonzero(~((amounts >= 0) & (amounts < np.inf)))[0]
        raise ValueError(f"{name} must be finite and not negative, but {name}[{bad}] is {amounts[bad]}.")
    return amounts


def read_weights(name: str, values: Any) -> NDArray[np.float64]:
    weights = read_amounts(name, values)
    if not weights.any():
        raise ValueError(f"{name} are all zero. At least one must be positive.")
    return weights
