"""A sampler's constructor arguments, as the plain values that a state holds and compares."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig

from lsamplers.core.stored import State, digest
from lsamplers.samplers.columns import as_array

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = (list, tuple, dict, set, frozenset, ListConfig, DictConfig, np.ndarray, torch.Tensor)
_LONGEST = 64  # values in a setting that is stored as it is


class Settings:
    """Turns arguments into settings. A long one becomes a digest, which is worked out once."""

    def __init__(self) -> None:
        self._long: dict[str, tuple[Any, State]] = {}

    def of(self, arguments: Mapping[str, Any]) -> State:
        found = {}
        for name, value in arguments.items():
            if type(value) in _SCALARS:
                found[name] = value
            elif isinstance(value, _COLLECTIONS):
                with suppress(TypeError):  # it holds objects, which cannot be compared across processes
                    found[name] = self._collection(name, value)
        return found

    def _collection(self, name: str, value: Any) -> Any:
        if name not in self._long or self._long[name][0] is not value:
            plain = _plain(value.reshape(1) if getattr(value, "shape", None) == () else value)
            if _count(plain) <= _LONGEST:
                return plain
            self._long[name] = value, {"length": len(value), "digest": digest(plain)}
        return self._long[name][1]


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        array = as_array(value)
        return _plain(array.tolist()) if array.size <= _LONGEST or array.dtype.kind not in "biuf" else array
    if not isinstance(value, _COLLECTIONS):
        raise TypeError(type(value))
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if len(value) > _LONGEST and set(map(type, value)) <= {bool, int, float}:
        return _plain(np.array(value)) if max(map(abs, value)) < 2**63 else list(value)
    return [_plain(item) for item in value]


def _count(plain: Any) -> int:
    if isinstance(plain, list | dict):
        return sum(map(_count, plain.values() if isinstance(plain, dict) else plain)) or 1
    return plain.size if isinstance(plain, np.ndarray) else 1


def is_collection(setting: Any) -> bool:
    return isinstance(setting, list | dict)


def is_digest(setting: Any) -> bool:
    return isinstance(setting, dict) and setting.keys() == {"length", "digest"}


def differences(saved: State, present: State) -> list[str]:
    """The names of the settings that have changed. States from before collections were stored lack those."""
    pairs = {name: (saved.get(name), present.get(name)) for name in saved | present}
    changed = [name for name, (then, now) in pairs.items() if then != now and repr(then) != repr(now)]  # NaN
    return [name for name in changed if name in saved or not is_collection(present[name])]
