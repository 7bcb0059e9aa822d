"""Which samples a dataset is made of, without reading one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from lsamplers.core.contents import content_digest
from lsamplers.core.errors import MAX_SIZE, RESTART, StateMismatchError, length_of
from lsamplers.core.stored import digest
from lsamplers.samplers.columns import Array, as_array, as_indices

_SELECTION_NAMES = ("indices", "indexes", "idxs", "idx", "ids")


def size_of(dataset: Any) -> int:
    """One without a length has whatever its sampler asks for."""
    return MAX_SIZE if (length := length_of(dataset)) is None else length


def fingerprint(dataset: Any) -> str:
    """A digest of the selections and parts that make up a dataset. No sample is read."""
    return digest(_make_up(dataset, set(), _Selections(digest)))


def with_present_digests(saved: Mapping[str, Any], dataset: Any, parts: str) -> Mapping[str, Any]:
    """Format 1 hashed a selection once for each Subset that shares it. `parts` is the dataset's fingerprint."""
    grown = saved["grown"]
    if parts in (saved["parts"], grown and grown[1]):
        return saved
    renamed = {digest(_make_up(dataset, set(), _Selections(lambda selection: selection))): parts}
    grown = grown and [grown[0], renamed.get(grown[1], grown[1])]
    return {**saved, "parts": renamed.get(saved["parts"], saved["parts"]), "grown": grown}


class _Selections:
    """Each is read once, because many subsets may share one split."""

    def __init__(self, shorten: Callable[[Any], Any]) -> None:
        self._shorten = shorten
        self._known: dict[int, Any] = {}

    def __call__(self, chosen: Any) -> Any:
        if id(chosen) not in self._known:
            self._known[id(chosen)] = chosen if isinstance(chosen, range) else self._shorten(_as_selection(chosen))
        return self._known[id(chosen)]


def _make_up(dataset: Any, above: set[int], known: _Selections) -> Any:
    if id(dataset) in above:
        return None
    above = above | {id(dataset)}
    if isinstance(dataset, Subset):
        return [known(dataset.indices), _make_up(dataset.dataset, above, known)]
    if isinstance(dataset, ConcatDataset):
        return [getattr(dataset, "cumulative_sizes", None), [_make_up(part, above, known) for part in dataset.datasets]]
    if hasattr(type(dataset), "column_names") and getattr(dataset, "_indices", None) is not None:
        return np.asarray(dataset._indices.column(0), np.int64)  # a Hugging Face selection or split
    return [found for value in _inside(dataset) if (found := _make_up(value, above, known)) is not None] or None


def _as_selection(indices: Any) -> Any:
    with suppress(ValueError, TypeError):
        return as_indices(indices)
    return content_digest(indices)  # keys of another type


def _inside(dataset: Any) -> list[Any]:
    """A split is often hidden in a wrapper that adds a transform."""
    if isinstance(dataset, Subset | ConcatDataset):
        return [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
    values = getattr(dataset, "__dict__", {}).values()
    return [value for value in values if isinstance(value, Dataset) or hasattr(type(value), "column_names")]


def own_indices(dataset: Any) -> str | None:
    """A digest of the selections that subsets other than torch's keep under the usual names, if there are any."""
    found = list(_selections(dataset, set()))
    return digest(found) if found else None


def _selections(dataset: Any, seen: set[int]) -> Iterator[Array]:
    seen.add(id(dataset))
    for name, values in ({} if isinstance(dataset, Subset) else getattr(dataset, "__dict__", {})).items():
        if name.lstrip("_") in _SELECTION_NAMES and isinstance(values, list | tuple | np.ndarray | torch.Tensor):
            with suppress(ValueError, TypeError, OverflowError):  # it holds something else
                array = as_indices(values) if isinstance(values, list) else as_array(values)
                if array.dtype.kind in "iu" and array.shape == (size_of(dataset),):
                    yield array.astype(np.int64, copy=False)
    for inner in _inside(dataset):
        if id(inner) not in seen:
            yield from _selections(inner, seen)


def require_same_samples(dataset: Any, parts: str, saved: Mapping[str, Any], compares_parts: bool) -> None:
    """For a dataset of the saved length, whose fingerprint is `parts`."""
    other = f"The dataset has {size_of(dataset):,} samples as before, but other"
    if parts != saved["parts"] and compares_parts:
        raise StateMismatchError(
            f"{other} Subset indices or ConcatDataset parts (digest {saved['parts']}, now {parts}). "
            f"Give random_split a seeded generator, {RESTART}"
        )
    if (then := saved.get("own_indices")) is not None and then != (now := own_indices(dataset)):
        raise StateMismatchError(
            f"{other} indices of its own (digest {then}, now {now}). Seed the split or save it, {RESTART}"
        )
