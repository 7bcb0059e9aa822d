"""What hooks change and checkpoints hold. With a snapshot from before, a hook can run twice and count once."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lsamplers.stored import State, digest
from lsamplers.trainer import internals
from lsamplers.trainer.buffers import Tensors, copied, copied_to, equal, restore_tensors
from lsamplers.trainer.internals import overrides

_MOST_PARAMETERS = 200_000_000  # to copy to the host, with their optimizer state, on every rank


def hooked_callbacks(trainer: Any, hooks: Sequence[str]) -> list[Any]:
    """Those with one of these hooks, apart from the kinds that never change the model."""
    kinds = internals.lightning_module(trainer, "callbacks")
    return [
        callback
        for callback in trainer.callbacks
        if not isinstance(callback, kinds.Checkpoint | kinds.Timer | kinds.ProgressBar)
        and not internals.is_ours(callback)
        and any(overrides(callback, hook) for hook in hooks)
    ]


class Snapshot:
    def __init__(self, trainer: Any, datamodule: Any, hooks: Sequence[str]) -> None:
        self.trainer, self.datamodule, module = trainer, datamodule, trainer.lightning_module
        hooked = hooked_callbacks(trainer, hooks)
        self._hooked = [module, *hooked] if hooked or any(overrides(module, hook) for hook in hooks) else []
        watched = {*hooked, *trainer.early_stopping_callbacks}
        self._callbacks = [(callback, copied(state)) for callback in watched if (state := callback.state_dict())]
        self._datamodule = deepcopy(datamodule.state_dict())
        self._schedulers = [copied(config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]
        self._groups = [
            [
                {key: copied(value) for key, value in group.items() if key != "params"}
                for group in optimizer.param_groups
            ]
            for optimizer in trainer.optimizers
        ]
        self._extra = {
            path: copied(part.get_extra_state())
            for path, part in module.named_modules()
            if type(part).get_extra_state is not torch.nn.Module.get_extra_state
        }
        self._parameters: Tensors | None = None
        self._optimizers: list[State] = []
        self._own_entries: State = {}

    def _savers(self) -> list[Any]:
        return list(filter(internals.saves_by_hook, self._hooked))

    def keep_parameters(self) -> None:
        if self._parameters is None and self._hooked and not internals.shards_parameters(self.trainer):
            live = {name: each for name, each in self.trainer.lightning_module.named_parameters() if not is_lazy(each)}
            if sum(each.numel() for each in live.values()) <= _MOST_PARAMETERS:
                self._parameters = copied_to("cpu", live)

    def keep_model(self) -> None:
        """Worth a copy of the parameters and the optimizers only where a hook is sure to run twice."""
        self.keep_parameters()
        optimizers = self.trainer.optimizers
        if self.has_parameters() and not any(hasattr(each, "consolidate_state_dict") for each in optimizers):
            self._optimizers = self._optimizers or [copied_to("cpu", each.state_dict()) for each in optimizers]

    def keep_own_entries(self) -> None:
        if self._savers() and not internals.shards_parameters(self.trainer):
            self._own_entries = copied(internals.users_checkpoint_entries(self.trainer))

    def has_parameters(self) -> bool:
        return self._parameters is not None

    def changed_parameters(self) -> Tensors:
        live = dict(self.trainer.lightning_module.named_parameters())
        return {
            name: kept
            for name, kept in (self._parameters or {}).items()
            if name in live and not equal(live[name], kept)
        }

    def drop_unchanged(self) -> None:
        self._parameters = None
        if self._optimizers and digest(self._optimizers) == digest(
            [each.state_dict() for each in self.trainer.optimizers]
        ):
            self._optimizers = []

    def restore_datamodule(self) -> None:
        if self._datamodule and digest(self._datamodule) != digest(self.datamodule.state_dict()):
            self.datamodule.load_state_dict(deepcopy(self._datamodule))

    def restore_schedules(self) -> None:
        for config, state in zip(self.trainer.lr_scheduler_configs, self._schedulers, strict=False):
            config.scheduler.load_state_dict(state)
        self._restore_groups([optimizer.param_groups for optimizer in self.trainer.optimizers])

    def restore(self, checkpoint: State | None) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        if checkpoint is not None and self._savers():
            self._load_again(checkpoint)
        restore_tensors(module, self.changed_parameters())
        self.restore_datamodule()
        for callback, state in self._callbacks:
            callback.load_state_dict(state)
        for optimizer, state in zip(trainer.optimizers, self._optimizers, strict=False):
            if [len(group["params"]) for group in optimizer.param_groups] == [
                len(group["params"]) for group in state["param_groups"]
            ]:
                optimizer.load_state_dict(state)
        self.restore_schedules()
        for path, extra in self._extra.items():
            module.get_submodule(path).set_extra_state(extra)

    def _load_again(self, checkpoint: State) -> None:
        module = self.trainer.lightning_module
        tables = [(table, dict(table)) for part in module.modules() for table in (part._modules, part._parameters)]
        for each in self._savers():
            each.on_load_checkpoint(*([checkpoint] if each is module else [self.trainer, module, checkpoint]))
        for table, entries in tables:  # a hook that builds layers must not take them from under the optimizer
            table.update(entries)

    def write_into(self, checkpoint: State) -> None:
        checkpoint.update(self._own_entries)
        checkpoint["callbacks"].update({callback.state_key: state for callback, state in self._callbacks})
        checkpoint["lr_schedulers"][: len(self._schedulers)] = self._schedulers
        checkpoint.pop(type(self.datamodule).__qualname__, None)
        if self._datamodule:
            checkpoint[type(self.datamodule).__qualname__] = self._datamodule
        if self._optimizers:
            checkpoint["optimizer_states"] = self._optimizers
        self._restore_groups([state.get("param_groups", []) for state in checkpoint.get("optimizer_states", [])])
        for path, extra in self._extra.items():
            if (key := f"{path}._extra_state".lstrip(".")) in checkpoint["state_dict"]:
                checkpoint["state_dict"][key] = extra

    def _restore_groups(self, optimizers: list[list[State]]) -> None:
        for groups, kept_groups in zip(optimizers, self._groups, strict=False):
            for group, kept in zip(groups, kept_groups, strict=False):
                group.update(kept)
