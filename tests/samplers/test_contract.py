import copy
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import lsamplers as ls
from lsamplers.core.stored import digest
from tests.support.damage import damaged
from tests.support.factories import FACTORIES
from tests.support.plain_loops import stored

GOLDEN = Path(__file__).with_name("golden_orders.json")
pytestmark = pytest.mark.parametrize("name", FACTORIES)


def make(name, size=40, seed=3):
    return FACTORIES[name].make(size, seed)


def flat(items):
    return [index for item in items for index in (item if isinstance(item, list) else [item])]


def golden_entry(name):
    small, large = make(name), make(name, 70_001)
    return {"algorithm": small.algorithm, "epochs": [flat(small), flat(small)], "large": digest([large.permutation()])}


def test_order_is_the_golden_one(name):
    assert golden_entry(name) == json.loads(GOLDEN.read_text())[name]


def test_length_and_permutation_are_what_is_yielded(name):
    sampler = make(name)
    length, whole = len(sampler), sampler.permutation().tolist()
    items = list(sampler)
    assert len(items) == length and {type(index) for index in flat(items)} == {int}
    assert flat(items) == whole or sampler.world_size > 1
    assert (sampler.epoch, sampler.cursor) == (1, 0)


def test_global_generators_are_neither_read_nor_moved(name):
    expected = list(make(name))
    torch.manual_seed(9), np.random.seed(9), random.seed(9)
    assert list(make(name)) == expected
    drawn = torch.rand(1).item(), np.random.rand(), random.random()
    torch.manual_seed(9), np.random.seed(9), random.seed(9)
    assert drawn == (torch.rand(1).item(), np.random.rand(), random.random())


def test_unseeded_sampler_takes_the_seed_from_the_state(name):
    first = make(name, seed=None)
    next(iter(first))
    torch.manual_seed(1)
    second = make(name, seed=None)
    second.load_state_dict(stored(first.state_dict()))
    assert [list(second), list(second)] == [list(first), list(first)]


def test_state_has_the_documented_keys_and_is_left_alone(name):
    sampler = make(name)
    next(iter(sampler))
    state = sampler.state_dict()
    before = digest(state)
    make(name).load_state_dict(state)
    assert {"version", "sampler", "rng", "permutation", "cursor", "epoch", "size"} <= state.keys()
    assert digest(state) == before


def test_another_samplers_state_is_refused(name):
    sampler, other = make(name), make("endless" if name != "endless" else "random")
    with pytest.raises(ls.StateMismatchError, match=f"{type(other).__name__}.*{type(sampler.root).__name__}"):
        sampler.load_state_dict(other.state_dict())


@settings(max_examples=40)
@given(data=st.data())
def test_damaged_state_is_refused_or_harmless(name, data):
    source, target = make(name), make(name)
    next(iter(source))
    state = data.draw(damaged(source.state_dict()))
    expected = make(name)
    try:
        target.load_state_dict(state)
    except ls.StateMismatchError:
        pass
    else:  # it may now name another position, which is as good as any
        expected.load_state_dict({**source.state_dict(), "cursor": state["cursor"], "epoch": state["epoch"]})
    assert digest(target.state_dict()) == digest(expected.state_dict())


def test_any_sequence_of_calls_follows_the_model(name):
    factory = FACTORIES[name]

    class Machine(RuleBasedStateMachine):
        """The model is a list of what this epoch has left, taken from a copy whenever an epoch begins."""

        def __init__(self):
            super().__init__()
            self.sampler, self.saved, self.size, self.epoch = make(name), None, 40, 0
            self.begin(0)

        def begin(self, epoch):
            self.epoch, self.left = epoch, list(copy.deepcopy(self.sampler))
            self.length = len(self.left)
            if not name.startswith("mixture"):  # whose order depends on its history too
                fresh = make(name, self.size)
                fresh.set_epoch(epoch)
                assert list(fresh) == self.left

        @rule(n=st.integers(1, 30))
        def next(self, n):
            expected, self.left = self.left[:n] or None, self.left[n:]
            assert self.sampler.next(n) == (expected and len(expected) if name == "stream" else expected)

        @rule(n=st.integers(0, 5))
        def iterate_some(self, n):
            iterator = iter(self.sampler)
            for _ in range(min(n, len(self.left))):
                assert next(iterator) == self.left.pop(0)

        @rule()
        def iterate_to_the_end(self):
            assert list(self.sampler) == self.left
            self.begin(self.epoch + 1)

        @rule()
        def save(self):
            self.saved = stored(self.sampler.state_dict()), list(self.left), self.epoch, self.size, self.length

        @precondition(lambda self: self.saved)
        @rule(into_new=st.booleans())
        def load(self, into_new):
            self.sampler = make(name) if into_new else self.sampler
            state, left, self.epoch, self.size, self.length = self.saved
            self.sampler.load_state_dict(state)
            self.left = list(left)

        @rule(size=st.sampled_from([None, 25, 40, 57]))
        def reset(self, size):
            resized = size is not None and factory.resize is not None
            self.sampler.reset(**(factory.resize(size) if resized else {}))
            self.size = size if resized else self.size
            self.begin(self.epoch + (len(self.left) < self.length))

        @rule(epoch=st.integers(0, 3))
        def set_epoch(self, epoch):
            self.sampler.set_epoch(epoch)
            if epoch != self.epoch:
                self.begin(epoch)

        @rule()
        def pickle(self):
            self.sampler = pickle.loads(pickle.dumps(self.sampler))

        @invariant()
        def stands_where_the_model_does(self):
            assert (self.sampler.epoch, len(self.sampler)) == (self.epoch, self.length)

    run_state_machine_as_test(Machine, settings=settings(max_examples=20, stateful_step_count=20))
