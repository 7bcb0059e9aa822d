import inspect
import logging
import multiprocessing
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.lab import (
    Crash,
    L,
    Net,
    Noisy,
    Plain,
    assert_continues,
    ddp,
    interrupted,
    shuffled,
    train,
    with_loader,
)
from tests.support.matrix import crash, on_call
from tests.support.processes import Job


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_early_failure_never_replaces_a_good_checkpoint(hook):
    first = interrupted(11)
    failing = type("Failing", (L.Callback,), {hook: lambda *_, **__: crash(None)})()
    train(resume="saved.ckpt", callbacks=[failing, L.callbacks.OnExceptionCheckpoint(".", "saved")], raises=Crash)
    assert torch.load("saved.ckpt", weights_only=True)["global_step"] == 11
    assert_continues(train(), first, train(resume="saved.ckpt"))


def test_weights_that_match_no_safe_point_are_marked():
    model = partial(Net, manual=1, at={"stepped": on_call(3, crash)})
    train(model=model, callbacks=[L.callbacks.OnExceptionCheckpoint(".", "saved")], raises=Crash)
    with pytest.warns(UserWarning, match="not exact.*optimizer had stepped"):
        train(model=partial(Net, manual=1), resume="saved.ckpt")


def test_hook_that_needs_a_step_gets_an_explanation(caplog):
    model = partial(Net, at={"epoch_end": lambda trainer: trainer.lightning_module.seen[-1]})
    interrupted(8, model=model)
    logging.getLogger("lightning.pytorch.lsamplers").addHandler(caplog.handler)
    train(model=model, resume="saved.ckpt", raises=IndexError)
    assert "pass over an empty one" in caplog.text


def test_a_program_that_a_worker_starts_can_be_terminated():
    def start_and_stop(_):
        child = subprocess.Popen(["sleep", "20"])
        child.terminate()
        assert child.wait(5) < 0

    assert train(with_loader(lambda d: shuffled(d, num_workers=1, worker_init_fn=start_and_stop)), max_epochs=1).epoch(
        0
    )


def test_no_worker_outlives_an_exception_in_the_loader():
    before = set(multiprocessing.active_children())
    outcome = train(with_loader(lambda _: shuffled(Noisy(30, lambda index: index == 5), num_workers=2)), raises=Crash)
    assert outcome.error.__traceback__ and set(multiprocessing.active_children()) <= before


def fails_on(rank, saves):
    moment = []

    def fail(trainer):
        moment.append(time.perf_counter())
        return trainer.global_rank == rank and crash(trainer)

    callbacks = [L.callbacks.OnExceptionCheckpoint(".", "saved")] if saves else []
    outcome = train(model=partial(Net, at={"step": on_call(3, fail)}), callbacks=callbacks, raises=Exception, **ddp())
    return type(outcome.error), time.perf_counter() - moment[0]


@pytest.mark.parametrize(("rank", "saves"), [(1, False), (1, True)])
def test_an_exception_on_any_rank_ends_the_job_with_its_own_error(rank, saves):
    errors, seconds = zip(*Job(2, fails_on, rank, saves).wait(40), strict=True)
    assert errors[rank] is Crash and max(seconds) < 10 and Path("saved.ckpt").exists() == saves


def replaced_things(trainer):
    loop = trainer.fit_loop
    parts = loop, loop.epoch_loop, loop.epoch_loop.val_loop, trainer.validate_loop, trainer._checkpoint_connector
    owners = *parts, trainer, trainer.strategy, trainer.lightning_module, loop._data_source, loop.epoch_loop._results
    methods = [
        name
        for owner in owners
        for name in vars(owner)
        if "lsamplers" in name or inspect.isfunction(getattr(type(owner), name, None))
    ]
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)]
    return list(map(type, parts)), methods, handlers


@pytest.mark.parametrize("hook", [None, "setup", "on_fit_start", "on_train_batch_end", "on_train_epoch_end"])
def test_nothing_that_was_replaced_outlives_fit(hook):
    plain = train(Plain, max_epochs=1)
    interrupted(10)
    failing = [type("Failing", (L.Callback,), {hook: lambda *_, **__: crash(None)})()] if hook else []
    trainer = train(callbacks=failing, raises=Crash if hook else (), resume="saved.ckpt").trainer
    assert replaced_things(trainer) == replaced_things(plain.trainer)
    trainer.callbacks = [each for each in trainer.callbacks if each not in failing]
    trainer.fit(type("Warm", (Net,), {"temperature": 1})(), shuffled(Noisy(8)))
    trainer.save_checkpoint("other_data.ckpt")
    assert "lsamplers" not in torch.load("other_data.ckpt")
