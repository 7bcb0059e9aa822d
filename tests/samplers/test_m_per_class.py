import tracemalloc
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lsamplers import BatchSampler, MPerClassSampler, StateMismatchError


def labels_of(counts):
    return np.repeat(np.arange(len(counts)), counts)


def check_groups(order, labels, m, per_batch):
    counts = np.bincount(labels)
    for batch in order.reshape(-1, per_batch, m):
        classes = labels[batch]
        assert (classes == classes[:, :1]).all() and len(set(classes[:, 0])) == per_batch
        assert [len(set(group)) for group in batch] == [min(m, counts[c]) for c in classes[:, 0]]


def check_passes(order, labels):
    for label, count in enumerate(np.bincount(labels)):
        drawn = order[labels[order] == label]
        assert all(
            len(set(drawn[at : at + count])) == len(drawn[at : at + count]) for at in range(0, len(drawn), count)
        )


shapes = st.lists(st.integers(1, 45), min_size=1, max_size=14).flatmap(
    lambda counts: st.tuples(st.just(counts), st.integers(1, 5), st.integers(1, len(counts)))
)


@settings(max_examples=150)
@given(shape=shapes, balance=st.sampled_from(["classes", "samples"]), epoch=st.integers(0, 3))
def test_every_epoch_holds_every_sample_in_proper_groups(shape, balance, epoch):
    counts, m, per_batch = shape
    labels, needed = labels_of(counts), -(-np.array(counts) // m)
    sampler = MPerClassSampler(labels, m, m * per_batch, balance=balance, seed=0)
    sampler.set_epoch(epoch)
    order = np.array(list(sampler))
    assert len(order) == sampler.coverage_batches * m * per_batch and set(order) == set(range(len(labels)))
    check_groups(order, labels, m, per_batch)
    check_passes(order, labels)
    if balance == "samples":
        assert sampler.coverage_batches == max(-(-needed.sum() // per_batch), needed.max())
    else:
        assert np.ptp(np.bincount(labels[order])) <= m
        assert len(set(labels[order[: -(-len(counts) // per_batch) * per_batch * m]])) == len(counts)


@settings(max_examples=60)
@given(shape=shapes)
def test_short_epochs_carry_the_deal_on(shape):
    counts, m, per_batch = shape
    labels = labels_of([2 * m + 1, *counts])
    sampler = MPerClassSampler(labels, m, m * per_batch, epoch_size=2 * m * per_batch, seed=0)
    order = np.array([index for _ in range(min(40, sampler.coverage_batches)) for index in sampler])
    check_groups(order, labels, m, per_batch)
    check_passes(order, labels)


def test_short_epochs_cover_everything_when_balancing_samples():
    labels = labels_of([50, 9, 3, 20, 31])
    sampler = MPerClassSampler(labels, 2, 4, epoch_size=4, balance="samples", seed=0)
    assert len({index for _ in range(sampler.coverage_batches) for index in sampler}) == len(labels)


@pytest.mark.parametrize("balance", ["classes", "samples"])
@pytest.mark.parametrize(
    ("classes", "size", "per_batch"), [(200, 20, 8), (63, 20, 32), (64, 16, 32), (77, 128, 32), (500, 8, 16)]
)
def test_classes_meet_as_often_as_in_independent_draws(balance, classes, size, per_batch):
    labels = labels_of([size] * classes)
    batches = labels[MPerClassSampler(labels, 4, 4 * per_batch, balance=balance, seed=0).permutation()[::4]].reshape(
        -1, per_batch
    )
    pairs = {pair for batch in batches for pair in combinations(sorted(batch), 2)}
    chance = per_batch * (per_batch - 1) / (classes * (classes - 1))
    assert len(pairs) >= 0.9 * classes * (classes - 1) / 2 * (1 - (1 - chance) ** len(batches))


def test_each_class_is_spread_over_the_whole_epoch():
    labels = labels_of(2000 // np.arange(1, 101))
    quarters = np.array_split(labels[MPerClassSampler(labels, 2, 16, balance="samples", seed=0).permutation()[::2]], 4)
    turns = np.array([np.bincount(quarter, minlength=100) for quarter in quarters])
    assert np.ptp(turns, axis=0).max() <= 3


def test_passes_are_reshuffled():
    order = MPerClassSampler(labels_of([10, 100]), 4, 8, seed=0).permutation()
    assert len({tuple(one_pass) for one_pass in order[order < 10].reshape(-1, 10)}) == 10


def test_without_batch_size_a_batch_holds_all_classes():
    labels = labels_of([5, 9, 4])
    check_groups(MPerClassSampler(labels, 2, seed=0).permutation(), labels, 2, 3)


def test_every_rank_gets_whole_batches():
    labels = labels_of([5, 9, 4, 8, 3])
    for rank in range(3):
        batches = list(BatchSampler(MPerClassSampler(labels, 2, seed=0), 4, rank=rank, world_size=3))
        assert len(batches) == 5
        check_groups(np.array(batches), labels, 2, 2)


@pytest.mark.parametrize(
    "convert", [list, np.array, pd.Series, lambda names: torch.tensor([ord(n) * 10**9 - 10**12 for n in names])]
)
def test_labels_may_be_strings_negative_sparse_or_unsorted(convert):
    names = list("cabbaccbacab")
    assert list(MPerClassSampler(convert(names), 2, 4, seed=0)) == list(
        MPerClassSampler([ord(n) for n in names], 2, 4, seed=0)
    )


@pytest.mark.parametrize(
    ("labels", "batch_size", "message"),
    [
        ([0, 1, 2], 5, "m=2 does not divide"),
        ([0, 0, 1], 6, "needs 3 classes.*have 2"),
        ([[0, 1], [1, 0]], 2, r"shape \(2, 2\)"),
        ([0, float("nan")], 2, r"labels\[1\] is NaN"),
        (["a", float("nan")], 2, r"labels\[1\] is NaN"),
        (["a", None], 2, "none missing"),
        ([], 2, "not empty"),
    ],
)
def test_bad_labels_are_clear_errors(labels, batch_size, message):
    with pytest.raises(ValueError, match=message):
        MPerClassSampler(labels, 2, batch_size)


def test_other_labels_or_batch_size_are_a_mismatch():
    state = MPerClassSampler([0, 0, 1, 1], 2, 2).state_dict()
    for other, message in [
        (MPerClassSampler([0, 1, 0, 1], 2, 2), "other labels"),
        (MPerClassSampler([0, 0, 1, 1], 2, 4), "batch_size"),
    ]:
        with pytest.raises(StateMismatchError, match=message):
            other.load_state_dict(state)


def test_new_size_needs_new_labels():
    with pytest.raises(ValueError, match=r"reset\(labels="):
        MPerClassSampler([0, 0, 1, 1], 2).reset(6)


def test_memory_follows_the_labels_and_not_the_epoch():
    labels = labels_of([100_000] + [1] * 20_000)
    tracemalloc.start()
    sampler = MPerClassSampler(labels, 4, 128, seed=0)
    sampler.next(128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(sampler) > 10**9 and peak < 20e6
