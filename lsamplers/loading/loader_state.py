"""A loader's state: its sampler's, and around it how the batches were cut and seeded."""

from collections.abc import Mapping
from typing import Any

from lsamplers.errors import StateMismatchError
from lsamplers.loading.reader import Reader
from lsamplers.samplers import state as sampler_state
from lsamplers.stored import State, check_format, check_seal, seal

_KEYS = ("sampler", "batch", "batches", "batch_size", "world_size", "rank", "fetch_seed", "step_seeds")


def describe(reader: Reader, step_seeds: list[int], skipping: int) -> State:
    shared = {
        "world_size": reader.world_size,
        "rank": reader.rank if reader.per_rank else None,  # otherwise the state is the same on every rank
        "fetch_seed": reader.fetch_seed,
        "step_seeds": list(step_seeds),
        "skipping": skipping,
    }
    return seal({**reader.describe(), **reader.progress(), **shared}, "sampler")


def moved(state: State, cursor: int, progress: State) -> State:
    """The state of the same loader some steps later."""
    entries = {key: value for key, value in state.items() if key != "seal"}
    return seal({**entries, **progress, "sampler": {**state["sampler"], "cursor": cursor}}, "sampler")


def check_intact(state: Any) -> None:
    check_format("loader", state, _KEYS)
    check_seal("loader", state, "sampler")
    sampler_state.check_intact(state["sampler"])


def restore(reader: Reader, state: Mapping[str, Any]) -> None:
    if state["rank"] is not None or reader.per_rank:
        then, now = (state["rank"] or 0, state["world_size"]), (reader.rank, reader.world_size)
        if then[1] != now[1] or (then[1] > 1 and (state["rank"] is None or not reader.per_rank)):
            raise StateMismatchError(
                f"Each rank has data of its own, now or when the state was saved, and world_size was {then[1]} and is "
                f"now {now[1]}. Resume on {then[1]} ranks with the same split, {sampler_state.RESTART}"
            )
        if then != now:
            raise StateMismatchError(
                f"Each rank has data of its own, but rank {now[0]} was given the state of rank {then[0]}. "
                f"Save and load it on every rank, {sampler_state.RESTART}"
            )
    reader.load(state)
