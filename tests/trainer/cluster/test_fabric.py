"""`setup_loader` in a loop of the user's own."""

import warnings
from functools import partial
from itertools import islice

import pytest
import torch
from lightning.fabric import Fabric, strategies
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader

from lsamplers import ResumableLoader, setup_loader
from tests.support.lab import Noisy, shuffled
from tests.support.loaders import OwnStream
from tests.support.processes import on_ranks, world_size
from tests.support.sharding import needs_fully_shard, parallelize, whole_weights


def loop(strategy, make, save_at=None, resume=False, prepare=lambda net: net):
    """Returns the batches and the weights."""
    fabric = Fabric(accelerator="cpu", devices=world_size(), strategy=strategy)
    fabric.launch()
    torch.manual_seed(int(resume))
    net = fabric.setup_module(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2), nn.Dropout(0.3)))
    optimizer = fabric.setup_optimizers(torch.optim.Adam(net.parameters(), 0.01))
    loader, seen = setup_loader(fabric, make()), []
    state = {"net": prepare(net), "optimizer": optimizer, "loader": loader}
    if resume:
        fabric.load("saved", state)
        assert state["loader"] is loader
    while loader.epoch < 2:
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward((net(batch["x"]) - batch["index"][:, None] % 3).square().mean())
            optimizer.step()
            seen.append(batch["index"].tolist())
            if len(seen) == save_at:
                fabric.save("saved", state)
    return seen, whole_weights(net)


def resumed_exactly(strategy, make, **options):
    warnings.filterwarnings("error", "This resume is not exact")
    for steps in (1, 2, 7):
        seen, weights = loop(strategy(), make, save_at=steps, **options)
        assert loop(strategy(), make, resume=True, **options) == (seen[steps:], weights)
    return [index for batch in seen[: len(seen) // 2] for index in batch]


def under_ddp():
    loaders = (
        lambda: shuffled(Noisy(40)),
        lambda: ResumableLoader(Noisy(40), 4, shuffle=True),
        lambda: DataLoader(OwnStream(), 4),
    )
    return [resumed_exactly(lambda: "ddp", make) for make in loaders]


def test_loaders_and_a_stream_resume_on_two_ranks():
    plain, ours, streams = zip(*on_ranks(2, under_ddp), strict=True)
    assert sorted(plain[0] + plain[1]) == sorted(ours[0] + ours[1]) == list(range(40))
    assert streams == (list(range(20)), list(range(100, 120)))


def compressing(net):
    net._forward_module.register_comm_hook(None, fp16_compress_hook)
    return net


def in_default_buckets():
    def make():
        return shuffled(Noisy(60))

    for prepare in (lambda net: net, compressing):
        resumed_exactly(lambda: "ddp", make, prepare=prepare)
    said = []
    for kwargs in ({}, {"find_unused_parameters": True}):
        loop(strategies.DDPStrategy(**kwargs), make, save_at=2, prepare=lambda net: net.module)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loop(strategies.DDPStrategy(**kwargs), make, resume=True, prepare=lambda net: net.module)
        said.append(sum("not exact: the order of DDP's gradient buckets" in str(each.message) for each in caught))
    return said


def beside_a_teacher(wraps_student, **options):
    fabric = Fabric(accelerator="cpu", devices=world_size(), strategy=strategies.DDPStrategy(**options))
    fabric.launch()
    teacher, student = (fabric.setup_module(nn.Linear(4, 1)) for _ in "ab")
    optimizer = fabric.setup_optimizers(torch.optim.SGD(student.parameters(), 0.1))
    loader = setup_loader(fabric, shuffled(Noisy(36)))
    for batch in loader:
        fabric.backward(student(batch["x"]).sum())
    state = {"teacher": teacher, "student": student if wraps_student else student.module}
    fabric.save("saved", state := {**state, "optimizer": optimizer, "loader": loader})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fabric.load("saved", state)
    return sum("not exact" in str(each.message) for each in caught)


def two_models():
    return beside_a_teacher(False), beside_a_teacher(True, static_graph=True)


def test_a_model_that_is_never_trained_neither_hides_that_warning_nor_causes_it():
    assert on_ranks(3, two_models)[0] == (1, 0)


def test_default_ddp_is_bit_exact_on_three_ranks_and_warns_if_the_state_lacks_the_wrapped_model():
    assert on_ranks(3, in_default_buckets) == [[1, 0], [0, 0], [0, 0]]


def sharded(stream):
    def strategy():
        return strategies.ModelParallelStrategy(partial(parallelize, first="0", last="2"), 2, world_size() // 2)

    return resumed_exactly(strategy, lambda: DataLoader(OwnStream(), 4) if stream else shuffled(Noisy(40)))


@needs_fully_shard
def test_a_sharded_checkpoint_keeps_each_ranks_stream():
    assert on_ranks(2, sharded, True) == [list(range(20)), list(range(100, 120))]


@needs_fully_shard
def test_a_tensor_parallel_group_shares_its_batches_and_resumes_from_a_sharded_checkpoint():
    ranks = on_ranks(4, sharded, False)
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3] and sorted(ranks[0] + ranks[2]) == list(range(40))


def test_a_checkpoint_without_the_loader_warns():
    fabric = Fabric(accelerator="cpu")
    loader = setup_loader(fabric, shuffled(Noisy(8)))
    fabric.save("saved", {"step": 1})
    with pytest.warns(UserWarning, match="has no entry 'loader'"):
        fabric.load("saved", {"step": 0, "loader": loader}, strict=False)


def test_a_look_at_the_first_batch_costs_none_and_a_loop_that_goes_on_says_so():
    fabric = Fabric(accelerator="cpu")
    first, second = (setup_loader(fabric, DataLoader(range(10), 2)) for _ in "ab")
    next(iter(first))
    assert [batch.tolist() for batch in islice(first, 2)] == [[0, 1], [2, 3]]
    fabric.save("saved", {"loader": first})
    next(iter(second))
    fabric.load("saved", {"loader": second})
    assert [batch.tolist() for batch in second] == [[4, 5], [6, 7], [8, 9]]
    fabric.load("saved", {"loader": second})
    next(iter(second))
    with pytest.warns(UserWarning, match="not exact: the first loop after the load"):
        next(iter(second))
    with pytest.warns(UserWarning, match="goes on where the last one was left"):
        assert next(iter(first)).tolist() == [4, 5]


def test_a_nested_loader_is_refused_before_anything_is_written(tmp_path):
    fabric = Fabric(accelerator="cpu")
    state = {"loaders": {"a": setup_loader(fabric, shuffled(Noisy(8)))}}
    with pytest.raises(ValueError, match="inside a dict or list"):
        fabric.save("saved", state)
    assert not (tmp_path / "saved").exists()


def warnings_after_other_data():
    loop("ddp", lambda: shuffled(Noisy(40)), save_at=2)
    with warnings.catch_warnings(record=True) as caught:
        loop("ddp", lambda: shuffled(Noisy(40, noise=False)), resume=True)
    return sum("a batch that was read again" in str(each.message) for each in caught)


def test_the_first_of_several_ranks_has_a_witness():
    assert on_ranks(2, warnings_after_other_data) == [1, 0]
