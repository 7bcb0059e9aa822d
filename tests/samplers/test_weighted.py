from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from scipy.stats import chisquare

from lsamplers import StateMismatchError, WeightedSampler


@pytest.mark.parametrize(
    "weights", [[1, 2, 0, 3, 10], [1e-12, 1, 1e-3, 0, 0.5, 1e-12], [1e300, 3e300], [*[1e-3] * 500, 0, 1, 2]]
)
def test_frequencies_follow_the_weights(weights):
    weights = np.array(weights, float)
    counts = np.bincount(WeightedSampler(weights, 400_000, seed=0).permutation(), minlength=len(weights))
    expected = weights / weights.sum() * 400_000
    assert not counts[expected < 1e-3].any()
    assert chisquare(counts[expected > 1e-3], expected[expected > 1e-3]).pvalue > 1e-3


def test_orders_without_replacement_are_those_of_drawing_one_by_one():
    weights = [1, 2, 5]
    sampler = WeightedSampler(weights, replacement=False, seed=0)
    counts = Counter(tuple(sampler) for _ in range(3000))
    orders = list(permutations(range(3)))
    expected = [3000 * weights[a] / 8 * weights[b] / (8 - weights[a]) for a, b, _ in orders]
    assert chisquare([counts[order] for order in orders], expected).pvalue > 1e-3


def test_tiny_weights_keep_their_ratio_without_replacement():
    sampler = WeightedSampler([1e-12, 0, 3e-12, 1], replacement=False, seed=0)
    counts = Counter(tuple(sampler) for _ in range(1000))
    assert (
        counts.keys() == {(3, 2, 0), (3, 0, 2)}
        and chisquare([counts[3, 2, 0], counts[3, 0, 2]], [750, 250]).pvalue > 1e-3
    )


@pytest.mark.parametrize("replacement", [True, False])
def test_works_beyond_two_to_the_24(replacement):
    weights = np.zeros(2**24 + 10, np.float32)
    weights[[3, -1]] = 1
    assert set(WeightedSampler(weights, 50 if replacement else 2, replacement, seed=0)) == {3, 2**24 + 9}


def test_labels_balance_the_classes():
    labels = np.repeat(["rare", "common"], [10, 990])
    drawn = labels[WeightedSampler(labels=labels, epoch_size=20_000, seed=0).permutation()]
    assert abs((drawn == "rare").mean() - 0.5) < 0.02


def test_weights_given_through_reset_come_back():
    sampler, twin = WeightedSampler(np.ones(50), seed=0), WeightedSampler(np.ones(50))
    sampler.reset(weights=np.arange(50) ** 3)
    sampler.next(5)
    twin.load_state_dict(sampler.state_dict())
    assert [list(twin), list(twin)] == [list(sampler), list(sampler)]


def test_the_callers_array_may_change_afterwards():
    weights = np.ones(20)
    sampler = WeightedSampler(weights, replacement=False, seed=0)
    weights[:] = 0
    assert sorted(sampler) == list(range(20))


def test_other_weights_are_a_mismatch():
    with pytest.raises(StateMismatchError, match="other weights"):
        WeightedSampler([1, 2]).load_state_dict(WeightedSampler([2, 1]).state_dict())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], r"\[1\] is -1"),
        ([np.nan, 1], r"\[0\] is nan"),
        ([1, np.inf], "inf"),
        ([0, 0], "all zero"),
        ([1, 0], "only 1 "),
        (["a", "b"], "numbers"),
    ],
)
def test_bad_weights_are_clear_errors_and_change_nothing(weights, message):
    sampler = WeightedSampler([1, 2], 2, replacement=False, seed=0)
    sampler.next(1)
    before = sampler.state_dict()
    with pytest.raises(ValueError, match=message):
        sampler.reset(weights=weights)
    assert sampler.state_dict() == before


def test_reset_with_weights_and_labels_is_refused():
    with pytest.raises(ValueError, match="weights and labels"):
        WeightedSampler([1, 2]).reset(weights=[2, 1], labels=[0, 1])
