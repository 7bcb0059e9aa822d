"""A short text for plain data, by which a change to it shows."""

import zlib
from collections import deque
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np
import torch

from lsamplers.core.objects import SCALARS

CONTAINERS = (list, tuple, deque, set, frozenset, dict)
NOT_PLAIN = None
_LOOKED_AT = 50_000  # items of a list. Arrays are checked whole, up to the limit


def stamp(value: Any, room: int = _LOOKED_AT, depth: int = 4) -> str | None:
    """Text that changes when plain data does, the same in every process. None for anything else."""
    kind = type(value)
    if issubclass(kind, (*SCALARS, Enum)):
        return repr(value)
    if kind is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        kept, step = value.detach(), _step(value.numel(), 100 * room)
        if kept.is_contiguous():
            kept = kept.reshape(-1)[::step]
        else:  # flattening it would copy all of it
            kept = kept.take(torch.arange(0, kept.numel(), step, device=kept.device))
        kept = kept.cpu().clone(memory_format=torch.contiguous_format)
        return f"{value.shape}{stamp(kept.view(torch.uint8).numpy())}"
    if kind is np.ndarray and not value.dtype.hasobject:
        values = value if value.size <= 100 * room else value.flat[:: _step(value.size, room)]
        return f"{value.shape}{zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)}"
    if not depth or not (kind in CONTAINERS or (issubclass(kind, dict) and kind.__module__ == "collections")):
        return NOT_PLAIN
    if kind in (list, tuple):
        items = list(value[:: _step(len(value), room)])
    else:
        items = list(islice(value.items() if isinstance(value, dict) else value, room))
    if set(map(type, items)) <= {int, float, str}:
        stamps: list[Any] = list(map(repr, items)) if kind in (set, frozenset) else [repr(items)]
    elif stamp(items[0], 8, depth - 1) is NOT_PLAIN:
        return NOT_PLAIN
    else:
        items = items[:: _step(len(items), max(8, room // 50))]
        stamps = [stamp(item, max(8, room // len(items)), depth - 1) for item in items]
    if NOT_PLAIN in stamps:
        return NOT_PLAIN
    return f"{len(value)}:{zlib.crc32(str(sorted(stamps) if kind in (set, frozenset) else stamps).encode())}"


def _step(length: int, room: int) -> int:
    return max(1, length // room)
