import math
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.lab import Crash, Net, assert_continues, interrupted, train
from tests.support.matrix import CrashAfterSaving

DROPOUT = -2


class Weighted(Net):
    weight = 1.0

    def __init__(self):
        super().__init__()
        self.ramp, self.best, self.total, self.count, self._decay = 0, 100.0, 0.0, 0, 1.0
        self.hparams.gain = 1.0

    decay = property(lambda self: self._decay)

    def loss(self, batch):
        loss, indices = super().loss(batch)
        self.total = self.total + len(
            indices,
        )
        self.log("total", self.total / 2, batch_size=1)
        return loss * (self.weight + self.ramp) * self.decay * self.hparams.gain / 2, indices


def hooked(hook, change, base=Weighted):
    def method(self, *arguments):
        getattr(base, hook)(self, *arguments)
        change(self)

    return type("Model", (base,), {hook: method})


def scale(owner, name, factor):
    setattr(owner, name, getattr(owner, name) * factor)


def halve_dropout(model):
    scale(model.layers[DROPOUT], "p", 0.5)


def compute_dropout(model):
    model.layers[DROPOUT].p = 0.3 / (1 + model.current_epoch)


def warm_up(model):
    model.ramp = model.count / 100
    model.count += 1


def average_with_a_computed_momentum(model):
    model.momentum = 1 - 1 / (2 + model.global_step)
    model.average *= model.momentum


class NotesLowest(Weighted):
    lowest = math.inf

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx < self.lowest:
            self.lowest = float(batch_idx)


def replace_dropout(model):
    model.layers[DROPOUT] = nn.Dropout(model.layers[DROPOUT].p / 2)


class Saving(Weighted):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["p"] = self.layers[DROPOUT].p

    def on_load_checkpoint(self, checkpoint):
        self.layers[DROPOUT].p = checkpoint["p"]


class Sharp(nn.Module):
    sharpness = 1.0

    def train(self, mode=True):
        self.sharpness = 1.0 if mode else 2.0
        return super().train(mode)

    def forward(self, x):
        return x * self.sharpness


class SharpWhenValidating(Weighted):
    def __init__(self):
        super().__init__()
        self.layers.insert(1, Sharp())

    def on_validation_model_train(self):
        self.train()


START, END, BATCH = "on_train_epoch_start", "on_train_epoch_end", "on_train_batch_start"
LOST = {
    "as an epoch starts": (hooked(START, halve_dropout), r"layers\.4\.p"),
    "as an epoch ends": (hooked(END, halve_dropout), r"layers\.4\.p"),
    "in each step": (hooked(BATCH, lambda m: scale(m.layers[2], "momentum", 0.9)), r"layers\.2\.momentum"),
    "from the class": (hooked(END, lambda m: scale(m, "weight", np.exp(-0.1))), "weight"),
    "from a count": (hooked(BATCH, warm_up), "ramp"),
    "ever faster": (hooked(BATCH, lambda m: scale(m, "weight", np.float32(0.999**m.global_step))), "weight"),
    "behind a property": (hooked(END, lambda m: scale(m, "_decay", 0.9)), "_decay"),
    "in hparams": (hooked(END, lambda m: scale(m.hparams, "gain", 0.9)), r"hparams\.gain"),
    "in a new layer": (hooked(END, replace_dropout), r"layers\.4\.p"),
    "from a whole number": (hooked(BATCH, lambda m: setattr(m, "ramp", m.ramp + 0.01)), "ramp"),
}
KEPT = {
    "computed as an epoch starts": hooked(START, compute_dropout),
    "computed in each step": hooked(BATCH, lambda m: setattr(m, "weight", math.exp(-m.global_step / 50))),
    "in cycles": hooked(BATCH, lambda m: setattr(m, "ramp", (m.global_step % 8 + 1) / 8)),
    "after the step": hooked("on_train_batch_end", average_with_a_computed_momentum),
    "at random": hooked(BATCH, lambda m: setattr(m, "ramp", random.choice([0.25, 0.5, 0.75]))),
    "saved": hooked(END, halve_dropout, Saving),
    "the lowest so far": NotesLowest,
    "only a record": hooked(END, lambda m: scale(m, "best", 0.5)),
    "another in validation": SharpWhenValidating,
}


@pytest.mark.parametrize("after", [11, 19, 24])
@pytest.mark.parametrize("case", LOST)
def test_a_float_that_a_resume_begins_again_is_named(case, after):
    setup = {"model": LOST[case][0], "max_epochs": 4}
    whole = train(**setup)
    interrupted(after, **setup)
    with pytest.warns(UserWarning, match=rf"not exact: training had taken self\.{LOST[case][1]} to"):
        rest = train(resume="saved.ckpt", **setup)
    assert not all(map(torch.equal, whole.model.state_dict().values(), rest.model.state_dict().values()))


@pytest.mark.filterwarnings("error:.*not exact")
@pytest.mark.parametrize("case", KEPT)
def test_one_that_comes_back_or_steers_nothing_is_not(case):
    whole = train(model=KEPT[case])
    for after in (11, 16):
        first = interrupted(after, model=KEPT[case])
        assert_continues(whole, first, train(model=KEPT[case], resume="saved.ckpt"))
    first = train(model=KEPT[case], callbacks=[CrashAfterSaving(2, save_on_train_epoch_end=False)], raises=Crash)
    assert_continues(whole, first, train(model=KEPT[case], resume="saved.ckpt"))


def test_one_that_is_computed_too_late_for_the_resumed_epoch_is_named():
    model = hooked(END, compute_dropout)
    interrupted(19, model=model)
    with pytest.warns(UserWarning, match=r"taken self\.layers\.4\.p to 0.15, and it is back at 0.3\. Unless"):
        train(model=model, resume="saved.ckpt")


def test_a_value_that_the_user_chose_for_the_resume_stays_theirs():
    annealing = hooked(END, halve_dropout)
    interrupted(11, model=annealing)
    chosen = hooked("on_train_start", lambda m: setattr(m.layers[DROPOUT], "p", 0.4), annealing)
    with pytest.warns(UserWarning, match="not exact"):
        assert train(model=chosen, resume="saved.ckpt", max_epochs=2).model.layers[DROPOUT].p == 0.2


def test_a_float_that_becomes_an_activation_is_not_held():
    alive = weakref.WeakSet()

    class Leaky(nn.Module):
        potential = 0.0

        def forward(self, x):
            self.potential = x + 0 * torch.as_tensor(self.potential).detach().mean()
            alive.add(self.potential)
            return self.potential

    model = Weighted()
    model.layers.insert(1, Leaky())
    assert train(model=lambda: model).trainer.global_step == 24 and len(alive) == 1
