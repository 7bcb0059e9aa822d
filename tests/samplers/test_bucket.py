from copy import copy
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lsamplers import BatchSampler, BucketSampler
from lsamplers.core.stored import digest
from lsamplers.samplers.state import restart
from tests.support import factories
from tests.support.plain_loops import stored

LENGTHS = np.random.RandomState(0).lognormal(4, 0.45, 10_000).astype(int) + 10


@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=80), limit=st.integers(30, 200), by_tokens=st.booleans()
)
def test_every_sample_comes_once_within_the_limit(lengths, limit, by_tokens):
    sampler = BucketSampler(lengths, seed=0, **({"max_tokens": limit} if by_tokens else {"batch_size": limit // 20}))
    count = len(sampler)
    for _ in range(3):
        batches = list(sampler)
        assert len(batches) == count and sorted(index for batch in batches for index in batch) == list(
            range(len(lengths))
        )
        if by_tokens:
            assert max(len(batch) * max(lengths[index] for index in batch) for batch in batches) <= limit
        else:
            assert sorted(map(len, batches))[1:] == [limit // 20] * (count - 1)


@pytest.mark.parametrize("lengths", [LENGTHS, np.arange(10_000) / 50 + 1])
@pytest.mark.parametrize("limit", [{"batch_size": 32}, {"max_tokens": 4096}])
def test_members_and_order_change_every_epoch(lengths, limit):
    sampler = BucketSampler(lengths, seed=0, **limit)
    epochs = [list(sampler) for _ in range(3)]
    assert len({frozenset(batch) for epoch in epochs for batch in epoch}) > 0.99 * 3 * len(sampler)
    first, second = ([lengths[batch].max() for batch in epoch] for epoch in epochs[:2])
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.3


def test_padding_is_small_and_token_batches_are_full():
    padded = sum(len(batch) * LENGTHS[batch].max() for batch in BucketSampler(LENGTHS, batch_size=32, seed=0))
    assert 1 - LENGTHS.sum() / padded < 0.03
    assert LENGTHS.sum() / (4096 * len(BucketSampler(LENGTHS, max_tokens=4096))) > 0.9


def test_item_longer_than_the_cap_is_named():
    with pytest.raises(ValueError, match="Sample 1 has length 99, more than max_tokens=50"):
        BucketSampler([3, 99], max_tokens=50)


@pytest.mark.parametrize("limits", [{}, {"batch_size": 2, "max_tokens": 9}])
def test_exactly_one_limit_is_needed(limits):
    with pytest.raises(ValueError, match="either batch_size or max_tokens"):
        BucketSampler([1, 2], **limits)


TOKENS = np.random.RandomState(0).lognormal(4.8, 1.1, 30_000).clip(4, 2048).astype(int)


def on_ranks(world, lengths=TOKENS, drop_last=False, **options):
    samplers = [BucketSampler(lengths, seed=0, **{"batch_size": 16, **options}) for _ in range(world)]
    return [BatchSampler(each, None, drop_last, rank=rank, world_size=world) for rank, each in enumerate(samplers)]


def slowest_over_mean(ranks):
    padded = np.array([[len(batch) * TOKENS[batch].max() for batch in rank] for rank in ranks])
    return padded.max(axis=0).sum() / padded.mean(axis=0).sum()


@pytest.mark.parametrize("world", range(2, 9))
def test_the_ranks_of_a_step_are_level(world):
    assert slowest_over_mean(on_ranks(world)) <= 1.03


def test_steps_are_shuffled_and_fewer_neighbours_shuffle_more():
    longest = [TOKENS[batch].max() for batch in on_ranks(8)[0]]
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.2
    assert slowest_over_mean(on_ranks(8, neighbours=1)) > 3


def test_drop_last_drops_other_batches_each_epoch():
    ranks = on_ranks(8, np.arange(300), drop_last=True, batch_size=3)
    assert len({index for _ in range(3) for rank in ranks for batch in rank for index in batch}) == 300


def test_an_epoch_keeps_its_order_on_other_ranks_and_the_next_is_level():
    order, before, seen = on_ranks(3)[0].permutation().tolist(), on_ranks(3), []
    for world, steps in ((5, 7), (4, 11), (7, 3)):
        seen += [index for step in zip(*(rank.next(steps) for rank in before), strict=True) for index in chain(*step)]
        state, before = stored(before[0].state_dict()), on_ranks(world)
        for rank in before:
            rank.load_state_dict(state)
    seen += [index for step in zip(*map(list, before), strict=True) for index in chain(*step)]
    assert seen[: len(order)] == order and slowest_over_mean(before) <= 1.03


def test_an_epoch_begun_alone_keeps_its_order_when_it_is_shared_out():
    sampler = BucketSampler(TOKENS, batch_size=16, seed=0)
    order = list(copy(sampler))
    sampler.next(4)
    assert BatchSampler(sampler, None, rank=1, world_size=3).next(9) == order[5::3][:9]


def test_large_token_batches_are_full():
    lengths = np.random.RandomState(0).lognormal(4, 0.5, 30_000).astype(int)
    assert lengths.sum() / (65_536 * len(BucketSampler(lengths, max_tokens=65_536))) > 0.9


def first_algorithm(lengths, **limit):
    sampler = BucketSampler(lengths, seed=3, **limit)
    sampler.algorithm = 1
    sampler.prepare()
    return sampler


@pytest.mark.parametrize(
    ("limit", "golden"), [({"batch_size": 4}, "a917b1f2c8b83bc4"), ({"max_tokens": 40}, "50cb72efe11ce494")]
)
@pytest.mark.parametrize("reloaded", [False, True])
def test_a_state_of_the_first_algorithm_keeps_its_order_for_good(limit, golden, reloaded):
    lengths = factories.lengths(70_001)
    old, new = first_algorithm(lengths, **limit), BucketSampler(lengths, **limit)
    assert digest([old.permutation()]) == golden
    restart(new, old.state_dict()) if reloaded else new.load_state_dict(old.state_dict())
    old.set_epoch(2), new.set_epoch(2)
    assert new.next(50) == old.next(50) and new.state_dict()["permutation"]["algorithm"] == 1


def test_padding_is_no_more_than_the_first_algorithms():
    new, old = BucketSampler(TOKENS, batch_size=16, seed=3), first_algorithm(TOKENS, batch_size=16)
    padded = [sum(len(batch) * TOKENS[batch].max() for batch in sampler) for sampler in (new, old)]
    assert padded[0] < padded[1]
