"""Reading labels, weights and lengths as users hold them."""

import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from lsamplers.permutation import Indices

Array = NDArray[Any]
PARTS = "<sizes of the parts>"


class Source(Protocol):
    """What a loader tells a sampler about its dataset."""

    def __len__(self) -> int: ...

    def column(self, name: str) -> Any: ...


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
    return np.asarray(values)


def as_indices(values: Any) -> Indices:
    if isinstance(values, list):
        with suppress(OverflowError):  # twice as fast as any other way, but not for negative numbers
            return np.frombuffer(array.array("Q", values), np.int64)
    return as_array(values).astype(np.int64)


def flat_array(name: str, values: Any) -> Array:
    try:
        result = as_array(values)
    except ValueError as error:
        raise ValueError(f"{name} must hold one value per sample, but its rows differ in length.") from error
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
    if labels.dtype.kind == "U" and not isinstance(values, np.ndarray):
        # NumPy would turn a missing label in a list of strings into the class "nan".
        labels = labels if all(isinstance(label, str) for label in values) else np.array(values, object)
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
