"""The numbers that a layer keeps beside its buffers, such as the position in a queue of earlier batches."""

from typing import Any

import numpy as np
import torch

from lsamplers.core import group
from lsamplers.core.objects import SCALARS
from lsamplers.core.tensors import SMALL, is_plain
from lsamplers.trainer.adapter.package import is_a
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import LateLoaded, Work, of_this_rank

_NUMBERS = {bool, int, float}


def _stored(tensor: torch.Tensor) -> list[Any]:
    return [tensor.detach().cpu(), tensor.is_cpu]


def _can_be_stored(made: dict[str, Any]) -> bool:
    return all(is_plain(each) and each.numel() <= SMALL for each in made.values())


class Cursors(LateLoaded[dict[str, dict[str, Any]]]):
    """Those of the LightningModule itself are the user's to save: nothing tells them from a log or a setting."""

    _kept: list[Any] | None = None

    def _find(self) -> dict[str, dict[str, Any]]:
        layers = {path: layer for path, layer in self.module.named_modules() if path and layer._buffers}
        own = {path: layer for path, layer in layers.items() if not type(layer).__module__.startswith("torch.")}
        return {path: vars(layer) for path, layer in own.items() if not is_a(layer, "Metric")}

    def look_first(self) -> None:
        self._first = {path: dict(table) for path, table in self._find().items()}

    def attach(self, patches: object) -> None:
        self._layers = self._find()
        for path, table in self._layers.items():
            # What the sanity check changed is saved too, unless it made objects, which a first step makes again.
            if path not in self._first or not _can_be_stored(self._made_objects(path)):
                self._first[path] = dict(table)
        self._places = [
            (path, name)
            for path, table in self._layers.items()
            for name, value in table.items()
            if name != "training" and _NUMBERS & {type(value), type(self._first[path].get(name))}
        ]
        self._tables, self._names = [self._layers[path] for path, _ in self._places], [name for _, name in self._places]

    @property
    def follows_steps(self) -> bool:
        return bool(self._places)

    def keep(self, work: Work) -> None:
        super().keep(work)
        if self._kept is None and self._places:
            self._kept = list(map(dict.get, self._tables, self._names))

    def forget(self) -> None:
        self._kept = None

    def record(self, state: RunState) -> None:
        state.cursors, values = {}, self._kept or map(dict.get, self._tables, self._names)
        for (path, name), value in zip(self._places, values, strict=True):
            value, first = value.item() if isinstance(value, np.generic) else value, self._first[path].get(name)
            if type(value) in _NUMBERS and (type(first) not in _NUMBERS or value != first):
                state.cursors.setdefault(path, {})[name] = value
            elif is_plain(value) and not value.ndim:
                state.cursors.setdefault(path, {})[name] = _stored(value)
        for path, numbers in list(state.cursors.items()):
            # A number may say that an object is there, so it comes back only if that does too.
            if _can_be_stored(made := self._made_objects(path)):
                state.cursors[path] = {name: _stored(each) for name, each in made.items()} | numbers
            else:
                del state.cursors[path]
        state.own_cursors = [state.cursors] if group.process_count() > 1 else []

    def _made_objects(self, path: str) -> dict[str, Any]:
        first, table = self._first[path], self._layers[path]
        return {name: now for name, now in table.items() if not isinstance(now, SCALARS) and now is not first.get(name)}

    def _select(self, state: RunState) -> dict[str, dict[str, Any]]:
        return of_this_rank(state.own_cursors, state.cursors)

    def _put(self, saved: dict[str, dict[str, Any]]) -> None:
        for path in saved.keys() & self._layers.keys():
            for name, value in saved[path].items():
                if isinstance(value, list):
                    value = value[0].to("cpu" if value[1] else self.module.device, copy=True)
                self._layers[path][name] = value
