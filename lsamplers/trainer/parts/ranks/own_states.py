"""Each rank's state of the callbacks and plateau schedulers, which differs where they watch a value that is not synced.

Lightning saves rank 0's, and gives that to all.
"""

import pickle
from contextlib import suppress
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
from lsamplers.trainer.phases import Phase

_MOST_VALUES = 4096  # in a state's tensors, because every rank gets those of all. A larger one is only compared
_SHARED = ("Timer", "StochasticWeightAveraging", "WeightAveraging")  # whose differences have no effect
_METRICS = "monitored metrics"


class OwnStates(Part):
    def _owners(self) -> dict[str, Any]:
        callbacks = (each for each in self.trainer.callbacks if overrides(each, "state_dict"))
        schedulers = enumerate(config.scheduler for config in self.trainer.lr_scheduler_configs)
        plateaus = {f"scheduler {number}": each for number, each in schedulers if is_a(each, "ReduceLROnPlateau")}
        return {each.state_key: each for each in callbacks if not is_a(each, *_SHARED)} | plateaus

    def _at_point(self, owner: Any) -> Any:
        kept = self.others(CallbackStates).kept_state(owner) or self.others(Optimization).kept_state(owner)
        # A user's `state_dict` may be a collective: every rank calls it, or none where one may have failed alone.
        may_be_alone = self.phases.now is Phase.FAILED and not self.trainer.received_sigterm
        is_stock = is_a(owner, "EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau")
        live = owner.state_dict() if is_stock or not may_be_alone else None
        return kept or live or {}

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
            others = [each[name] for each in states if each.get(name) and digest(each[name]) != digest(first.get(name))]
            if any(isinstance(each, dict) for each in others):
                _load_own(owner, own[name] if isinstance(own.get(name), dict) else {}, first.get(name))
            if self.trainer.is_global_zero and any(isinstance(each, str) for each in others):
                cause = f"the callback {name} had another state on each rank, of which only rank 0's is saved"
                warn_not_exact(cause, "Keep them equal, or to a few numbers in lists and dicts")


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
            with suppress(pickle.PicklingError, AttributeError):  # it need not pickle where no checkpoint is written
                pickle.dumps(copy := dict(copied_to("cpu", state)))
                return copy
    return digest(few_values(state, lambda tensor: checksum(tensor) if is_plain(tensor) else None))
