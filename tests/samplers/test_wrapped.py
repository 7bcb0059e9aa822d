import itertools
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from lsamplers import WrappedSampler
from tests.support.loaders import InPlace
from tests.support.plain_loops import stored


class Private:
    def __init__(self):
        self.hidden, self.epochs = {"generator": np.random.RandomState()}, []

    def __iter__(self):
        return iter(self.hidden["generator"].permutation(1000))

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


class Stateful(Private):
    def state_dict(self):
        return {"generator": self.hidden["generator"].get_state()}

    def load_state_dict(self, state):
        self.hidden["generator"].set_state(state["generator"])


def with_generator():
    generator = torch.Generator()
    generator.seed()
    return torch.utils.data.RandomSampler(range(1000), generator=generator)


@pytest.mark.parametrize("make", [Private, Stateful, with_generator])
def test_an_order_from_a_private_generator_resumes(make):
    sampler, twin = WrappedSampler(make()), WrappedSampler(make())
    sampler.next(10)
    twin.load_state_dict(stored(sampler.state_dict()))
    assert list(twin) == list(sampler)
    assert list(twin) == list(sampler)


def test_each_epoch_is_announced_and_drawn_once_and_stored_compactly():
    sampler = WrappedSampler(Private())
    len(sampler), list(sampler), sampler.next(1)
    assert sampler.sampler.epochs == [0, 1]
    assert sampler.state_dict()["permutation"]["indices"].nbytes == 2000


@pytest.mark.parametrize("length", [None, 10, 2**63 - 1])
@pytest.mark.parametrize("item", [0, [0] * 64])
def test_endless_sampler_is_refused_and_not_drained(length, item):
    drawn = itertools.count()
    methods = {"__iter__": lambda _: (item for _ in drawn)} | ({"__len__": lambda _: length} if length else {})
    with pytest.raises(ValueError, match="seems endless"):
        list(WrappedSampler(type("Endless", (), methods)()))
    assert next(drawn) < 1_100_000


@pytest.mark.parametrize("sampler", [["a", "b"], [0.5], iter([1, 2]), [[(0, 1)], [(1, 2)]]])
def test_what_is_not_integers_for_every_epoch_is_refused(sampler):
    with pytest.raises(ValueError, match=r"must yield integers|anew for every epoch"):
        list(WrappedSampler(sampler))


@pytest.mark.parametrize("read", [0, 3, 16, 19])
def test_sampler_that_saves_its_own_position_loses_no_epoch(read):
    sampler, twin = (WrappedSampler(StatefulDistributedSampler(range(16), 1, 0)) for _ in range(2))
    list(itertools.islice(itertools.chain(sampler, sampler), read))
    twin.load_state_dict(stored(sampler.state_dict()))
    assert [list(twin) for _ in range(3)] == [list(sampler) for _ in range(3)]


def test_an_empty_batch_is_kept():
    assert list(WrappedSampler([[1, 2], [], [3]])) == [[1, 2], [], [3]]


class CountsEpochs:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(20))


@pytest.mark.parametrize(
    "make",
    [
        lambda: InPlace(random.sample(range(20), 20)),
        lambda: InPlace(np.arange(20)),
        lambda: InPlace(torch.arange(20)),
        lambda: InPlace([(0, 1), (2, 3, 4), (5,), (6, 7), (8, 9)]),
        lambda: InPlace(defaultdict(list, {np.int64(1): list(range(9)), "b": np.arange(9, 20)})),
        lambda: InPlace(list(range(20)), random.Random()),
        lambda: InPlace(list(range(20)), np.random.RandomState()),
        lambda: InPlace(list(range(20)), np.random.default_rng()),
        CountsEpochs,
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_what_drawing_changes_in_a_sampler_comes_back(make, inside):
    sampler, twin, third = (WrappedSampler(make()) for _ in range(3))
    list(sampler), inside and sampler.next(2)
    twin.load_state_dict(stored(sampler.state_dict()))
    third.load_state_dict(stored(twin.state_dict()))
    assert [list(third) for _ in range(3)] == [list(sampler) for _ in range(3)]
    assert type(getattr(third.sampler, "held", None)) is type(getattr(sampler.sampler, "held", None))


def test_other_indices_are_not_replaced_by_the_saved_ones():
    sampler, twin = WrappedSampler(InPlace([12, 34, 5, 6])), WrappedSampler(InPlace([14, 32, 5, 6]))
    list(sampler)
    with pytest.warns(UserWarning, match="held began with other values"):
        twin.load_state_dict(sampler.state_dict())
        assert sorted(twin) == [5, 6, 14, 32]


def test_a_list_shuffled_in_place_stays_shared_and_one_shuffled_as_a_copy_is_left_alone():
    class Copying(InPlace):
        def __iter__(self):
            self.held = random.sample(self.held, len(self.held))
            return iter(self.held)

    for kind, shared in [(InPlace, True), (Copying, False)]:
        pool = list(range(20))
        sampler, twin = WrappedSampler(kind(list(range(20)))), WrappedSampler(kind(pool))
        list(sampler)
        twin.load_state_dict(sampler.state_dict())
        assert (twin.sampler.held is pool, pool != sorted(pool)) == (shared, shared) and list(twin) == list(sampler)


def test_what_drawing_leaves_alone_is_the_users_to_set():
    class Ranked:
        def __init__(self, epoch, ranking):
            self.epoch, self.ranking = epoch, ranking

        def __iter__(self):
            return iter(self.ranking[: self.epoch])

    sampler, twin = WrappedSampler(Ranked(1, [0, 1, 2])), WrappedSampler(Ranked(2, [1, 0, 2]))
    list(sampler), sampler.sampler.ranking.reverse()
    twin.load_state_dict(sampler.state_dict())
    assert list(twin) == [1, 0]
