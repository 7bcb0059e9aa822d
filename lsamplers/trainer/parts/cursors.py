"""The numbers that a layer keeps beside its buffers, such as the position in a queue of earlier batches."""

from typing import Any

from lsamplers.core.objects import SCALARS
from lsamplers.trainer.adapter.package import is_a
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import LateLoaded, Work

_NUMBERS = (bool, int, float)


class Cursors(LateLoaded[dict[str, dict[str, Any]]]):
    """Those of the LightningModule itself are the user's to save: nothing tells them from a log or a setting."""

    _kept: list[Any] | None = None

    def attach(self, patches: object) -> None:
        layers = {path: layer for path, layer in self.module.named_modules() if path and layer._buffers}
        own = {path: layer for path, layer in layers.items() if not type(layer).__module__.startswith("torch.")}
        self._layers = {path: vars(layer) for path, layer in own.items() if not is_a(layer, "Metric")}
        self._first = {path: dict(table) for path, table in self._layers.items()}
        self._places = [
            (path, name)
            for path, table in self._layers.items()
            for name, value in table.items()
            if type(value) in _NUMBERS and name != "training"
        ]
        self._tables, self._names = [self._layers[path] for path, _ in self._places], [name for _, name in self._places]

    def keep(self, work: Work) -> None:
        super().keep(work)
        if self._kept is None and self._places:
            self._kept = list(map(dict.get, self._tables, self._names))

    def forget(self) -> None:
        self._kept = None

    def record(self, state: RunState) -> None:
        state.cursors, values = {}, self._kept or map(dict.get, self._tables, self._names)
        for (path, name), value in zip(self._places, values, strict=True):
            if type(value) in _NUMBERS and value != self._first[path][name] and not self._has_made_objects(path):
                state.cursors.setdefault(path, {})[name] = value

    def _has_made_objects(self, path: str) -> bool:
        """A number may say that such an object is there, which after a resume it is not."""
        first = self._first[path]
        return any(
            not isinstance(now, SCALARS) and now is not first.get(name) for name, now in self._layers[path].items()
        )

    def _select(self, state: RunState) -> dict[str, dict[str, Any]]:
        return state.cursors

    def _put(self, saved: dict[str, dict[str, Any]]) -> None:
        for path in saved.keys() & self._layers.keys():
            self._layers[path].update(saved[path])
