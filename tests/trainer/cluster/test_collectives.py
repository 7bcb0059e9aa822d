"""A step does not wait for us."""

from functools import partial
from itertools import pairwise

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
