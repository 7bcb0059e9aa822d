"""The states of callbacks, as they were before a step or a round of their hooks."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback

from lsamplers.core.contents import glimpse
from lsamplers.core.objects import SCALARS, attributes_of
from lsamplers.core.stored import State, digest
from lsamplers.core.tensors import trace
from lsamplers.trainer.adapter import counters
from lsamplers.trainer.adapter.package import hooked_callbacks, overrides
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part, Work
from lsamplers.trainer.parts.kept import Kept, loss_of

_STEP_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_before_backward", "on_after_backward")
_SMALL_STATE = 256  # values, to copy for every step
_GLIMPSED = 12  # entries of a larger one, and values of each


class _Unwieldy:
    """A state that is too costly to ask for in every step. A few windows show whether it changes inside one."""

    def __init__(self, callback: Callback) -> None:
        self.callback = callback
        self.before: Any = None  # this window, if it is one of those
        self._pairs: list[tuple[Any, Any]] = []  # compared only for a checkpoint, so that no step waits for a device

    def look(self) -> Any:
        return few_values(self.callback.state_dict())

    def follow_window(self) -> None:
        if self.before is not None:
            self._pairs, self.before = [*self._pairs[-3:], (self.before, self.look())], None

    def has_changed(self, after_a_batch: bool) -> bool:
        pairs = [
            *(self._pairs if after_a_batch else ()),
            *([] if self.before is None else [(self.before, self.look())]),
        ]
        return any(digest(before) != digest(after) for before, after in pairs)


class CallbackStates(Part):
    _windows = 0  # since a round of hooks

    def attach(self, patches: object) -> None:
        self._kept: dict[int, tuple[Callback, Kept]] = {}  # by identity, because a dataclass has no hash
        self._stepping = [each for each in hooked_callbacks(self.trainer, _STEP_HOOKS) if overrides(each, "state_dict")]
        self._unwieldy: list[_Unwieldy] = []

    @property
    def follows_steps(self) -> bool:
        return bool(self._stepping or self._unwieldy)

    def keep(self, work: Work) -> None:
        if self.phases.past_safe_point:
            for each in self._unwieldy:
                each.follow_window()
        if work.hooks:
            self._windows = 0
            for callback in (*hooked_callbacks(self.trainer, work.hooks), *self.trainer.early_stopping_callbacks):
                if id(callback) not in self._kept and (state := callback.state_dict()):
                    self._kept[id(callback)] = callback, Kept(state, work)
        elif not self.phases.past_safe_point and self.expects_checkpoint():
            self._begin_window(work)

    def _begin_window(self, work: Work) -> None:
        for callback in self._stepping:
            if not is_small(state := callback.state_dict()):
                self._stepping = [each for each in self._stepping if each is not callback]
                self._unwieldy.append(_Unwieldy(callback))
                self._windows = 0
            elif state:
                self._kept[id(callback)] = callback, Kept(state, work)
        self._windows += 1
        for each in self._unwieldy if self._windows.bit_count() == 1 else ():
            each.before = each.look()

    def forget(self) -> None:
        self._kept.clear()
        for each in self._unwieldy:
            each.before = None

    def finish(self) -> None:
        for _, kept in self._kept.values():
            kept.settle()

    def kept_state(self, callback: object) -> State | None:
        return self._kept[id(callback)][1].state() if id(callback) in self._kept else None

    def _lost(self) -> list[Callback]:
        return [callback for callback, kept in self._kept.values() if kept.is_lost()]

    def save(self, state: RunState) -> str | None:
        after_a_batch = counters.batches_processed(self.trainer) > state.point.total_batches
        return _loss_of(self._lost() + [each.callback for each in self._unwieldy if each.has_changed(after_a_batch)])

    def amend(self, checkpoint: State) -> None:
        checkpoint["callbacks"].update({callback.state_key: kept.state() for callback, kept in self._kept.values()})

    def rewind(self, loaded: Loaded) -> str | None:
        problem = _loss_of(self._lost())
        for callback, kept in self._kept.values():
            callback.load_state_dict(kept.state())
        return problem


def _loss_of(callbacks: list[Callback]) -> str | None:
    return loss_of(f"the callback {type(callbacks[0]).__name__}") if callbacks else None


def is_small(state: State) -> bool:
    values = [*state.values()]
    for value in values:
        values += (
            islice(value.values() if isinstance(value, dict) else value, _SMALL_STATE)
            if isinstance(value, dict | list | tuple)
            else ()
        )
        if len(values) > _SMALL_STATE or not isinstance(value, (*SCALARS, dict, list, tuple, torch.Tensor)):
            return False
    return True


def few_values(value: Any, of_tensor: Callable[[torch.Tensor], Any] = trace, depth: int = 3) -> Any:
    """Of what is stored alone, since reading anything else may run its code."""
    if isinstance(value, torch.Tensor):
        return of_tensor(value)
    if isinstance(value, (*SCALARS, np.ndarray)):
        return glimpse(value, _GLIMPSED)
    if not depth:
        return None
    if isinstance(value, set | frozenset):
        return len(value)
    value = value if isinstance(value, dict | list | tuple | deque) else dict(attributes_of(value))
    items = islice(value.values() if isinstance(value, dict) else value, 0, None, len(value) // _GLIMPSED | 1)
    return [len(value), *(few_values(item, of_tensor, depth - 1) for item in items)]
