"""Work that Lightning repeats in each step to no effect. Sparing it pays for most of what we add to a step."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ContextDecorator, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer, lightning_module
from lsamplers.trainer.adapter.patches import Grafted, Patches

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.data_connector import _DataHookSelector as HookSelector
else:
    HookSelector = object


def attach(trainer: Trainer, patches: Patches) -> None:
    profiler, selector = trainer.profiler, names.hook_selector(trainer)
    is_stock = type(profiler) is lightning_module(trainer, "profilers").PassThroughProfiler
    if is_stock and vars(profiler).keys().isdisjoint({"profile", "start", "stop"}):
        patches.replace(profiler, "profile", _profile_nothing)
    patches.graft(selector, _HookSelector)
    patches.replace(selector, "lsamplers_chosen", {})
    if names.step_arguments(trainer).__module__.startswith(lightning_module(trainer).__name__ + "."):
        patches.replace(*names.step_arguments.place(trainer), _StepArguments(trainer))


class _Idle(nullcontext[str], ContextDecorator):
    pass


@lru_cache(maxsize=1024)
def _profile_nothing(action_name: str) -> _Idle:
    """As the default profiler does, which takes seven calls for it around each hook of each callback."""
    return _Idle(action_name)


class _HookSelector(Grafted, HookSelector):
    """Whose hook moves a batch, the model's or the DataModule's, is asked again only once either was replaced."""

    lsamplers_chosen: dict[str, tuple[tuple[Callable[..., Any] | None, ...], Any]]

    def get_instance(self, hook_name: str) -> Any:
        hooks = getattr(self.model, hook_name, None), getattr(self.datamodule, hook_name, None)
        chosen = self.lsamplers_chosen.get(hook_name)
        if chosen is None or chosen[0] != hooks:
            chosen = self.lsamplers_chosen[hook_name] = hooks, super().get_instance(hook_name)
        return chosen[1]


class _StepArguments:
    """Whether `training_step` takes the batch's index is read from its signature again only once it was replaced."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._theirs = trainer, names.step_arguments(trainer)
        self._hook: object = None
        self._names: list[str] = []

    def __call__(self, arguments: dict[str, Any], batch: Any, batch_idx: int) -> dict[str, Any]:
        if (hook := self._trainer.lightning_module.training_step) != self._hook:
            self._hook, self._names = hook, list(self._theirs(OrderedDict(), batch, batch_idx))
        arguments.update(zip(self._names, (batch, batch_idx), strict=False))
        return arguments

    def __reduce__(self) -> Any:
        return self._theirs.__reduce__()
