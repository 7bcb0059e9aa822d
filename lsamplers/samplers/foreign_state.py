"""What drawing an epoch changes in a foreign sampler: its generators, its epoch count, and lists that it shuffles."""

import json
import random
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lsamplers.stored import State, pack, unpack

_MOST_VALUES = 5_000_000  # in one attribute. More is the data itself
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
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self._untouched = {name: hash_ for name, _, hash_ in self._lists()}

    def save(self) -> State:
        sampler, attributes = self.sampler, {name: owner[key] for name, owner, key in self._attributes()}
        shuffled = {name: text for name, text, hash_ in self._lists() if hash_ != self._untouched.get(name, hash_)}
        packed = zlib.compress(json.dumps(shuffled).encode(), level=1)
        return {
            "own": pack(sampler.state_dict()) if _saves_itself(sampler) else None,
            "generators": {
                name: pack(_GENERATORS[type(value)][0](value))
                for name, value in attributes.items()
                if type(value) in _GENERATORS
            },
            "counts": {
                name: value
                for name, value in attributes.items()
                if type(value) is int and re.search(r"\._?(cur(rent)?_)?epoch$", name)
            },
            "shuffled": torch.frombuffer(bytearray(packed), dtype=torch.uint8) if shuffled else None,
        }

    def load(self, saved: State) -> None:
        for name, owner, key in self._attributes():
            if name in saved["generators"] and type(owner[key]) in _GENERATORS:
                _GENERATORS[type(owner[key])][1](owner[key], unpack(saved["generators"][name]))
            elif name in saved["counts"]:
                owner[key] = saved["counts"][name]
        if saved["shuffled"] is not None:
            self._put_in_order(json.loads(zlib.decompress(saved["shuffled"].cpu().numpy().tobytes())))
        if saved["own"] is not None and _saves_itself(self.sampler):
            self.sampler.load_state_dict(unpack(saved["own"]))

    def _put_in_order(self, shuffled: dict[str, str]) -> None:
        for name, owner, key in _opened(self._attributes()):
            # Only the order comes back. Other members mean other data, which is the user's to choose.
            if name in shuffled and (text := _as_text(owner[key])) and _members(text) == _members(shuffled[name]):
                owner[key], self._untouched[name] = _like(owner[key], json.loads(shuffled[name])), -1

    def _attributes(self) -> Iterator[Slot]:
        for prefix, part in (("", self.sampler), (".sampler", getattr(self.sampler, "sampler", None))):
            owner = getattr(part, "__dict__", {})
            yield from ((f"{prefix}.{key}", owner, key) for key in owner)

    def _lists(self) -> Iterator[tuple[str, str, int]]:
        for name, owner, key in _opened(self._attributes()):
            if text := _as_text(owner[key]):
                yield name, text, zlib.crc32(text.encode())


def _saves_itself(sampler: Any) -> bool:
    return hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")


def _opened(slots: Iterator[Slot], depth: int = 3) -> Iterator[Slot]:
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
        return np.inf if value.is_floating_point() else value.numel()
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
