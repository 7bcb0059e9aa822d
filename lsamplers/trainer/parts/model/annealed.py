"""Floats of the model that training anneals, such as a dropout rate, and whether a resume has begun them again.

They are not put back, because a cache may hang on one, and a user may have chosen another value on purpose.
"""

from inspect import unwrap
from itertools import starmap
from types import FunctionType
from typing import Any

import torch

from lsamplers.core.errors import warn_not_exact
from lsamplers.core.objects import named_in
from lsamplers.trainer.checkpoint import RunState, SafePoint
from lsamplers.trainer.parts.base import Loaded, Part, Work
from lsamplers.trainer.phases import Phase

_FIRST_STEPS = 16  # enough that a random float does not keep one direction by chance


def _names_in_a_step(model: torch.nn.Module) -> set[str]:
    """By these a float that steers training is told from one that is only a record, such as the best accuracy."""
    bases = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    kinds: set[type] = {base for base in bases if not base.__module__.startswith(("lightning.", "pytorch_lightning."))}
    names, new = set[str](), {"training_step", "forward"}
    while new:
        names |= new
        methods = ((kind, vars(kind)[name]) for kind in kinds for name in new & vars(kind).keys())
        codes = (
            (kind, getattr(unwrap(each), "__code__", None)) for kind, each in methods if type(each) is FunctionType
        )
        new = {name for kind, code in codes if code for name in named_in(code, kind)[0]} - names
    return names


def _is_number(value: object) -> bool:
    return isinstance(value, float) or type(value) is int


def _value(layer: object, name: str) -> Any:
    return vars(layer).get(name, getattr(type(layer), name, None))


def _renewed(layer: object, name: str) -> object:
    """Put an equal float in its place that is another object, by which any write shows."""
    if name in vars(layer):
        vars(layer)[name] *= 1
    return vars(layer).get(name)


def _numbers_of(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    names = _names_in_a_step(model)
    of_class = {kind: names.intersection(dir(kind)) for kind in set(map(type, model.modules()))}
    return {
        f"{path}.{name}".lstrip("."): (layer, name)
        for path, layer in model.named_modules()
        for name in sorted(names.intersection(vars(layer)) | of_class[type(layer)])
        if _is_number(_value(layer, name))
    }


class Annealed(Part):
    """A float's trail is its value before training, after the first steps, after the next epoch's first, and now.

    One whose trail leads one way only, and that a resumed run takes along that trail again, was lost.
    """

    def attach(self, patches: object) -> None:
        self._places: dict[str, tuple[torch.nn.Module, str]] = {}
        self._looks: list[list[Any]] = []  # the early part of all trails
        self._epochs: set[int] = set()  # in which those were taken
        self._in_training: list[Any] = []  # the latest look
        self._trails: dict[str, list[float]] = {}  # loaded, until the first step is done
        self._unwritten: dict[str, object] = {}  # what stood in their places before that

    def _values(self) -> list[Any]:
        return list(starmap(_value, self._places.values()))

    @property
    def follows_steps(self) -> bool:
        return bool(self._places) and len(self._looks) <= _FIRST_STEPS

    def keep(self, work: Work) -> None:
        if not self._looks:  # after `on_train_start`, which may set them
            self._places = _numbers_of(self.module)
            self._unwritten = {path: _renewed(*self._places[path]) for path in self._trails if path in self._places}
            self._in_training = self._values()
            self._looks.append(self._in_training)

    def reach(self, point: SafePoint) -> None:
        """Beyond the first steps, this is called for the first after each round of hooks."""
        if self.phases.now is not Phase.STEPPING:
            return
        self._in_training = self._values()
        if self.follows_steps or (len(self._epochs) < 2 and point.epoch not in self._epochs):
            self._epochs.add(point.epoch)
            self._looks.append(self._in_training)
        if self._trails:
            self._warn_of_lost()

    def _warn_of_lost(self) -> None:
        trails, self._trails = self._trails, {}
        for path, unwritten in self._unwritten.items():
            (layer, name), (*early, saved) = self._places[path], trails[path]
            now, was_written = _value(layer, name), vars(layer).get(name) is not unwritten
            # A schedule that is computed from the step may well return to its first value.
            if _is_number(now) and now != saved and now in early and not (was_written and now == early[0]):
                warn_not_exact(
                    f"training had moved self.{path} to {saved:.6g}, and it has begun again at {now:.6g}",
                    "Compute it from current_epoch or global_step before the step, or save it in on_save_checkpoint",
                )
                return

    def record(self, state: RunState) -> None:
        state.annealed = {}
        latest = self._values() if self.module.training else self._in_training  # a validation may have its own
        for path, *trail in zip(self._places, *self._looks, latest, strict=True):
            has_moved = isinstance(trail[-1], float) and all(map(_is_number, trail)) and trail[-1] != trail[0]
            if has_moved and trail in (sorted(trail), sorted(trail, reverse=True)):
                state.annealed[path] = list(dict.fromkeys(map(float, trail)))
        state.annealed |= self._trails

    def load(self, loaded: Loaded) -> None:
        self._trails = loaded.state.annealed if loaded.from_file and self.trainer.is_global_zero else {}
