"""Sharded strategies and a GradScaler on CPU ranks. Each rank compares its own shard of the weights after each step."""

import os
import signal
import time
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.lab import Crash, Data, L, Net, Saver, assert_continues, ddp, train
from tests.support.matrix import crash, on_call
from tests.support.processes import Job, on_ranks, pretend_slurm, terminate, world_size
from tests.support.sharding import needs_fully_shard, parallelize


class Wide(Net):
    def __init__(self, **options):
        super().__init__(**options)
        noisy = nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Dropout(0.3))  # each rank has its own statistics
        self.layers = nn.Sequential(noisy, nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2), nn.Linear(2, 1))

    def on_train_batch_end(self, *_):
        self.visit("batch_end")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Parallel(Wide):
    def __init__(self, **options):
        super().__init__(**options)
        self.layers[-1].requires_grad_(False)  # no rank would reduce its gradients

    def configure_model(self):
        parallelize(self.layers, self.device_mesh, "1", "3")

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers[:-1].parameters(), 0.01)


def model_parallel(sharded, at=None, **options):
    strategy = L.strategies.ModelParallelStrategy(2, world_size() // 2, save_distributed_checkpoint=sharded)
    return fit(partial(Parallel, at=at), strategy, **options)


class FsdpOnCpu(L.strategies.FSDPStrategy):
    """Lightning asks for a GPU only to name the device."""

    def _setup_model(self, model):
        return torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def fsdp(sharded, at=None, **options):
    connector = L.trainer.connectors.accelerator_connector._AcceleratorConnector
    connector._check_strategy_and_fallback = lambda _: None  # it refuses FSDP without a GPU
    # Offloading from the CPU to the CPU makes no copy, and torch then frees or overwrites what it has gathered.
    for config in (torch.distributed.fsdp.FullStateDictConfig, torch.distributed.fsdp.FullOptimStateDictConfig):
        config.offload_to_cpu = property(lambda _: False, lambda *_: None)
    strategy = FsdpOnCpu(state_dict_type="sharded" if sharded else "full")
    return fit(partial(Wide, at=at), strategy, **options)


def fit(model, strategy, **options):
    return train(partial(Data, size=32), model, **ddp(strategy=strategy, max_epochs=2, **options))


def resumes(run, *kinds):
    warnings.filterwarnings("error", "This resume is not exact")
    whole = run(False, accumulate_grad_batches=2)
    for sharded in kinds:
        path = f"saved-{sharded}"
        options = {"sharded": sharded, "accumulate_grad_batches": 2}
        first = run(callbacks=[Saver(3, f"{path}.ckpt")], raises=Crash, **options)  # inside a window
        assert_continues(whole, first, run(resume=f"{path}.ckpt", **options))
        saver, at = (
            L.callbacks.OnExceptionCheckpoint(".", f"{path}-signal"),
            {"step": on_call(5, partial(terminate, 1))},
        )
        first = run(at=at, callbacks=[saver], raises=SystemExit, **options)
        assert_continues(whole, first, run(resume=saver.ckpt_path, **options))
    assert len({str(event.weights) for event in whole.events}) > 4
    return whole.epoch(0)


@pytest.mark.parametrize("run", [fsdp, pytest.param(model_parallel, marks=needs_fully_shard)])
@pytest.mark.slow
def test_full_and_sharded_checkpoints_resume_exactly(run):
    first, second = on_ranks(2, resumes, run, False, True)
    assert sorted(first + second) == list(range(32))


@needs_fully_shard
@pytest.mark.slow
def test_tensor_parallel_groups_share_their_batches_and_resume_exactly():
    ranks = on_ranks(4, resumes, model_parallel, True)
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3] and sorted(ranks[0] + ranks[2]) == list(range(32))


def fails_alone():
    moments = []

    def fail(trainer):
        moments.append(time.perf_counter())
        return trainer.is_global_zero and crash(trainer)

    saver = L.callbacks.OnExceptionCheckpoint(".", "saved")
    outcome = model_parallel(True, {"batch_start": on_call(3, fail)}, callbacks=[saver], raises=Exception)
    return type(outcome.error), time.perf_counter() - moments[0]


@needs_fully_shard
def test_a_rank_that_fails_alone_does_not_wait_for_a_sharded_save():
    errors, seconds = zip(*Job(2, fails_alone).wait(40), strict=True)
    assert errors[0] is Crash and max(seconds) < 10 and not Path("saved.ckpt").exists()


def with_a_scaler():
    def run(**options):
        # It grows until the gradients overflow, so that steps are skipped on both sides of the checkpoint.
        precision = L.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**14, 4, 0.5, 2))
        at = {"batch_end": lambda _: scales.append(precision.scaler.get_scale())}
        return train(model=partial(Net, at=at), plugins=[precision], **ddp(**options))

    warnings.filterwarnings("error", "This resume is not exact")
    scales = []
    whole, expected = run(), scales.copy()
    for after in (3, 6):
        first = run(callbacks=[Saver(after)], raises=Crash)
        scales.clear()
        assert_continues(whole, first, run(resume="saved.ckpt"))
        assert scales == expected[after:]
    return expected


def test_a_grad_scaler_resumes_exactly():
    scales, _ = on_ranks(2, with_a_scaler)
    assert scales[6:] not in (sorted(scales[6:]), sorted(scales[6:], reverse=True))


def stopped_before_a_step(run):
    pretend_slurm()
    requeue = on_call(1, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
    saver = L.callbacks.OnExceptionCheckpoint(".", "saved")
    run(False, {"validation": requeue, "batch_start": crash}, callbacks=[saver], raises=Crash)


@pytest.mark.parametrize("run", [fsdp, pytest.param(model_parallel, marks=needs_fully_shard)])
def test_an_interruption_before_the_first_step_leaves_no_checkpoint_to_stumble_over(run):
    on_ranks(2, stopped_before_a_step, run)
    assert Path("requeued").exists() and not list(Path().glob("*.ckpt"))


def with_an_optimizer_that_begins_late():
    class Late(Parallel):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step < 3:  # as a GradScaler skips its first steps
                optimizer.zero_grad()

    def run(at=None, **options):
        return fit(partial(Late, at=at), L.strategies.ModelParallelStrategy(2, 1), **options)

    saver = L.callbacks.OnExceptionCheckpoint(".", "saved")
    whole, first = run(), run({"step": on_call(1, partial(terminate, 1))}, callbacks=[saver], raises=SystemExit)
    assert_continues(whole, first, run(resume="saved.ckpt"))


@needs_fully_shard
def test_the_empty_step_that_saving_makes_an_optimizer_take_does_not_count():
    on_ranks(2, with_an_optimizer_that_begins_late)
