"""The few collectives that keep ranks in agreement. Each is a no-op in a single process."""

from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def process_rank() -> int:
    return dist.get_rank() if process_count() > 1 else 0


@lru_cache(maxsize=1)
def _groups(world: object) -> tuple[Any, Any]:
    # Groups of our own, on the CPU: they never wait for a GPU, and never pair up with the model's collectives.
    return dist.new_group(backend="gloo"), dist.new_group(backend="gloo")


def gather(value: T) -> list[T]:
    """Every process's value, in rank order."""
    values = [value] * process_count()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_groups(dist.group.WORLD)[0])
    return values


def from_first(value: T) -> T:
    """The first process's value."""
    values = [value]
    if process_count() > 1:
        dist.broadcast_object_list(values, group=_groups(dist.group.WORLD)[0])
    return values[0]


def largest(number: int) -> int:
    if process_count() == 1:
        return number
    tensor = torch.tensor(number, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_groups(dist.group.WORLD)[0])
    return int(tensor)


def all_arrive(within: timedelta) -> bool:
    """Whether every process gets here in time. Safe while others wait in another collective."""
    if process_count() == 1:
        return True
    try:
        dist.monitored_barrier(_groups(dist.group.WORLD)[1], timeout=within)
    except RuntimeError:
        return False
    return True


def require_agreement(what: str, facts: dict[str, Any]) -> None:
    """Raise on every rank if the ranks differ in any fact, and name it."""
    first, *others = gather(facts)
    for rank, theirs in enumerate(others, start=1):
        for fact in first | theirs:
            if first.get(fact) != theirs.get(fact):
                raise ValueError(
                    f"The ranks disagree about {what}: {fact} is {first.get(fact)!r} on rank 0 and "
                    f"{theirs.get(fact)!r} on rank {rank}. Build it in the same way on every rank (seed any "
                    "random_split), or pass world_size=1 if each rank has data of its own."
                )
