"""Floats of the model that training anneals, such as a dropout rate, and whether a resume has set them back.

They are not restored, because a cache may hang on one, and a user may have chosen another value on purpose.
"""

from typing import Any

import numpy as np

from lsamplers.core.bytecode import names_read
from lsamplers.core.errors import warn_not_exact
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part, Work
from lsamplers.trainer.phases import Phase

_FIRST_LOOKS = 9  # before each step, so that a random float does not keep one direction by chance
_IN_A_STEP = (
    *("forward", "training_step", "on_train_batch_start", "on_train_batch_end"),
    *("on_before_batch_transfer", "on_after_batch_transfer", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step"),
)
_RECORD = 1e30  # nothing is annealed from there, but a lowest loss begins so
Courses = dict[str, list[float]]  # a float's first and latest value, or neither once it has gone both ways


def _is_number(value: object) -> bool:
    return issubclass(type(value), float | np.floating) or type(value) is int


class Annealed(Part):
    """One that has gone in one direction so far, and that the first resumed step finds turned back, was lost.

    After a run's first steps they are looked at only around each round of hooks, and the step after it.
    """

    def attach(self, patches: object) -> None:
        self._courses: Courses = {}
        self._looks_left = _FIRST_LOOKS
        self._resumed_at: int | None = None  # the global step, until one has followed it
        # By these a float that steers training is told from a record, such as the best accuracy.
        kinds = {base for kind in set(map(type, self.module.modules())) for base in kind.__mro__}
        own = {kind for kind in kinds if not kind.__module__.startswith(("lightning.", "pytorch_lightning."))}
        self._names = names_read(own, _IN_A_STEP)
        self._defaults: dict[type, dict[str, Any]] = {}

    def _of_class(self, kind: type) -> dict[str, Any]:
        if kind not in self._defaults:
            members = (each for base in kind.__mro__[::-1] for each in vars(base).items())
            self._defaults[kind] = {name: each for name, each in members if name in self._names and _is_number(each)}
        return self._defaults[kind]

    def _numbers(self) -> dict[str, Any]:
        tables = {path: self._of_class(type(layer)) | vars(layer) for path, layer in self.module.named_modules()}
        hparams = self.module.hparams
        tables["hparams"] = hparams if isinstance(hparams, dict) else {}
        return {
            f"{path}.{name}".lstrip("."): table[name]
            for path, table in tables.items()
            for name in self._names.intersection(table)
            if _is_number(table[name])
        }

    def _followed(self) -> Courses:
        """Up to the present. Whole numbers are counters or sizes, unless they become floats."""
        if not self.module.training or self.trainer.global_step == self._resumed_at:
            return self._courses  # a validation may have values of its own, and a step may yet compute them
        courses = dict(self._courses)
        for path, now in self._numbers().items():
            if path not in courses:
                courses[path] = [float(now)] * 2 if abs(now) < _RECORD else []
            elif (type(now) is not int or self._resumed_at is not None) and courses[path] and now != courses[path][1]:
                first, latest = courses[path]
                courses[path] = [] if (float(now) - latest) * (latest - first) < 0 else [first, float(now)]
        return courses

    @property
    def follows_steps(self) -> bool:
        return self._looks_left > 0 or self._resumed_at is not None

    def keep(self, work: Work) -> None:
        before, self._courses = self._courses, self._followed()
        self._looks_left = max(self._looks_left - 1, 2 if work.hooks else 0)
        if self._resumed_at is not None and self._courses is not before:
            self._resumed_at = None
            lost = sorted(path for path, course in before.items() if course and not self._courses[path])
            if lost and self.trainer.is_global_zero:
                warn_not_exact(
                    f"training had taken self.{lost[0]} to {before[lost[0]][1]:.6g}, and it is back at "
                    f"{self._numbers()[lost[0]]:.6g}",
                    "Unless your schedule turns just here, save it in on_save_checkpoint, or compute it from "
                    "current_epoch or global_step before the step",
                )

    def record(self, state: RunState) -> None:
        in_hooks = self.phases.past_safe_point and self.phases.of_training is not Phase.STEPPING
        courses = self._courses if in_hooks else self._followed()  # a resume repeats those
        state.annealed = {path: course for path, course in sorted(courses.items()) if len(set(course)) != 1}

    def load(self, loaded: Loaded) -> None:
        if loaded.from_file and loaded.state.annealed:
            self._courses, self._resumed_at = loaded.state.annealed, loaded.state.point.global_step
