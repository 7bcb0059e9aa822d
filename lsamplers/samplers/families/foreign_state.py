"""What drawing an epoch changes in a foreign sampler: its generators, its epoch count, and lists that it shuffles."""

import json
import random
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

from lsamplers.core.stored import State, digest, pack, saves_itself, unpack

_MOST_VALUES = 5_000_000  # in one attribute. More is the data itself
_GLIMPSED = 32
_EPOCH_COUNT = re.compile(r"\._?(cur(rent)?_)?epoch$")
_GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, lambda generator, state: generator.set_state(state.cpu())),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}
Slot = tuple[str, dict[Any, Any], Any]  # a name, and the dict and key that hold the value


class ForeignState:
    """Only what a draw has been seen to change is saved. Everything else is the user's to set."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self._changed: dict[str, bool] = {}  # by attribute: whether in place

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = {name: (owner[key], _glimpse(owner[key])) for name, owner, key in self._attributes()}
        yield
        for name, owner, key in self._attributes():
            if name in before and before[name][1] != _glimpse(owner[key]):
                self._changed[name] = owner[key] is before[name][0]

    def save(self) -> State:
        slots = [slot for slot in self._attributes() if slot[0] in self._changed]
        values = {name: owner[key] for name, owner, key in slots}
        lists = {name: text for name, owner, key in _opened(slots) if (text := _as_text(owner[key]))}
        packed = bytearray(zlib.compress(json.dumps(lists).encode(), level=1))
        drawn = {
            "changed": dict(self._changed),
            "generators": {
                name: pack(_GENERATORS[type(v)][0](v)) for name, v in values.items() if type(v) in _GENERATORS
            },
            "counts": {name: v for name, v in values.items() if type(v) is int and _EPOCH_COUNT.search(name)},
            "lists": torch.frombuffer(packed, dtype=torch.uint8) if lists else None,
        }
        own = pack(self.sampler.state_dict()) if saves_itself(self.sampler) else None
        return {"own": own, "drawn": drawn if self._changed else None}

    def load(self, saved: State) -> None:
        if (drawn := saved["drawn"]) is not None:
            self._changed |= drawn["changed"]
            for name, owner, key in self._attributes():
                if name in drawn["generators"] and type(owner[key]) in _GENERATORS:
                    _GENERATORS[type(owner[key])][1](owner[key], unpack(drawn["generators"][name]))
                elif name in drawn["counts"]:
                    owner[key] = drawn["counts"][name]
            if drawn["lists"] is not None:
                self._put_in_order(json.loads(zlib.decompress(drawn["lists"].cpu().numpy().tobytes())))
        if saved["own"] is not None and saves_itself(self.sampler):
            self.sampler.load_state_dict(unpack(saved["own"]))

    def _put_in_order(self, lists: dict[str, str]) -> None:
        for name, owner, key in _opened(slot for slot in self._attributes() if slot[0] in self._changed):
            # Only the order comes back. Other members mean other data.
            if name in lists and (text := _as_text(owner[key])) and _members(text) == _members(lists[name]):
                ordered = _like(owner[key], json.loads(lists[name]))
                if self._changed.get(name) and not isinstance(ordered, tuple):
                    owner[key][:] = ordered  # the user may hold the same list
                else:
                    owner[key] = ordered

    def _attributes(self) -> Iterator[Slot]:
        for prefix, part in (("", self.sampler), (".sampler", getattr(self.sampler, "sampler", None))):
            owner = getattr(part, "__dict__", {})
            yield from ((f"{prefix}.{key}", owner, key) for key in owner)


def _glimpse(value: Any, depth: int = 3) -> Any:
    """Enough of a value to show a shuffle, whatever its size."""
    if type(value) in _GENERATORS:
        return digest(_GENERATORS[type(value)][0](value))
    if type(value) in (np.ndarray, torch.Tensor):
        return value.reshape(-1)[:_GLIMPSED].tolist() if _count(value) < np.inf else None
    if isinstance(value, dict | list | tuple) and depth:
        items = value.values() if isinstance(value, dict) else value
        return [_glimpse(item, depth - 1) for item in islice(items, _GLIMPSED)]
    return value if isinstance(value, int | str | np.integer) else None


def _opened(slots: Iterable[Slot], depth: int = 3) -> Iterator[Slot]:
    """Dicts, as of the indices of each class, are followed by key."""
    for name, owner, key in slots:
        if not isinstance(value := owner[key], dict):
            yield name, owner, key
        elif depth:
            yield from _opened(((f"{name}[{inner}]", value, inner) for inner in value), depth - 1)


def _count(value: Any) -> float:
    """How many integers or names a nested sequence holds. Anything else counts as too many."""
    if type(value) is np.ndarray:
        return value.size if value.dtype.kind in "iuU" else np.inf
    if type(value) is torch.Tensor:
        return value.numel() if value.dtype in (torch.int32, torch.int64) and value.layout == torch.strided else np.inf
    if type(value) not in (list, tuple):
        return np.inf
    return len(value) if not value or isinstance(value[0], int | str | np.integer) else sum(map(_count, value))


def _as_text(value: Any) -> str | None:
    with suppress(AttributeError):  # an element that is neither plain nor an array
        if 1 < _count(value) <= _MOST_VALUES:
            return json.dumps(value, separators=(",", ":"), default=lambda array: array.tolist())
    return None


def _members(text: str) -> list[str]:
    return sorted(re.findall(r"[^\[\],]+", text))


def _like(template: Any, loaded: Any) -> Any:
    if isinstance(template, np.ndarray):
        return np.array(loaded, template.dtype)
    if isinstance(template, torch.Tensor):
        return template.new_tensor(loaded)
    if isinstance(template, list | tuple) and template and isinstance(loaded, list):
        return type(template)(_like(template[0], item) for item in loaded)
    return loaded
