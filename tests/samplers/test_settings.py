import pickle

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import lsamplers as ls
from tests.support.plain_loops import stored


class Staged(ls.ResumableSampler):
    def __init__(self, size, stages):
        self.stages = stages
        super().__init__(size)

    def order(self, epoch, positions):
        return positions


def load(saved, present):
    sampler, target = Staged(9, saved), Staged(9, present)
    sampler.next(4)
    target.load_state_dict(stored(sampler.state_dict()))
    return target.cursor


@pytest.mark.parametrize(
    ("saved", "present"),
    [
        ((10, 20), (10, 90)),
        ([1], [1, 2]),
        ({"a": (1, 2)}, {"a": (1, 3)}),
        ({1: 2}, {3: 2}),
        (None, (1,)),
        ((1,), None),
        (3, [3]),
        (list(range(5000)), [*range(4999), 0]),
        (np.zeros(5000), np.ones(5000)),
    ],
    ids=range(9),
)
def test_a_changed_collection_is_a_mismatch(saved, present):
    with pytest.raises(ls.StateMismatchError, match="saved with stages"):
        load(saved, present)


@pytest.mark.parametrize(
    ("saved", "present"),
    [
        ((1, 2), [1, 2]),
        ({"a": 1, "b": [2]}, OmegaConf.create({"b": [2], "a": 1})),
        ([np.int64(1), float("nan")], [1, float("nan")]),
        (list(range(5000)), torch.arange(5000)),
        ([object()], [object()]),
    ],
    ids=range(5),
)
def test_the_same_values_in_another_form_fit(saved, present):
    assert load(saved, present) == 4


@pytest.mark.parametrize("long", [np.arange(10**5), list(range(10**5)), [["a", "b"]] * 1000, {"a": torch.ones(10**5)}])
def test_a_long_argument_does_not_grow_the_state(long):
    assert len(pickle.dumps(Staged(9, long).state_dict())) < 600


def test_a_state_that_lacks_the_collection_loads():
    assert load(object(), (10, 20)) == 4


def test_a_collection_that_the_sampler_brings_back_itself_fits():
    class Learning(Staged):
        def extra_state(self):
            return {"stages": self.stages}

        def load_extra_state(self, extra):
            self.stages = extra["stages"]

    sampler = Learning(9, [0])
    sampler.load_state_dict(Learning(9, [5]).state_dict())
    assert sampler.stages == [5]
