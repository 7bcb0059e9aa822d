"""A loader's state: its sampler's if it has one, and around it how the batches were cut and seeded."""

from collections.abc import Mapping
from typing import Any

from lsamplers.core.errors import RESTART, StateMismatchError
from lsamplers.core.stored import State, check_format, check_seal, seal
from lsamplers.samplers import state as sampler_state

_KEYS = ("sampler", "batch", "batches", "batch_size", "world_size", "rank", "fetch_seed", "step_seeds")


def sealed(entries: State) -> State:
    return seal(entries, "sampler")


def read(state: Any) -> State:
    """An intact state, in the present format."""
    check_format("loader", state, _KEYS)
    check_seal("loader", state, "sampler")
    sampler = state["sampler"]
    if sampler is not None or state["version"] == 1 or state["kind"] in ("indexed", "cut stream"):
        sampler_state.check_intact(sampler)
    if state["version"] > 1:
        return {**state, "epoch": state["epoch"] if sampler is None else sampler["epoch"]}
    kind = "indexed" if "dataset" in state else "cut stream" if state["stream"]["cut_by_item"] else "stream"
    found = {"kind": kind, "epoch": sampler["epoch"], "seed": sampler["rng"]["seed"]}
    return {**state, **found, "sampler": None if kind == "stream" else sampler}


def require_kind(state: Mapping[str, Any], kind: str) -> None:
    if state["kind"] != kind:
        raise StateMismatchError(f"It was of the kind {state['kind']!r}, but is now {kind!r}. Restore it, {RESTART}")


def require_same_place(state: Mapping[str, Any], rank: int | None, world_size: int) -> None:
    """`rank` is None unless each rank has data of its own."""
    then = state["world_size"]
    if (state["rank"] is None and rank is None) or then == world_size == 1:
        return
    if then != world_size or None in (state["rank"], rank):
        raise StateMismatchError(
            f"Each rank has data of its own, now or when the state was saved, and world_size was {then} and is "
            f"now {world_size}. Resume on {then} ranks with the same split, {RESTART}"
        )
    if state["rank"] != rank:
        raise StateMismatchError(
            f"Each rank has data of its own, but rank {rank} was given the state of rank {state['rank']}. "
            f"Save and load it on every rank, {RESTART}"
        )


def by_data_rank(states: list[State]) -> list[State]:
    """Under tensor parallelism, several processes have one."""
    return list({state["rank"]: state for state in states}.values())
