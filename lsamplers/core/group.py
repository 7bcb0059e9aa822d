"""Every collective. They use the job's own process group and store, and are no-ops in a single process."""

import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")
_NOTHING = object()
_ROOM = 2**25  # bytes that a gather may take on a GPU, however many ranks there are
_STORE_PIECE = 2**22  # torch's store refuses a value of over 8 MB
_views: list[tuple[Any, int]] = []  # each with the count of references to its base that are ours


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def process_rank() -> int:
    return dist.get_rank() if process_count() > 1 else 0


def ranks_of(subgroup: Any) -> list[int] | None:
    """For a checkpoint. None stands for all."""
    is_part = isinstance(subgroup, dist.ProcessGroup) and subgroup.size() < process_count()
    return dist.get_process_group_ranks(subgroup) if is_part else None


def of_ranks(ranks: list[int] | None) -> Any:
    """This process's group of those, or else the one of all."""
    known = dist.distributed_c10d._world.pg_map if ranks and process_count() > 1 else ()
    return next((each for each in known if ranks_of(each) == ranks), None)


def gather(value: T) -> list[T]:
    """Every process's value, in rank order."""
    if process_count() == 1:
        return [value]
    gathered = [bytearray() for _ in range(process_count())]
    with torch.inference_mode(False):
        for sent in map(_as_tensor, _pieces(_pickled(value), _ROOM // process_count())):
            received = [torch.empty_like(sent) for _ in gathered]
            _keep_until_released(sent, *received)
            dist.all_gather(received, sent)
            for data, piece in zip(gathered, received, strict=True):
                data += _as_bytes(piece)
    return list(map(pickle.loads, gathered))


def from_first(value: T) -> T:
    """The first process's value."""
    if process_count() == 1:
        return value
    with torch.inference_mode(False):
        _keep_until_released(shared := _as_tensor(_pickled(None if process_rank() else value)))
        dist.broadcast(shared, 0)
        return cast(T, pickle.loads(_as_bytes(shared))) if process_rank() else value


def _pickled(value: object) -> bytes:
    """Padded to the longest of any process. torch's own calls for objects would not show us their tensors."""
    data = pickle.dumps(value)
    return data.ljust(largest(len(data)))


def _pieces(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(_device(), copy=True)


def _as_bytes(data: torch.Tensor) -> memoryview:
    return data.cpu().numpy().data


def _device() -> torch.device:
    if "gloo" in dist.get_backend():
        return torch.device("cpu")
    everyone = dist.distributed_c10d._get_default_group()
    return everyone.bound_device_id or everyone._device_types[0]


def _keep_until_released(*tensors: Any) -> None:
    """A backend's thread that is the last to let go of a tensor takes the interpreter's lock for that.

    A worker that is forked at that moment hangs, and a process that is exiting aborts. So a view outlasts the thread.
    """
    _views[:] = [(view, alone) for view, alone in _views if view._base._use_count() > alone]
    _views.extend((tensor[:], tensor._use_count()) for tensor in tensors)


def largest(number: int) -> int:
    return number if process_count() == 1 else Exchange([number]).result()[0]


def while_all_have(items: Iterator[T]) -> Iterator[T]:
    """This process's items, until the first process runs out."""
    while not largest((item := next(items, _NOTHING)) is _NOTHING):
        yield item  # type: ignore[misc]


class Exchange:
    """The largest of each number over all processes. It is sent at once, and only `result` waits."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._result: list[int] | None = None
        with torch.inference_mode(False):
            self._numbers = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            self._wait = self._start()

    def _start(self) -> Any:
        if (device := _device()).type == "cpu":
            _keep_until_released(self._numbers)
            return dist.all_reduce(self._numbers, dist.ReduceOp.MAX, async_op=True).wait
        # Through pinned memory on a stream of its own, so that neither the host nor the model's kernels wait.
        accelerator = torch.get_device_module(device)
        self._numbers = self._numbers.pin_memory()
        index = accelerator.current_device() if device.index is None else device.index
        with accelerator.stream(_side_stream(accelerator, index)):
            _keep_until_released(sent := self._numbers.to(device, non_blocking=True))
            dist.all_reduce(sent, dist.ReduceOp.MAX, async_op=True).wait()
            self._numbers.copy_(sent, non_blocking=True)
            arrived = accelerator.Event()
            arrived.record()
        return arrived.synchronize

    def result(self) -> list[int]:
        if self._result is None:
            self._wait()
            self._result = self._numbers.tolist()
        return self._result


@cache
def _side_stream(accelerator: Any, device: int) -> Any:
    return accelerator.Stream(device)


def meet(name: str, value: T, seconds: float) -> list[T] | None:
    """Every process's value if all come to the meeting of this name in time, and else None on each that does.

    It goes through the store, so it is safe while others wait in a collective, or have died.
    """
    if (count := process_count()) == 1:
        return [value]
    store, key = dist.distributed_c10d._get_default_store(), f"lsamplers/{name}"
    deadline = time.perf_counter() + seconds
    try:
        for piece in _pieces(pickle.dumps(value), _STORE_PIECE):
            store.append(f"{key}/{process_rank()}", piece)  # type: ignore[attr-defined]
        is_last = store.add(f"{key}/arrived", 1) == count
        while not (is_last or store.check([key]) or time.perf_counter() > deadline):
            time.sleep(0.02)
        # The first verdict stands, so that a latecomer does not count on ranks that have left.
        if store.compare_set(key, "", "met" if is_last else "missed") != b"met":
            return None
        return [pickle.loads(store.get(f"{key}/{rank}")) for rank in range(count)]
    except RuntimeError:  # the store's host is gone
        return None


def collectives_begun() -> dict[str, int]:
    """How many this process has begun in each of its groups. Members that differ cannot complete another."""
    counts: dict[str, int] = {}
    for each in dist.distributed_c10d._world.pg_map if process_count() > 1 else ():
        with suppress(RuntimeError):  # the backend does not count
            counts[each.group_name] = each._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def require_agreement(what: str, facts: dict[str, Any], remedy: str) -> None:
    """Raise on every rank if the ranks differ in any fact, and name it."""
    first, *others = gather(facts)
    for rank, theirs in enumerate(others, start=1):
        for fact in first | theirs:
            if first.get(fact) != theirs.get(fact):
                raise ValueError(
                    f"The ranks disagree about {what}: {fact} is {first.get(fact)!r} on rank 0 and "
                    f"{theirs.get(fact)!r} on rank {rank}. {remedy}."
                )
