"""A failure is no worse than in plain Lightning: it ends the job soon, with its own error, and spoils no checkpoint."""

import multiprocessing
import os
import signal
import time
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lsamplers.core import group
from tests.support.lab import QUIET, Crash, Data, L, Net, Noisy, Plain, Unlogged, ddp, interrupted, train, with_loader
from tests.support.matrix import crash, on_call
from tests.support.processes import Job, on_ranks


def ours_in(path):
    return torch.load(path, weights_only=False)["lsamplers"]


class Shards(IterableDataset):
    def __iter__(self):
        return iter(Noisy(0 if dist.get_rank() == 1 else 40))


def empty_stream():
    with pytest.raises(ValueError, match="stream with no batch on rank 1"):
        train(with_loader(lambda _: DataLoader(Shards(), 4)), **ddp(max_steps=50, max_epochs=-1))


def test_a_stream_that_is_empty_on_one_rank_is_an_error_that_names_it():
    on_ranks(2, empty_stream)


def without_a_group_of_our_own():
    class Unreachable(Net):
        def setup(self, stage):
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"  # the job's own group is up, and no other can connect

    sockets = []
    at = {"epoch_end": lambda _: sockets.append(len(os.listdir("/dev/fd")))}
    for data in (Plain, Data):
        train(data, partial(Unreachable, at=at), **ddp(max_epochs=1))
    with torch.inference_mode():
        gathered = group.gather(dist.get_rank()), group.from_first(dist.get_rank()), group.largest(dist.get_rank())
    return sockets[1] - sockets[0], gathered


def test_collectives_need_only_the_jobs_own_group_and_work_under_inference_mode():
    assert on_ranks(2, without_a_group_of_our_own) == [(0, ([0, 1], 0, 1))] * 2


def waits_for_a_hung_rank():
    class Hanging(Net):
        def validation_step(self, batch, batch_idx):  # it has no collective, so rank 0 waits in ours
            self.began = time.perf_counter()
            while self.global_rank and not Path("gave_up").exists():
                time.sleep(0.05)

    strategy = L.strategies.DDPStrategy(timeout=timedelta(seconds=4))
    outcome = train(model=Hanging, raises=RuntimeError, **ddp(strategy=strategy, num_sanity_val_steps=0))
    Path("gave_up").touch()
    return time.perf_counter() - outcome.model.began, str(outcome.error)


def test_our_collectives_keep_the_strategys_timeout():
    seconds, message = Job(2, waits_for_a_hung_rank).wait(40)[0]
    assert seconds < 10 and "Timed out waiting 4000ms" in message


OWN_DATA = {"use_distributed_sampler": False, "limit_val_batches": 0, "max_epochs": 1}


def outlives_its_peer():
    def die(trainer):
        if trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    model, saver = partial(Unlogged, at={"batch_end": on_call(3, die)}), L.callbacks.OnExceptionCheckpoint(".", "saved")
    train(model=model, callbacks=[saver], raises=RuntimeError, **ddp(**OWN_DATA))


def resumed_and_whole():
    return [train(model=Unlogged, resume=path, **ddp(**OWN_DATA)).events for path in ("saved.ckpt", None)]


def test_the_checkpoint_after_a_peers_death_is_exact_with_per_rank_data():
    Job(2, outlives_its_peer).wait(40, killed=True)
    assert ours_in("saved.ckpt")["inexact"] is None
    for rest, whole in on_ranks(2, resumed_and_whole):
        assert rest == whole[3:]


def fail_at_different_places():
    at = {"batch_end": on_call(3, crash)} if os.environ["RANK"] == "1" else {"batch_start": on_call(4, crash)}
    saver = L.callbacks.OnExceptionCheckpoint(".", "saved")
    train(model=partial(Unlogged, at=at), callbacks=[saver], raises=Crash, **ddp(**OWN_DATA))


def test_ranks_that_fail_after_different_collectives_do_not_wait_in_another():
    Job(2, fail_at_different_places).wait(20)
    assert ours_in("saved.ckpt")["point"]["global_step"] == 3


def stuck_on(index):
    if index == 9:
        Path(f"stuck-{os.getppid()}").touch()
        time.sleep(1000)


class StuckStream(IterableDataset):
    def __iter__(self):
        return iter(Noisy(30, stuck_on))


def with_a_stuck_worker(stream, fails):
    def until_stuck(_):
        while not Path(f"stuck-{os.getpid()}").exists():
            time.sleep(0.01)
        moments.append(time.perf_counter())
        return fails and crash(None)

    moments, dataset = [], StuckStream() if stream else Noisy(30, stuck_on)
    data = with_loader(lambda _: DataLoader(dataset, 4, num_workers=1, prefetch_factor=3))
    train(data, partial(Net, at={"step": until_stuck}), raises=Crash if fails else (), max_steps=1, limit_val_batches=0)
    return time.perf_counter() - moments[0], len(multiprocessing.active_children())


@pytest.mark.slow
def test_a_stuck_worker_delays_the_exit_no_longer_than_without_us():
    cases = list(product([False, True], repeat=2))
    outcomes = [job.wait(40)[0] for job in [Job(1, with_a_stuck_worker, *case) for case in cases]]
    for (_, fails), (seconds, left) in zip(cases, outcomes, strict=True):
        assert not left and seconds < (4 if fails else 9)  # at an orderly end, torch gives a worker 5 s


def saves_at_step_3():
    interrupted(3)


def launches(method):
    for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"):
        del os.environ[name]
    saver, strategy = L.callbacks.OnExceptionCheckpoint(".", "saved"), L.strategies.DDPStrategy(start_method=method)
    trainer = L.Trainer(strategy=strategy, devices=2, callbacks=[saver], max_epochs=3, **QUIET)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="Crash"):
        trainer.fit(Net(at={"step": crash}), datamodule=Data(), ckpt_path="saved.ckpt")


@pytest.mark.parametrize("method", ["fork", "forkserver"])  # the second pickles everything, as ddp_spawn does
def test_the_launching_process_does_not_replace_the_checkpoint_with_step_0(method):
    on_ranks(1, saves_at_step_3)
    Job(1, launches, method).wait(60)
    assert ours_in("saved.ckpt")["point"]["global_step"] == 3


def fails_with_a_large_state():
    class Large(Net):
        def __init__(self, **options):
            super().__init__(**options)
            self.register_buffer("seen_here", torch.zeros(3 * 2**20))  # more than the store takes at once

        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            self.seen_here += self.global_rank + 1

    options = ddp(strategy=L.strategies.DDPStrategy(broadcast_buffers=False))
    saver = L.callbacks.OnExceptionCheckpoint(".", "saved")
    train(model=partial(Large, at={"batch_start": on_call(3, crash)}), callbacks=[saver], raises=Crash, **options)


def test_ranks_that_fail_together_save_together_however_large_their_own_states():
    on_ranks(2, fails_with_a_large_state)
    saved = ours_in("saved.ckpt")
    assert saved["inexact"] is None and [each["seen_here"].unique().item() for each in saved["own_buffers"]] == [1, 2]


def resumes_from(*paths):
    with pytest.raises(ValueError, match=r"disagree about the checkpoint.* on rank 1.*folder that all nodes share"):
        train(resume=paths[int(os.environ["RANK"])], **ddp())


@pytest.mark.parametrize("other", [None, "saved.ckpt"])
def test_ranks_that_find_different_checkpoints_are_an_error_and_no_hang(other):
    interrupted(5)
    os.rename("saved.ckpt", "later.ckpt")
    interrupted(3)
    Job(2, resumes_from, "later.ckpt", other).wait(30)
