"""Default DDP regroups its gradient buckets after a process's first step, which changes how three ranks sum."""

import warnings
from functools import partial

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from lsamplers.trainer.adapter import ddp as adapter
from tests.support.lab import Crash, Data, L, Net, Saver, assert_continues, train
from tests.support.processes import on_ranks, world_size


class Compressing(Net):
    def on_fit_start(self):  # Lightning itself registers a hook only on CUDA
        self.trainer.strategy.model.register_comm_hook(None, fp16_compress_hook)


class Sparse(Net):
    def __init__(self):
        super().__init__(momentum=0)
        self.table = torch.nn.Embedding(5, 4, sparse=True)

    def loss(self, batch):
        return super().loss({**batch, "x": batch["x"] + self.table(batch["index"] % 5)})


SMALL = {"bucket_cap_mb": 0.0001}
CASES = {
    "default": ({}, (1, 5)),
    "accumulation": ({"accumulate_grad_batches": 2}, (1, 2)),
    "static_graph": ({"wrapper": {"static_graph": True}}, (2,)),
    "sparse": ({"model": Sparse}, (2,)),
    "manual": ({"model": partial(Net, manual=1)}, (1,)),
    "comm_hook": ({"model": Compressing, "wrapper": SMALL}, (1,)),
    "bucket_view": ({"wrapper": {"gradient_as_bucket_view": True, **SMALL}}, (1,)),
}


def fit(wrapper=None, **options):
    strategy, data = L.strategies.DDPStrategy(**wrapper or {}), partial(Data, size=16 * world_size())
    return train(data, strategy=strategy, devices=world_size(), max_epochs=2, limit_val_batches=0, **options)


def stopped(after, **options):
    return fit(callbacks=[Saver(after)], raises=Crash, **options)


def resumes():
    warnings.filterwarnings("error", "This resume is not exact")
    for options, stops in CASES.values():
        whole = fit(**options)
        for after in stops:
            assert_continues(whole, stopped(after, **options), fit(resume="saved.ckpt", **options))
    stopped(1, resume="saved.ckpt", **options)  # a resumed run hands the order on
    assert fit(resume="saved.ckpt", **options).events == whole.events[2:]


@pytest.mark.parametrize("world", [3, pytest.param(4, marks=pytest.mark.slow)])
def test_default_ddp_is_bit_exact_from_the_first_step_on(world):
    on_ranks(world, resumes)


def sparse_after_one_step():
    stopped(1, model=Sparse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(resume="saved.ckpt", model=Sparse)
    return sum("order of DDP's gradient buckets" in str(each.message) for each in caught)


def test_sparse_gradients_hide_the_order_after_the_first_step_which_warns():
    assert on_ranks(3, sparse_after_one_step) == [1, 0, 0]


def without_a_private_name():
    whole = fit()
    adapter.REDUCERS_NAMES.append("_gone_from_torch")
    first = stopped(2)
    assert first.events == whole.events[:2]  # so keeping the order does not change a fresh run
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rest = fit(resume="saved.ckpt")
    assert first.model.seen + rest.model.seen == whole.model.seen
    assert rest.events != whole.events[2:], "this model would not show the order of summation"
    assert all(map(partial(torch.allclose, atol=1e-4), rest.model.parameters(), whole.model.parameters()))
    return sum("order of DDP's gradient buckets" in str(each.message) for each in caught)


def test_without_torchs_private_names_it_trains_on_and_warns_at_the_resume():
    assert on_ranks(3, without_a_private_name) == [1, 0, 0]
