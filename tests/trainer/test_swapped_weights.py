"""An average of the weights that stands in for them during validation, or replaces them when training ends."""

import os
import signal
from functools import partial

import pytest
import torch

from lsamplers.trainer.parts.model import parameters
from tests.support.averages import Averaging, OwnAverage
from tests.support.lab import Crash, L, Net, assert_continues, train
from tests.support.matrix import checkpointed, crash, on_call, on_exception

pytestmark = pytest.mark.filterwarnings("error:.*not exact")
stock = pytest.mark.skipif(not hasattr(L.callbacks, "EMAWeightAveraging"), reason="from Lightning 2.6 on")


def ema():
    return L.callbacks.EMAWeightAveraging(decay=0.8)


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def interrupted_in_validation(model, callbacks, action):
    origin = on_exception((Crash, SystemExit), validation=on_call(5, action))
    callbacks = [*callbacks, *origin["callbacks"]]
    return train(model=partial(model, at=origin["at"]), callbacks=callbacks, raises=origin["raises"])


@pytest.mark.parametrize(
    ("model", "callbacks", "action"),
    [
        (Averaging, list, crash),
        (Averaging, list, terminate),
        (Net, lambda: [OwnAverage()], terminate),
        pytest.param(Net, lambda: [ema()], crash, marks=stock),
        pytest.param(Net, lambda: [ema()], terminate, marks=stock),
    ],
)
def test_interruption_inside_a_validation_resumes_with_the_live_weights(model, callbacks, action):
    whole, first = train(model=model, callbacks=callbacks()), interrupted_in_validation(model, callbacks(), action)
    rest = train(model=model, callbacks=callbacks(), resume="saved.ckpt")
    assert rest.model.seen == whole.model.seen[len(first.model.seen) :]
    assert all(map(torch.equal, rest.model.parameters(), whole.model.parameters()))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_checkpoint_at_validation_end_holds_the_average_and_resumes_with_the_live_weights(accumulation):
    setup = {"model": Averaging, "val_check_interval": 3, "accumulate_grad_batches": accumulation}
    first = train(**setup, **checkpointed(3, save_on_train_epoch_end=False))
    assert torch.equal(torch.load("saved.ckpt")["state_dict"]["layers.0.weight"], first.model.layers[0].weight)
    assert_continues(train(**setup), first, train(resume="saved.ckpt", **setup))


def test_swap_that_cannot_be_undone_is_marked(monkeypatch):
    interrupted_in_validation(Net, [OwnAverage()], crash)
    assert "swapped" in torch.load("saved.ckpt")["lsamplers"]["inexact"]
    os.remove("saved.ckpt")
    monkeypatch.setattr(parameters, "MOST_PARAMETERS", 0)
    interrupted_in_validation(Averaging, [], crash)
    assert "swapped" in torch.load("saved.ckpt")["lsamplers"]["inexact"]


@stock
@pytest.mark.parametrize("limit", [{"max_steps": 6}, {"max_steps": 8}, {"max_epochs": 2}])
def test_checkpoint_after_fit_trains_on_from_the_live_weights_or_stays_averaged(limit):
    first = train(callbacks=[ema()], **limit)
    first.trainer.save_checkpoint("saved.ckpt")
    finished = train(callbacks=[ema()], resume="saved.ckpt", **limit)
    assert all(map(torch.equal, finished.model.parameters(), first.model.parameters()))
    finished.trainer.save_checkpoint("again.ckpt")
    for path in ("saved.ckpt", "again.ckpt"):
        assert_continues(train(callbacks=[ema()]), first, train(callbacks=[ema()], resume=path))


def without_batch_norm():
    model = Net()
    model.layers[2] = torch.nn.Identity()
    return model


def swa():
    return L.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)


@pytest.mark.parametrize(
    ("model", "average"), [pytest.param(Net, ema, marks=stock), (without_batch_norm, swa), (Net, swa)]
)
def test_finished_run_resumed_from_its_last_checkpoint_ends_averaged_too(model, average):
    last = L.callbacks.ModelCheckpoint(".", "saved", enable_version_counter=False)
    whole, rest = (
        train(model=model, callbacks=[average(), last]),
        train(model=model, callbacks=[average()], resume="saved.ckpt"),
    )
    assert all(map(torch.equal, rest.model.parameters(), whole.model.parameters()))


@pytest.mark.parametrize("average", [pytest.param(ema, marks=stock), swa])
def test_a_callback_that_has_averaged_nothing_leaves_a_finished_run_alone(average):
    whole = train(model=without_batch_norm)
    whole.trainer.save_checkpoint("saved.ckpt")
    rest = train(model=without_batch_norm, callbacks=[average()], resume="saved.ckpt")
    assert all(map(torch.equal, rest.model.parameters(), whole.model.parameters()))


def test_odd_parameters_are_watched_too():
    def model():
        made = Averaging()
        made.odd = torch.nn.ParameterList([torch.ones(1, 3)[:, 0], torch.empty(0), torch.tensor(float("nan"))])
        return made

    train(model=model, val_check_interval=3, **checkpointed(save_on_train_epoch_end=False))
    assert torch.load("saved.ckpt")["lsamplers"]["tensors"].keys() == {"layers.0.weight", "mean_weight"}
