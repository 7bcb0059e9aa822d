from collections import Counter
from math import factorial

import numpy as np
import pytest
from scipy.stats import chi2_contingency, chisquare

from lsamplers import RandomSampler
from lsamplers.core.permutation import derive_key, permute, permute_each, random_below, random_bits


def is_bijection(size):
    items = permute(np.arange(size), size, derive_key(size))
    return len(items) == size and (np.bincount(items, minlength=size) == 1).all()


def test_bijection_at_every_small_size():
    assert [size for size in range(2001) if not is_bijection(size)] == []


def test_bijection_around_powers_of_two():
    assert [size for k in range(23) for size in (2**k - 1, 2**k, 2**k + 1) if not is_bijection(size)] == []


@pytest.mark.parametrize("size", [2**30, 2**30 + 1, 10**12, 2**62 - 1, 2**62])
def test_huge_sizes_give_distinct_items_from_the_whole_range(size):
    items = permute(np.concatenate([np.arange(5000), size - 1 - np.arange(5000)]), size, 1)
    assert len(set(items.tolist())) == 10_000
    assert 0 <= items.min() < size / 100 and size * 0.99 < items.max() < size


def test_one_key_per_position_gives_the_same_items():
    sizes = np.repeat([1, 2, 32, 33, 2**12, 2**12 + 1, 2**30, 2**30 + 1, 10**12], 20)
    positions, keys = np.arange(len(sizes)) * 7919 % sizes, (sizes % 1000).astype(np.uint64)
    expected = [permute(positions[n : n + 1], int(sizes[n]), int(keys[n]))[0] for n in range(len(sizes))]
    assert permute_each(positions, sizes, keys).tolist() == expected


@pytest.mark.parametrize("size", [3, 4, 5])
def test_all_orders_of_a_few_items_are_equally_likely(size):
    counts = Counter(tuple(RandomSampler(size, seed=seed).permutation()) for seed in range(40 * factorial(size)))
    assert len(counts) == factorial(size)
    assert chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("size", [33, 40, 129])
def test_first_two_items_of_the_smallest_networks_are_uniform(size):
    trials = 30 * size * size
    keys = random_bits(size, np.arange(trials))
    first, second = (permute_each(np.full(trials, at), np.full(trials, size), keys) for at in (0, 1))
    counts = np.bincount(first * size + second, minlength=size * size)[~np.eye(size, dtype=bool).ravel()]
    assert chisquare(counts).pvalue > 1e-3


def statistics(order, following):
    size, position = len(order), np.arange(len(order))

    def table(a, b):
        return np.bincount(a * 32 + b, minlength=1024)

    yield "position", table(position * 32 // size, order * 32 // size)
    yield "low bits", table(position % 32, order % 32)
    yield "next epoch", table(order * 32 // size, following * 32 // size)
    yield "next epoch, low bits", table(order % 32, following % 32)
    for lag in (1, 2, 3, 16, 256, 1024):
        yield f"lag {lag}", table(order[lag:] * 32 // size, order[:-lag] * 32 // size)
        yield f"lag {lag}, low bits", np.bincount((order[lag:] ^ order[:-lag]) % 1024, minlength=1024)


@pytest.mark.parametrize("size", [70_001, 1_300_000])
def test_cannot_be_told_from_numpys_shuffle(size):
    sampler, numpy = RandomSampler(size, seed=0), np.random.RandomState(0)
    first = sampler.permutation()
    sampler.set_epoch(1)
    ours, theirs = (
        dict(statistics(first, sampler.permutation())),
        dict(statistics(*(numpy.permutation(size) for _ in "ab"))),
    )
    p_values = {name: chi2_contingency([ours[name], theirs[name]]).pvalue for name in ours}
    assert min(p_values.values()) > 1e-4, p_values


def test_seed_and_epoch_are_not_added():
    later = RandomSampler(100, seed=0)
    later.set_epoch(1)
    assert list(later) != list(RandomSampler(100, seed=1))


def test_draws_have_no_modulo_bias():
    bound = 3 * 2**60
    assert abs((random_below(0, np.arange(100_000), bound) < 2**60).mean() - 1 / 3) < 0.01


@pytest.mark.parametrize("size", [5000, 70_001, 10**9])
def test_a_few_positions_give_the_same_items_as_many(size):
    positions = np.arange(5000) * 7919 % size
    assert [item for few in np.split(positions, 20) for item in permute(few, size, 7)] == list(
        permute(positions, size, 7)
    )
