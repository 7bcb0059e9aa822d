"""Copying and comparing tensors, alone or inside a state."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import copy, deepcopy
from typing import Any, TypeGuard

import torch

from lsamplers.core.contents import glimpse
from lsamplers.core.stored import digest

SMALL = 2**16  # elements


def mapped(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A deep copy, but for the tensors, of which `convert` gets an alias."""
    if isinstance(value, torch.Tensor):
        return convert(value.detach())
    if type(value) in (dict, OrderedDict, defaultdict):
        result = copy(value)
        result.update({key: mapped(item, convert) for key, item in value.items()})
        return result
    return type(value)(mapped(item, convert) for item in value) if type(value) in (list, tuple) else deepcopy(value)


def copied(value: Any) -> Any:
    return mapped(value, torch.clone)


def copied_to(device: torch.device | str, value: Any) -> Any:
    return mapped(value, lambda tensor: tensor.to(device, copy=True))


def tensors_on_host(values: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {name: value.detach().cpu() for name, value in values.items() if type(value) is torch.Tensor}


def equal(live: torch.Tensor, kept: torch.Tensor) -> bool:
    live = live.detach().to(kept.device)
    return live.shape == kept.shape and bool(((live == kept) | (live.isnan() & kept.isnan())).all())


def restore_tensors(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    layers = dict(module.named_modules(remove_duplicate=False)) if tensors else {}
    for name, kept in tensors.items():
        path, _, leaf = name.rpartition(".")
        if path not in layers:  # the model has changed, which Lightning has been told to accept
            continue
        if not isinstance(live := getattr(layers[path], leaf, None), torch.Tensor):  # it is made on first use
            device = next(module.parameters(), kept).device
            vars(layers[path]).pop(leaf, None)
            layers[path].register_buffer(leaf, kept.to(device, copy=True), persistent=False)
        elif (live.shape, live.dtype) == (kept.shape, kept.dtype) and not live.is_inference():
            live.data.copy_(kept)
        else:
            live.data = kept.to(live.device, live.dtype if live.shape == kept.shape else kept.dtype, copy=True)


def sample_of(tensors: Iterable[object]) -> str:
    """A few values of each, because writes through `.data` leave no other trace."""
    plain = (each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter))
    return digest([glimpse(each, 8) for each in plain])


def is_plain(value: object) -> TypeGuard[torch.Tensor]:
    return type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_quantized or value.is_meta)


def version(tensor: torch.Tensor) -> int:
    """How often it was changed in place. One made under inference mode cannot be, outside that mode."""
    return 0 if tensor.is_inference() else tensor._version


def trace(tensor: torch.Tensor) -> list[Any]:
    """Cheaper than a checksum. Its version shows a write to a few rows, and its values one through `.data`."""
    return [version(tensor), glimpse(tensor, 8)]


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Of its bits, on its device, and without a copy of it."""
    flat = tensor.detach().reshape(-1)
    bits = (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
    whole = len(bits) // 8 * 8 if bits.storage_offset() % 8 == 0 else 0
    return bits[:whole].view(torch.int64).sum() + bits[whole:].sum() if whole else bits.sum()
