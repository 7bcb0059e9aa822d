"""Each rank's state of the callbacks and plateau schedulers, which differs where they watch a value that is not synced.

Lightning saves rank 0's, and gives that to all.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lsamplers.core import group
from lsamplers.core.errors import warn_not_exact
from lsamplers.core.stored import State, digest
from lsamplers.core.tensors import checksum, copied_to, is_plain
from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import is_a, overrides
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part
from lsamplers.trainer.parts.callback_states import CallbackStates, few_values, is_small
from lsamplers.trainer.parts.optimization import Optimization

_MOST_VALUES = 4096  # in a state's tensors, because every rank gets those of all. A larger one is only compared
_METRICS = "monitored metrics"


class OwnStates(Part):
    def _owners(self) -> dict[str, Any]:
        callbacks = (each for each in self.trainer.callbacks if overrides(each, "state_dict"))
        schedulers = enumerate(config.scheduler for config in self.trainer.lr_scheduler_configs)
        plateaus = {f"scheduler {number}": each for number, each in schedulers if is_a(each, "ReduceLROnPlateau")}
        return {each.state_key: each for each in callbacks if not is_a(each, "Timer")} | plateaus

    def _at_point(self, owner: Any) -> Any:
        kept = self.others(CallbackStates).kept_state(owner) or self.others(Optimization).kept_state(owner)
        return kept or owner.state_dict() or {}

    def save(self, state: RunState) -> None:
        if group.process_count() > 1 and (owners := self._owners()):
            watchers = *owners.values(), *self.trainer.lr_scheduler_configs
            monitors = [getattr(each, "monitor", None) for each in watchers]
            metrics = {name: value for name, value in state.metrics.items() if name in monitors}
            state.own_states = [{name: _stored(self._at_point(each)) for name, each in owners.items()}]
            state.own_states[0][_METRICS] = metrics

    def load(self, loaded: Loaded) -> None:
        states = loaded.state.own_states
        if not (loaded.from_file and len(states) == group.process_count()):
            return
        first, own = states[0], states[group.process_rank()]
        names.callback_metrics(self.trainer).update(copied_to(self.trainer.strategy.root_device, own[_METRICS]))
        for name, owner in self._owners().items():
            if own.get(name) and isinstance(own[name], dict) and digest(own[name]) != digest(first.get(name)):
                _load_own(owner, own[name], first.get(name))
            large = (each[name] for each in states if isinstance(each.get(name), str))
            if self.trainer.is_global_zero and any(each != first.get(name) for each in large):
                cause = f"the ranks had large states of their own in the callback {name}, and only rank 0's is saved"
                warn_not_exact(cause, "Gather them in its state_dict, or keep them equal")


def _load_own(owner: Any, own: State, first: Any) -> None:
    """Only over what did come from rank 0: a hook may have taken that out of the checkpoint."""
    live = owner.state_dict() or {}
    if isinstance(first, dict):
        own = {key: each for key, each in own.items() if digest(live.get(key)) == digest(first.get(key))}
    owner.load_state_dict(live | own)


def _stored(state: Any) -> State | str:
    if isinstance(state, dict) and is_small(state):
        tensors = list(filter(torch.is_tensor, tree_leaves(state)))
        if all(map(is_plain, tensors)) and sum(each.numel() for each in tensors) <= _MOST_VALUES:
            return dict(copied_to("cpu", state))
    return digest(few_values(state, lambda tensor: checksum(tensor) if is_plain(tensor) else None))
