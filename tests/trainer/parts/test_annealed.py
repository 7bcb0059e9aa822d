import math
import random
import warnings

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
        self.ramp, self.best = 0, 100.0

    def loss(self, batch):
        loss, indices = super().loss(batch)
        return loss * (self.weight + self.ramp) / 2, indices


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
    "from a whole number": (hooked(BATCH, lambda m: setattr(m, "ramp", m.ramp + 0.01)), "ramp"),
}
KEPT = {
    "computed as an epoch starts": hooked(START, compute_dropout),
    "computed in each step": hooked(BATCH, lambda m: setattr(m, "weight", math.exp(-m.global_step / 50))),
    "in cycles": hooked(BATCH, lambda m: setattr(m, "ramp", (m.global_step % 8 + 1) / 8)),
    "back to its start": hooked(BATCH, lambda m: setattr(m, "weight", 1.0 if m.global_step in (0, 11, 16) else 0.5)),
    "at random": hooked(BATCH, lambda m: setattr(m, "ramp", random.choice([0.25, 0.5, 0.75]))),
    "saved": hooked(END, halve_dropout, Saving),
    "only a record": hooked(END, lambda m: scale(m, "best", 0.5)),
    "another in validation": SharpWhenValidating,
}


@pytest.mark.parametrize("after", [11, 19, 24])
@pytest.mark.parametrize("case", LOST)
def test_a_float_that_a_resume_begins_again_is_named(case, after):
    setup = {"model": LOST[case][0], "max_epochs": 4}
    whole = train(**setup)
    interrupted(after, **setup)
    with pytest.warns(UserWarning, match=rf"not exact: training had moved self\.{LOST[case][1]} to"):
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
    with pytest.warns(UserWarning, match=r"moved self\.layers\.4\.p to 0.15, and it has begun again at 0.3\. Compute"):
        train(model=model, resume="saved.ckpt")


def test_a_value_that_the_user_chose_for_the_resume_stays_theirs():
    annealing = hooked(END, halve_dropout)
    interrupted(11, model=annealing)
    chosen = hooked("on_train_start", lambda m: setattr(m.layers[DROPOUT], "p", 0.4), annealing)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not exact")
        assert train(model=chosen, resume="saved.ckpt", max_epochs=2).model.layers[DROPOUT].p == 0.2
