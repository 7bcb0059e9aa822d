import logging
import multiprocessing
import subprocess
from functools import partial

import pytest
import torch

from tests.support.lab import Crash, L, Net, Noisy, assert_continues, interrupted, shuffled, train, with_loader
from tests.support.matrix import crash, on_call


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
