"""`fabric.save` and `fabric.load`, for a state that holds loaders."""

from functools import partial
from typing import Any

from torch.utils._pytree import tree_leaves

from lsamplers.core.errors import warn_not_exact
from lsamplers.core.stored import State
from lsamplers.trainer.fabric import buckets
from lsamplers.trainer.fabric.loader import FabricLoader, had_trained_on_these_ranks

_BUCKETS = "lsamplers_buckets"


def save_and_load_loaders(fabric: Any) -> None:
    """Under a sharded strategy Fabric would overwrite the entry and load nothing, and it saves one rank's alone."""
    if "save" not in vars(fabric):
        fabric.save, fabric.load = partial(_save, fabric.save), partial(_load, fabric.load, fabric.strategy)


def _loaders_in(state: Any) -> dict[str, FabricLoader]:
    entries = state.items() if isinstance(state, dict) else ()
    return {key: each for key, each in entries if isinstance(each, FabricLoader)}


def _save(save: Any, path: Any, state: State, *args: Any, **kwargs: Any) -> None:
    states = {key: loader.state_of_all_ranks() for key, loader in _loaders_in(state).items()}
    if any(isinstance(each, FabricLoader) for each in tree_leaves({**state, **states})):
        raise ValueError(
            "A loader lies inside a dict or list of the state, where Fabric cannot load it. Move it to the top."
        )
    if states and (orders := buckets.orders_in(state)):
        states[_BUCKETS] = orders
    save(path, {**state, **states}, *args, **kwargs)


def _load(load: Any, strategy: Any, path: Any, state: State | None = None, *args: Any, **kwargs: Any) -> Any:
    if state is None or not (loaders := _loaders_in(state)):
        return load(path, state, *args, **kwargs)
    state.update(dict.fromkeys(loaders))
    try:
        rest = load(path, state, *args, **kwargs)
        saved = {key: state[key] for key in loaders}
    finally:
        state.update(loaders)
    for key, loader in loaders.items():
        if saved[key] is None:
            warn_not_exact(f"{path} has no entry {key!r}, so that loader starts afresh", "Put it into the saved state")
        else:
            loader.load_state_of_all_ranks(saved[key])
    is_restored = buckets.restore(strategy, state, rest.pop(_BUCKETS, {}))
    if not is_restored and any(map(had_trained_on_these_ranks, saved.values())):
        buckets.warn_of_lost_order("Keep the model that fabric.setup returned at the top level of the state")
    return rest
