import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lsamplers import BucketSampler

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
