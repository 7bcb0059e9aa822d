"""What every saved state has in common: plain values, a format version and a seal against damage."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lsamplers.core.errors import StateMismatchError

FORMAT_VERSION = 2
State = dict[str, Any]


def digest(value: Any) -> str:
    """A short hash of nested values and arrays, the same on every platform. Other objects count by type."""
    hashed = hashlib.sha256()
    for piece in _pieces(value):
        hashed.update(piece)
    return hashed.hexdigest()[:16]


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        value = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        array = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        yield f"{array.dtype.str}{array.shape}".encode()
        yield array.reshape(-1).view(np.uint8)
    elif isinstance(value, Mapping | list | tuple):
        yield f"{isinstance(value, Mapping)}{len(value)}[".encode()
        for item in sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, Mapping) else value:
            yield from _pieces(item)
    else:
        yield f"{value if isinstance(value, str | bytes | int | float | range) else type(value).__name__!r},".encode()


def seal(state: State, *unsealed: str) -> State:
    """Add the format version, and a digest of every entry but those named."""
    state = {"version": FORMAT_VERSION, **state}
    return {**state, "seal": digest({key: value for key, value in state.items() if key not in unsealed})}


def check_format(what: str, state: Any, keys: tuple[str, ...]) -> None:
    """Refuse what is no state of this kind, and a format that is not ours."""
    remedy = f"Pass what the {what}'s state_dict() returned."
    if not isinstance(state, Mapping):
        raise StateMismatchError(f"A {what}'s state must be a dict, but is {state!r:.80}. {remedy}")
    version = state.get("version", FORMAT_VERSION)
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise StateMismatchError(
            f"The state has format version {version!r}, but this lsamplers reads up to {FORMAT_VERSION}. "
            "Upgrade lsamplers if a newer one wrote it."
        )
    if missing := [key for key in ("version", *keys, "seal") if key not in state]:
        raise StateMismatchError(f"This is not a {what}'s state: it lacks {', '.join(missing)}. {remedy}")


def check_seal(what: str, state: Mapping[str, Any], *unsealed: str) -> None:
    found = digest({key: value for key, value in state.items() if key not in ("seal", *unsealed)})
    if not isinstance(state["seal"], str) or found != state["seal"]:
        raise StateMismatchError(
            f"The {what}'s state is damaged: its seal is {state['seal']!r:.40}, but its contents give {found!r}. "
            "Use an earlier checkpoint."
        )


def saves_itself(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def pack(value: Any) -> Any:
    """Copy somebody else's state, with NumPy values in a form that `weights_only=True` loads."""
    if isinstance(value, np.ndarray | np.generic):
        return {"__numpy__": value.dtype.str, "values": value.tolist(), "scalar": isinstance(value, np.generic)}
    return _map_nested(pack, value)


def unpack(value: Any) -> Any:
    if isinstance(value, dict) and "__numpy__" in value:
        array = np.array(value["values"], value["__numpy__"])
        return array[()] if value["scalar"] else array
    return _map_nested(unpack, value)


def _map_nested(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: function(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(function, value))
    return value.clone() if isinstance(value, torch.Tensor) else value
