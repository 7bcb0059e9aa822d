"""A step does not wait for us."""

import threading
import weakref
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from benchmarks.cluster import counting
from lsamplers.core import group
from tests.support.lab import Unlogged, ddp, shuffled, train, with_loader
from tests.support.loaders import Items
from tests.support.processes import on_ranks

KINDS = {
    "one dataset": (shuffled, {}),
    "per-rank data": (shuffled, {"use_distributed_sampler": False}),
    "a stream": (lambda _: DataLoader(Items(), 4), {}),
    "accumulation": (shuffled, {"accumulate_grad_batches": 2}),
}


def between_steps():
    """For each kind: the collectives from one step to the next, and whether the last one was still unread."""
    exchanges, found = [], {}

    class Noted(group.Exchange):
        def __init__(self, numbers):
            super().__init__(numbers)
            exchanges.append(self)

    group.Exchange = Noted
    for name, (make, options) in KINDS.items():
        with counting() as calls:
            steps = []
            at = {"step": lambda _, steps=steps, calls=calls: steps.append((len(calls), exchanges[-1]._result is None))}
            train(
                with_loader(make, size=60), partial(Unlogged, at=at), **ddp(max_steps=3, limit_val_batches=0, **options)
            )
        found[name] = [(calls[first:last], unread) for (first, _), (last, unread) in pairwise(steps)]
    return found


def test_a_step_has_one_small_asynchronous_exchange_and_no_blocking_one():
    first, second = on_ranks(2, between_steps)
    assert first == second
    for name, steps in first.items():
        assert len(steps) >= 2, name
        for (call, *others), unread in steps:
            assert unread and not others and not call.blocks and call.size <= 64, name


def threads_that_free_our_tensors():
    threads = []

    def noting(collective):
        def call(*arguments, **keywords):
            for tensor in tree_leaves([each for each in arguments if isinstance(each, list | torch.Tensor)]):
                weakref.finalize(tensor, lambda: threads.append(threading.get_ident()))
            return collective(*arguments, **keywords)

        return call

    dist.init_process_group("gloo")
    for name in ("all_reduce", "all_gather", "broadcast"):
        setattr(dist, name, noting(getattr(dist, name)))
    for number in range(100):
        group.Exchange([number])  # never read, as the last beat of a run
        assert group.gather("a" * number * dist.get_rank()) == ["", "a" * number]
        assert group.from_first((number, dist.get_rank())) == (number, 0)
    return len(threads), set(threads) - {threading.get_ident()}


def test_the_backends_threads_never_free_our_tensors():
    """That takes the interpreter's lock: a worker forked at that moment hangs, and a process that is exiting aborts."""
    for freed, other_threads in on_ranks(2, threads_that_free_our_tensors):
        assert freed >= 90 and not other_threads


def gathers_in_pieces():
    dist.init_process_group("gloo")
    group._ROOM, sizes, all_gather = 10_000, [], dist.all_gather
    dist.all_gather = lambda received, sent: (sizes.append(len(received) * len(sent)), all_gather(received, sent))
    return group.gather(bytes([dist.get_rank()]) * 23_000 * dist.get_rank()), max(sizes)


def test_a_large_state_takes_bounded_room_on_the_device():
    assert on_ranks(2, gathers_in_pieces) == [([b"", b"\1" * 23_000], 10_000)] * 2
