from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lsamplers import BatchSampler, BucketSampler, RandomSampler, SequentialSampler
from tests.support.factories import FACTORIES


def shards(size, batch_size, world_size, start=0, **options):
    result = []
    for rank in range(world_size):
        sampler = BatchSampler(SequentialSampler(size), batch_size, rank=rank, world_size=world_size, **options)
        if start:
            sampler.sampler.next(start)
        result.append(list(sampler))
        assert start or len(result[-1]) == len(sampler)
    return result


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [33, 33, 33, 1]), (True, [33, 33, 33])])
def test_one_rank_cuts_as_torch_does(drop_last, sizes):
    assert [len(batch) for batch in shards(100, 33, 1, drop_last=drop_last)[0]] == sizes


def test_each_rank_gets_a_contiguous_slice_of_a_step():
    assert shards(9, 2, 2) == [[[0, 1], [4, 5], [8]], [[2, 3], [6, 7], [0]]]
    assert shards(9, 2, 2, pad=False) == [[[0, 1], [4, 5], [7]], [[2, 3], [6], [8]]]
    assert shards(11, 2, 2, drop_last=True) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


@settings(max_examples=300)
@given(
    size=st.integers(1, 70), batch_size=st.integers(1, 6), world=st.integers(1, 5), pad=st.booleans(), data=st.data()
)
def test_ranks_cover_the_rest_in_equal_steps(size, batch_size, world, pad, data):
    start = data.draw(st.integers(0, size - 1))
    ranks = shards(size, batch_size, world, start, pad=pad)
    seen, left = [index for rank in ranks for batch in rank for index in batch], size - start
    assert len({len(rank) for rank in ranks}) == 1
    assert all(1 <= len(batch) <= batch_size for rank in ranks for batch in rank)
    assert set(seen) >= set(range(start, size)) and len(seen) - left < world
    if pad:
        assert len({tuple(map(len, rank)) for rank in ranks}) == 1
    elif left >= world * len(ranks[0]):
        assert len(seen) == left


@given(size=st.integers(1, 60), batch_size=st.integers(1, 5), world=st.integers(1, 4), pad=st.booleans())
def test_resuming_after_any_step_cuts_the_same_batches(size, batch_size, world, pad):
    def make():
        return BatchSampler(RandomSampler(size, seed=0), batch_size, rank=world - 1, world_size=world, pad=pad)

    whole, sampler = list(make()), make()
    for done in range(1, len(whole) + 1):
        sampler.next(1)
        twin = make()
        twin.load_state_dict(sampler.state_dict())
        assert list(twin) == whole[done:]


@pytest.mark.parametrize("name", [name for name in FACTORIES if not name.startswith(("batch", "stream", "shard_"))])
def test_every_sampler_survives_a_change_of_world_size(name):
    def make(rank, world):
        sampler = FACTORIES[name].make(90, 0)
        size = None if sampler.yields_batches else getattr(sampler, "batch_size", None) or 3
        return BatchSampler(sampler, size, rank=rank, world_size=world)

    before, after = [make(rank, 2) for rank in range(2)], [make(rank, 3) for rank in range(3)]
    order = make(0, 1).permutation().tolist()
    seen = [index for rank in before for index in rank.next(1)[0]]
    for rank in after:
        rank.load_state_dict(before[0].state_dict())
    seen += [index for step in zip(*after, strict=True) for batch in step for index in batch]
    if name == "shard":  # which sorts each step before it is shared out
        ends = [0, *range(6, len(order), 9), len(order)]
        for start, end in pairwise(ends):
            assert sorted(seen[start:end]) == sorted(order[start:end])
            seen[start:end] = order[start:end]
    assert seen[: len(order)] == order and seen[len(order) :] == order[: len(seen) - len(order)]


@pytest.mark.parametrize(("rank", "world_size"), [(2, 2), (-1, 2), (1, None)])
def test_rank_outside_the_world_is_named(rank, world_size):
    with pytest.raises(ValueError, match=f"rank .* is {rank}"):
        BatchSampler(RandomSampler(10), 2, rank=rank, world_size=world_size)


def test_a_batch_samplers_own_size_cannot_be_overridden():
    with pytest.raises(ValueError, match="batch_size is 3"):
        BatchSampler(BucketSampler([1, 2, 3], batch_size=2), 3)


@pytest.mark.parametrize("size", [24, 25, 26, 35])
@pytest.mark.parametrize("options", [{}, {"pad": False}, {"drop_last": True}])
def test_any_batch_can_be_looked_up(size, options):
    batches = BatchSampler(RandomSampler(size, seed=0), 4, rank=2, world_size=3, **options)
    assert [batches.batch_at(0, batches.advance(0, step)) for step in range(len(batches))] == list(batches)
