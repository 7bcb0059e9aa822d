"""Real signals, which a rank sends to itself or its process group at a chosen place."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import signal_handling

from tests.support.lab import (
    Crash,
    Data,
    L,
    Net,
    Noisy,
    Saver,
    Unlogged,
    assert_continues,
    ddp,
    shuffled,
    train,
    with_loader,
)
from tests.support.matrix import on_call
from tests.support.processes import Job, on_ranks, pretend_slurm, terminate, world_size


def saver(name="saved"):
    return L.callbacks.OnExceptionCheckpoint(".", name)


class Stream(IterableDataset):
    def __init__(self, size, on_read=None):
        self.items = Noisy(size, on_read)

    def __iter__(self):
        return iter(self.items)


class Validating(Data):
    def val_dataloader(self):
        return self.validation


VALIDATIONS = {
    "sanity check": (Noisy(96), {"num_sanity_val_steps": -1}),
    "indexed": (Noisy(96), {}),
    "stream": (Stream(48), {}),
    "inside a window": (Noisy(96), {"accumulate_grad_batches": 2}),
}


def signalled_in_validations(rank):
    waited = {}
    for name, (dataset, options) in VALIDATIONS.items():
        data, batches = partial(Validating, validation=DataLoader(dataset, 4)), []
        options = {"num_sanity_val_steps": 0, "val_check_interval": 3, "max_epochs": 1, **options}

        def visit(_, batches=batches):
            batches.append(None)
            if len(batches) == 1:
                terminate(rank)

        model = partial(Net, at={"validation": visit})
        first = train(data, model, callbacks=[saver(name)], raises=SystemExit, **ddp(**options))
        waited[name] = len(batches)
        if name == "sanity check":
            assert not first.model.seen and not Path(f"{name}.ckpt").exists()
        else:
            whole, rest = (train(data, resume=path, **ddp(**options)) for path in (None, f"{name}.ckpt"))
            assert_continues(whole, first, rest)
    return waited


def test_a_signal_waits_for_few_of_twelve_validation_batches():
    first, second = on_ranks(2, signalled_in_validations, 1)
    assert first == second and max(first.values()) <= 3


def signalled_in_a_replay():
    def fit(stream, **options):
        return train(with_loader(lambda _: DataLoader(stream, 4)), **ddp(max_epochs=1, limit_val_batches=0, **options))

    whole, first = fit(Stream(120)), fit(Stream(120), callbacks=[Saver(25)], raises=Crash)
    stream = Stream(120, lambda index: index == 8 and terminate(1))
    assert not fit(stream, resume="saved.ckpt", callbacks=[saver()], raises=SystemExit).model.seen
    assert_continues(whole, first, fit(Stream(120), resume="saved.ckpt"))
    return len(stream.items.read)


def test_a_signal_does_not_wait_for_a_replay():
    assert max(on_ranks(2, signalled_in_a_replay)) <= 8 + 3 * 4


def signalled_in_each_step():
    further = []
    for step in range(1, 9):  # the last of an epoch and of the run among them
        model = partial(Net, at={"step": on_call(step, partial(terminate, 1))})
        further.append(len(train(model=model, raises=SystemExit, **ddp(max_epochs=2)).model.seen) - step)
    return further


def test_a_signal_takes_at_most_one_further_step_on_several_ranks():
    first, second = on_ranks(2, signalled_in_each_step)
    assert first == second and set(first) <= {0, 1}


def signalled_at_the_end(number):
    class Exporting(Net):
        def on_train_end(self):
            if self.global_rank == 1:
                os.kill(os.getpid(), number)

    return type(train(model=Exporting, raises=SystemExit, **ddp(max_epochs=1)).error).__name__


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, "SystemExit"), (signal.SIGTERM, "SIGTERMException")])
def test_a_signal_in_on_train_end_is_not_dropped(number, error):
    assert on_ranks(2, signalled_at_the_end, number) == [error] * 2


def requeued_with_a_late_copy():
    class Late(Net):
        def on_save_checkpoint(self, checkpoint):
            if self.global_rank == 1 and not Path("late").exists():
                Path("late").touch()
                os.kill(os.getpid(), signal.SIGUSR1)

    pretend_slurm()
    early = on_call(2, lambda trainer: trainer.is_global_zero and os.kill(os.getpid(), signal.SIGUSR1))
    train(model=partial(Late, at={"step": early}), **ddp())


def test_a_requeue_signal_that_reaches_the_ranks_at_different_times_requeues_once():
    on_ranks(2, requeued_with_a_late_copy)
    assert Path("late").exists() and Path("requeued").read_text() == "requeue 7\n"
    assert [path.name for path in Path().glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]


def signalled_with_all_workers(number, context):
    def signal_group(_):
        os.killpg(os.getpid(), number)
        time.sleep(0.5)  # for a worker to die, or to save

    if number == signal.SIGUSR1:
        pretend_slurm()
    options = {"num_workers": 1, "multiprocessing_context": context}
    validation = DataLoader(Noisy(8), 4, persistent_workers=True, **options)
    data = partial(Validating, lambda module: shuffled(module.dataset, **options), 60, validation=validation)
    model, raises = partial(Net, at={"step": on_call(2, signal_group)}), SystemExit if number == signal.SIGTERM else ()
    train(data, model, callbacks=[saver()], raises=raises, max_epochs=1, accumulate_grad_batches=8)


@pytest.mark.parametrize(
    ("number", "context", "name"),
    [
        (signal.SIGTERM, "fork", "saved"),
        (signal.SIGUSR1, "fork", "hpc_ckpt_1"),
        (signal.SIGTERM, "forkserver", "saved"),
    ],
)
def test_workers_outlast_a_signal_to_the_whole_group_and_never_save(number, context, name):
    Job(1, signalled_with_all_workers, number, context).wait(60)
    saved = {path.stem: torch.load(path, weights_only=False) for path in Path().glob("*.ckpt")}
    assert list(saved) == [name] and saved[name]["global_step"] == 1 and saved[name]["lsamplers"]["inexact"] is None


def signalled_as_workers_start():
    def set_then_signal(set_handlers=signal_handling._set_worker_signal_handlers):
        set_handlers()  # torch's, which end the worker, and come before any worker_init_fn
        os.kill(os.getpid(), signal.SIGTERM)

    signal_handling._set_worker_signal_handlers = set_then_signal
    validation = DataLoader(Noisy(8), 4, num_workers=1)
    data = partial(Validating, lambda module: shuffled(module.dataset, num_workers=1), validation=validation)
    return sorted(train(data, max_epochs=1).epoch(0)), signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_a_worker_outlasts_a_signal_that_comes_as_it_starts():
    assert on_ranks(1, signalled_as_workers_start) == [(list(range(30)), set())]


def fails_with_a_requeue_waiting(failing):
    def step(trainer):
        if (batch := trainer.fit_loop.epoch_loop.batch_idx) == 4:
            os.kill(os.getpid(), signal.SIGUSR1)
        elif batch == 5 and trainer.global_rank in failing:
            raise Crash

    options = {"accumulate_grad_batches": 2, "max_epochs": 1}
    setup = {"data": partial(Data, size=64), "model": Unlogged, **options}
    whole = train(**ddp(**setup))
    pretend_slurm()
    first = train(raises=Exception, **ddp(**{**setup, "model": partial(Unlogged, at={"step": step})}))
    if len(failing) == world_size():
        torch.distributed.barrier()
        first.saved_after.append(len(first.events))  # rank 0 saves alone
        assert_continues(whole, first, train(resume="hpc_ckpt_1.ckpt", **ddp(**setup)))


@pytest.mark.parametrize(("world", "failing"), [(1, [0]), (2, [0, 1]), (2, [1])], ids=str)
def test_a_requeue_signal_that_still_waits_is_not_lost_to_an_exception(world, failing):
    on_ranks(world, fails_with_a_requeue_waiting, failing)
    assert Path("requeued").read_text() == "requeue 7\n"
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] == 2
