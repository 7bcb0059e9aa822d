"""What has changed since the last safe point, and how it was before."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from lsamplers.stored import State, digest
from lsamplers.trainer import internals

_SMALL = 2**16  # elements
Tensors = dict[str, torch.Tensor]


def shards_parameters(trainer: Any) -> bool:
    sharding = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy")
    return any(cls.__name__ in sharding for cls in type(trainer.strategy).__mro__)


def overrides(thing: Any, hook: str) -> bool:
    return bool(internals.lightning_module(thing, "utilities.model_helpers").is_overridden(hook, thing))


def _equal(live: torch.Tensor, kept: torch.Tensor) -> bool:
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
            if buffer.numel() <= _SMALL:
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
        if kept.changes or kept.stamp != _stamp(buffer) or (due and not _equal(buffer, kept.copy)):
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
            name: kept[name].to("cpu", copy=True) for name, now in live if name in kept and not _equal(now, kept[name])
        }

    def unsure_about(self, changed: Tensors) -> list[str]:
        """Large buffers that were taken for constant, so that nobody knows when they changed."""
        stamps = {name: _stamp(buffer) for name, buffer in self._live()}
        return [
            name
            for name, large in self._large.items()
            if name in changed and not large.changes and large.stamp == stamps[name]
        ]


def _copied(value: Any) -> Any:
    """A deep copy that shares large tensors, such as a callback's averaged model."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if value.numel() <= _SMALL else value
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else deepcopy(value)


class Snapshot:
    """What else hooks change and checkpoints hold. With it, a hook can run twice and count once."""

    def __init__(self, trainer: Any, hook: str) -> None:
        self.trainer = trainer
        kinds = internals.lightning_module(trainer, "callbacks")
        self._hooked = [
            callback
            for callback in trainer.callbacks
            if overrides(callback, hook)
            and not isinstance(callback, kinds.Checkpoint | kinds.Timer | kinds.ProgressBar)
        ]
        self._hook = hook
        watched = {*self._hooked, *trainer.early_stopping_callbacks}
        self._callbacks = [(callback, _copied(state)) for callback in watched if (state := callback.state_dict())]
        self._datamodule = deepcopy(trainer.datamodule.state_dict())
        self._schedulers = [_copied(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]
        self._groups = [
            [
                {key: _copied(value) for key, value in group.items() if key != "params"}
                for group in optimizer.param_groups
            ]
            for optimizer in trainer.optimizers
        ]
        self._extra = {
            path: _copied(module.get_extra_state())
            for path, module in trainer.lightning_module.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }
        self._parameters: Tensors | None = None

    def keep_parameters(self) -> None:
        """Worth a copy of the model only where a hook is sure to run twice, and is the user's."""
        module = self.trainer.lightning_module
        users = [each for each in self._hooked if not type(each).__module__.startswith("lsamplers.trainer")]
        if (
            self._parameters is None
            and (users or overrides(module, self._hook))
            and not shards_parameters(self.trainer)
        ):
            self._parameters = {name: each.detach().to("cpu", copy=True) for name, each in module.named_parameters()}

    def has_parameters(self) -> bool:
        return self._parameters is not None

    def changed_parameters(self) -> Tensors:
        live = dict(self.trainer.lightning_module.named_parameters())
        return {
            name: kept
            for name, kept in (self._parameters or {}).items()
            if name in live and not _equal(live[name], kept)
        }

    def drop_parameters(self) -> None:
        self._parameters = None

    def restore_datamodule(self) -> None:
        if self._datamodule:
            self.trainer.datamodule.load_state_dict(deepcopy(self._datamodule))

    def restore(self) -> None:
        trainer = self.trainer
        restore_tensors(trainer.lightning_module, self.changed_parameters())
        if digest([self._datamodule]) != digest([trainer.datamodule.state_dict()]):
            self.restore_datamodule()
        for callback, state in self._callbacks:
            callback.load_state_dict(state)
        for config, state in zip(trainer.lr_scheduler_configs, self._schedulers, strict=False):
            config.scheduler.load_state_dict(state)
        self._restore_groups([optimizer.param_groups for optimizer in trainer.optimizers])
        for path, extra in self._extra.items():
            trainer.lightning_module.get_submodule(path).set_extra_state(extra)

    def write_into(self, checkpoint: State) -> None:
        checkpoint["callbacks"].update({callback.state_key: state for callback, state in self._callbacks})
        checkpoint["lr_schedulers"][: len(self._schedulers)] = self._schedulers
        key = type(self.trainer.datamodule).__qualname__
        checkpoint.pop(key, None)
        if self._datamodule:
            checkpoint[key] = self._datamodule
        self._restore_groups([state.get("param_groups", []) for state in checkpoint.get("optimizer_states", [])])
        for path, extra in self._extra.items():
            if (key := f"{path}._extra_state".lstrip(".")) in checkpoint["state_dict"]:
                checkpoint["state_dict"][key] = extra

    def _restore_groups(self, optimizers: list[list[State]]) -> None:
        for groups, kept_groups in zip(optimizers, self._groups, strict=False):
            for group, kept in zip(groups, kept_groups, strict=False):
                group.update(kept)
