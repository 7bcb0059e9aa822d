"""Copies of tensors, and of the buffers in particular, for a step that a resume will repeat."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import torch

SMALL = 2**16  # elements
Tensors = dict[str, torch.Tensor]


def _mapped(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(value.detach())
    if type(value) in (dict, OrderedDict):
        result = copy(value)
        result.update({key: _mapped(item, convert) for key, item in value.items()})
        return result
    return [_mapped(item, convert) for item in value] if type(value) is list else deepcopy(value)


def copied(value: Any) -> Any:
    """A deep copy that shares large tensors, such as a callback's averaged model."""
    return _mapped(value, lambda tensor: tensor.clone() if tensor.numel() <= SMALL else tensor)


def copied_to(device: torch.device | str, value: Any) -> Any:
    return _mapped(value, lambda tensor: tensor.to(device, copy=True))


def equal(live: torch.Tensor, kept: torch.Tensor) -> bool:
    live = live.detach().to(kept.device)
    return live.shape == kept.shape and bool(((live == kept) | (live.isnan() & kept.isnan())).all())


def restore_tensors(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    for name, kept in tensors.items():
        path, _, leaf = name.rpartition(".")
        live = getattr(module.get_submodule(path), leaf)
        if live.shape == kept.shape:
            live.data.copy_(kept)
        else:
            live.data = kept.to(live.device, copy=True)


@dataclass
class _LargeBuffer:
    copy: torch.Tensor
    stamp: tuple[int, int]
    looks: int = 0
    changes: bool = False


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), tensor._version


class Buffers:
    """Copies of the model's buffers from before a forward pass, which moves statistics that a replay would move again.

    Small ones are copied every time. A large one is copied only once it has been seen to change; since writes through
    `.data` leave no trace, its contents are compared too, at ever longer intervals.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._large: dict[str, _LargeBuffer] = {}
        self.find()

    def find(self) -> None:
        self._places = [
            (f"{path}.{name}".lstrip("."), owner._buffers, name)
            for path, owner in self.module.named_modules()
            for name in owner._buffers
            if name not in owner._non_persistent_buffers_set
        ]
        self._parameters = list(self.module.parameters())
        self._small: Tensors = {}
        self._shapes: list[Any] = []
        self._versions = 0

    def _live(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, buffers, key in self._places:
            if type(buffer := buffers.get(key)) is torch.Tensor and buffer.layout == torch.strided:
                yield name, buffer

    def keep(self) -> None:
        self._versions = self.parameter_versions()
        small = {}
        for name, buffer in self._live():
            if buffer.numel() <= SMALL:
                small[name] = buffer
            else:
                self._keep_large(name, buffer)
        shapes = [(name, buffer.shape, buffer.dtype) for name, buffer in small.items()]
        if shapes != self._shapes:
            self._shapes, self._small = shapes, {name: buffer.detach().clone() for name, buffer in small.items()}
        elif small:
            with torch.no_grad():
                torch._foreach_copy_(list(self._small.values()), list(small.values()))

    def _keep_large(self, name: str, buffer: torch.Tensor) -> None:
        if (kept := self._large.get(name)) is None:
            self._large[name] = _LargeBuffer(buffer.detach().to("cpu", copy=True), _stamp(buffer))
            return
        kept.looks += 1
        due = kept.looks <= 4 or kept.looks.bit_count() == 1
        if kept.changes or kept.stamp != _stamp(buffer) or (due and not equal(buffer, kept.copy)):
            kept.changes |= kept.stamp == _stamp(buffer)
            kept.copy, kept.stamp = buffer.detach().clone(), _stamp(buffer)

    def parameter_versions(self) -> int:
        return sum(parameter._version for parameter in self._parameters)

    def parameters_moved(self) -> bool:
        return self.parameter_versions() != self._versions

    def changed(self) -> Tensors:
        kept = {name: large.copy for name, large in self._large.items()} | self._small
        live = self._live()
        return {
            name: kept[name].to("cpu", copy=True) for name, now in live if name in kept and not equal(now, kept[name])
        }

    def unsure_about(self, changed: Tensors) -> list[str]:
        """Large buffers that were taken for constant, so that nobody knows when they changed."""
        stamps = {name: _stamp(buffer) for name, buffer in self._live()}
        return [
            name
            for name, large in self._large.items()
            if name in changed and not large.changes and large.stamp == stamps[name]
        ]
