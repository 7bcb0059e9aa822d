from bisect import bisect_left, insort

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lsamplers import PackingSampler

RANDOM = np.random.RandomState(0)
SHAPES = {
    "skewed": (RANDOM.lognormal(4, 0.45, 10_000).astype(int) + 10, 512),
    "flat": (RANDOM.randint(12, 188, 12_000), 512),
    "bell": (RANDOM.normal(200, 30, 3000).astype(int), 512),
    "too many lengths to search": (RANDOM.normal(9000, 2000, 3000).astype(int), 32_768),
    "no two alike": (RANDOM.permutation(8000)[:2000] + 1, 32_768),
    "samples of audio": (RANDOM.randint(10**4, 10**5, 2000), 10**6),
}


def best_fit_decreasing(lengths, cap):
    rooms = []
    for length in sorted(lengths, reverse=True):
        at = bisect_left(rooms, length)
        insort(rooms, (rooms.pop(at) if at < len(rooms) else cap) - length)
    return len(rooms)


def checked_epochs(lengths, cap):
    sampler = PackingSampler(lengths, cap, seed=0)
    count, epochs = len(sampler), [list(sampler) for _ in range(2)]
    assert count <= best_fit_decreasing(lengths, cap)
    for packs in epochs:
        assert len(packs) == count and all(pack and sum(lengths[index] for index in pack) <= cap for pack in packs)
        assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    return epochs


@given(lengths=st.lists(st.integers(0, 30), min_size=1, max_size=80), cap=st.integers(30, 100))
def test_every_sample_comes_once_in_no_more_packs_than_best_fit(lengths, cap):
    checked_epochs(lengths, cap)


@pytest.mark.parametrize("shape", SHAPES)
def test_members_and_order_change_every_epoch(shape):
    lengths, cap = SHAPES[shape]
    first, second = checked_epochs(lengths.tolist(), cap)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.15 * len(first)
    assert abs(np.corrcoef(*([lengths[pack].max() for pack in packs] for packs in (first, second)))[0, 1]) < 0.4


@pytest.mark.parametrize("shape", ["skewed", "flat"])
def test_short_texts_fill_their_packs(shape):
    lengths, cap = SHAPES[shape]
    assert lengths.sum() / cap / len(PackingSampler(lengths, cap)) >= 0.999


@pytest.mark.parametrize(
    ("lengths", "cap", "message"),
    [
        ([3, 99], 50, "Sample 1 has length 99, more than max_tokens=50"),
        ([3, 1.5], 50, r"lengths\[1\] is 1.5. Round"),
        ([3, -1], 50, "not negative"),
        (None, 50, "lengths is None"),
        ([3], 0, "max_tokens must be"),
    ],
)
def test_bad_arguments_are_clear_errors(lengths, cap, message):
    with pytest.raises(ValueError, match=message):
        PackingSampler(lengths, cap)
