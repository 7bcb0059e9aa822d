import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch

from lsamplers import BatchSampler, RandomSampler, SequentialSampler, StateMismatchError, StreamSampler


def test_next_hands_out_an_epoch_and_then_none():
    sampler = SequentialSampler(10)
    assert [sampler.next(n) for n in (3, 5, 2, 1, 1)] == [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9], None, None]


@pytest.mark.parametrize("kind", [SequentialSampler, RandomSampler])
def test_reset_begins_an_epoch_of_the_new_size(kind):
    sampler, arrange = kind(5), sorted if kind is RandomSampler else list
    for size in (5, 7, 3):
        if size != 5:
            sampler.reset(size)
        assert arrange(sampler.next(size)) == list(range(size))
        assert sampler.next(1) is None


def test_copy_continues_with_the_same_rest_and_later_epochs():
    sampler, twin = RandomSampler(10, seed=1), RandomSampler(10)
    first = sampler.next(3)
    twin.load_state_dict(sampler.state_dict())
    epochs = [list(sampler) for _ in range(3)]
    assert [list(twin) for _ in range(3)] == epochs
    assert sorted(first + epochs[0]) == list(range(10)) and epochs[1] != epochs[2]


def test_creating_an_iterator_changes_nothing_and_it_follows_a_later_load():
    sampler, ahead = RandomSampler(5000, seed=1), RandomSampler(5000, seed=1)
    iterator = iter(sampler)
    assert sampler.cursor == 0
    next(iterator), ahead.next(4000)
    sampler.load_state_dict(ahead.state_dict())
    assert list(iterator) == list(ahead)


@pytest.mark.parametrize(("size", "epoch_size"), [(100, 30), (7, 5000), (3000, 7000)])
def test_epochs_are_cut_from_an_endless_run_of_passes(size, epoch_size):
    cut, whole = RandomSampler(size, seed=2, epoch_size=epoch_size), RandomSampler(size, seed=2)
    run = [index for _ in range(4) for index in cut]
    assert run == [index for _ in range(len(run) // size + 1) for index in whole][: len(run)]


def test_replacement_repeats_samples():
    counts = Counter(RandomSampler(1000, seed=0, replacement=True))
    assert sum(counts.values()) == 1000 and 600 < len(counts) < 665


def test_unseeded_order_follows_the_global_seed():
    def order(seed):
        torch.manual_seed(seed)
        return list(RandomSampler(50))

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("built_with", [10, 7, None, 12])
def test_size_given_through_reset_comes_back(built_with):
    sampler, twin = RandomSampler(10, seed=0), RandomSampler(built_with)
    sampler.reset(7)
    sampler.next(2)
    if built_with == 12:
        with pytest.raises(StateMismatchError, match=r"7.*12.*restart"):
            twin.load_state_dict(sampler.state_dict())
    else:
        twin.load_state_dict(sampler.state_dict())
        assert [list(twin), list(twin)] == [list(sampler), list(sampler)]


@pytest.mark.parametrize("used_up", [False, True])
def test_between_epochs_the_live_size_wins(used_up):
    sampler, larger = RandomSampler(10, seed=0), RandomSampler(12)
    sampler.next(10) if used_up else list(sampler)
    larger.load_state_dict(sampler.state_dict())
    if used_up:
        assert list(larger) == []
    assert larger.epoch == 1 and sorted(larger) == list(range(12))


@pytest.mark.parametrize(
    ("options", "message"), [({"seed": 2}, "seed 1.*2"), ({"epoch_size": 4}, "epoch_size None.*4")]
)
def test_other_settings_are_a_mismatch(options, message):
    with pytest.raises(StateMismatchError, match=message):
        RandomSampler(10, **options).load_state_dict(RandomSampler(10, seed=1).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "version 99"),
        ({"cursor": -1}, "cursor.*-1"),
        ({"cursor": 11}, "cursor is 11"),
        ({"size": "x"}, "size.*'x'"),
        ({"rng": {}}, "damaged"),
    ],
)
def test_bad_state_is_named_and_changes_nothing(change, message):
    sampler = RandomSampler(10, seed=1)
    sampler.next(4)
    before = sampler.state_dict()
    with pytest.raises(StateMismatchError, match=message):
        sampler.load_state_dict({**before, **change})
    assert sampler.state_dict() == before


@pytest.mark.parametrize("state", [None, [], {}, {"epoch": 3}])
def test_foreign_state_is_refused(state):
    with pytest.raises(StateMismatchError, match="state_dict"):
        RandomSampler(10).load_state_dict(state)


@pytest.mark.parametrize("value", [-1, 2.5, True, "10", 2**62 + 1])
def test_bad_sizes_are_named_and_change_nothing(value):
    sampler = RandomSampler(10, seed=1)
    sampler.next(4)
    for name, call in [
        ("size", RandomSampler),
        ("new_size", sampler.reset),
        ("batch_size", lambda v: BatchSampler(sampler, v)),
        ("n", sampler.next),
    ]:
        with pytest.raises(ValueError, match=f"^{name} .*{value!r}"):
            call(value)
    assert (sampler.size, sampler.epoch, sampler.cursor) == (10, 0, 4)


def test_size_may_be_anything_with_a_length_or_come_later():
    assert [len(RandomSampler(size)) for size in (range(7), np.zeros((7, 2)), np.int64(7), 0)] == [7, 7, 7, 0]
    with pytest.raises(ValueError, match="does not know its size"):
        list(RandomSampler())


def test_the_middle_of_a_trillion_needs_little_memory_and_a_small_state():
    state = {**RandomSampler(10**12, seed=0).state_dict(), "cursor": 5 * 10**11}
    tracemalloc.start()
    sampler = RandomSampler(10**12)
    sampler.load_state_dict(state)
    assert len(set(sampler.next(256))) == 256
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 and len(pickle.dumps(sampler.state_dict())) < 1000


def test_stream_sampler_counts_items():
    sampler = StreamSampler(100)
    assert [sampler.next(n) for n in (10, 2, 85, 123, 1)] == [10, 2, 85, 3, None]
    for size in (7, 3):
        sampler.reset(size)
        assert [sampler.next(50), sampler.next(1)] == [size, None]
