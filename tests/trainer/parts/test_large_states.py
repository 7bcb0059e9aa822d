"""A state that is too large to copy all the time is exact or loud, as a small one is."""

from functools import partial

import pytest
import torch
from torch import nn

from lsamplers.trainer.parts import kept
from tests.support.crashes import CRASH_WARNINGS, crashed
from tests.support.lab import L, Net, assert_continues, assert_resumes, interrupted, train
from tests.support.matrix import crash, on_call

pytestmark = CRASH_WARNINGS
LARGE = 100_000


class Decaying(L.Callback):
    def __init__(self, hook, tensors=1, size=LARGE):
        self.weights = {number: torch.ones(size) for number in range(tensors)}
        setattr(type(self), hook, Decaying.decay)

    def decay(self, trainer, module, *_):
        for weights in self.weights.values():
            weights.data.mul_(0.9)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.average += self.weights[0][0]

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def with_callback(*arguments, **options):
    class Model(Net):
        def configure_callbacks(self):
            return type("Callback", (Decaying,), {})(*arguments, **options)

    return Model


def test_a_start_hooks_change_to_a_large_tensor_is_undone():
    assert_resumes((11,), model=with_callback("on_train_epoch_start"))


def test_beyond_the_limit_for_a_copy_it_warns(monkeypatch):
    monkeypatch.setattr(kept, "MOST_VALUES", LARGE - 1)
    interrupted(11, model=(model := with_callback("on_train_epoch_start")))
    with pytest.warns(UserWarning, match="not exact.*large state of the callback Callback"):
        train(model=model, resume="saved.ckpt")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.ones(LARGE)

    def get_extra_state(self):
        return self.weights

    def set_extra_state(self, state):
        self.weights = state


class Holding(Net):
    """A large tensor in an entry of its own, and one in a layer's extra state."""

    def __init__(self, **options):
        super().__init__(**options)
        self.own, self.layer = torch.ones(LARGE), Layer()

    def on_train_epoch_end(self):
        self.own *= 0.9
        self.layer.weights *= 0.8
        self.visit("epoch_end")

    def loss(self, batch):
        loss, indices = super().loss(batch)
        return loss * self.own[0] * self.layer.weights[0], indices

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.own

    def on_load_checkpoint(self, checkpoint):
        self.own = checkpoint["own"]


@pytest.mark.parametrize("model", [Holding, with_callback("on_train_epoch_end")])
def test_a_stop_inside_an_epoch_leaves_out_what_its_end_did_to_a_large_tensor(model):
    whole, first = train(model=model), train(model=model, max_steps=5)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(whole, first, train(model=model, resume="saved.ckpt"))


def test_a_failure_after_such_a_change_marks_the_checkpoint():
    crashed(model=partial(Holding, at={"epoch_end": crash}))
    assert "large state" in torch.load("saved.ckpt")["lsamplers"]["inexact"]


@pytest.mark.parametrize("size", [{}, {"tensors": 300, "size": 2}], ids=["wide", "deep"])
@pytest.mark.parametrize(("call", "is_marked"), [(5, False), (7, True), (17, False), (23, True)])
def test_a_large_state_that_changed_inside_a_window_marks_the_checkpoint(size, call, is_marked):
    model = with_callback("on_train_batch_end", **size)
    crashed(model=partial(model, at={"step": on_call(call, crash)}), accumulate_grad_batches=4)
    assert bool(torch.load("saved.ckpt")["lsamplers"]["inexact"]) == is_marked


@pytest.mark.parametrize("tensors", [1, 300])
def test_so_does_a_write_to_a_few_of_its_rows(tensors):
    class Bank(Decaying):
        def on_train_batch_end(self, *_):
            self.weights[0][17] += 1

    def model():
        return type("Model", (Net,), {"configure_callbacks": lambda _: Bank("unused", tensors)})()

    interrupted(3, model=model, accumulate_grad_batches=2)
    assert "large state of the callback Bank" in torch.load("saved.ckpt")["lsamplers"]["inexact"]


def test_a_counter_beside_a_large_constant_is_rewound_inside_a_window():
    class Counting(L.Callback):
        def __init__(self):
            self.state = {"count": 0, "constant": torch.ones(LARGE)}

        def on_train_batch_start(self, trainer, module, *_):
            self.state["count"] += 1
            module.average += self.state["count"]

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    assert_resumes(
        (6,), model=type("Model", (Net,), {"configure_callbacks": lambda _: Counting()}), accumulate_grad_batches=4
    )


class WithTeacher(Net):
    def __init__(self, rate, **options):
        super().__init__(**options)
        self.teacher, self.rate = nn.Linear(8, 1).requires_grad_(False), rate

    def on_train_batch_end(self, *_):
        self.teacher.weight.data.lerp_(self.layers[-1].weight.data, self.rate)

    def configure_optimizers(self):
        return torch.optim.SGD(self.layers.parameters(), 0.01)


@pytest.mark.parametrize("rate", [0, 0.1])
def test_a_teacher_that_moved_through_data_inside_a_window_marks_the_checkpoint(rate):
    interrupted(6, model=partial(WithTeacher, rate), accumulate_grad_batches=4)
    assert bool(torch.load("saved.ckpt")["lsamplers"]["inexact"]) == bool(rate)
