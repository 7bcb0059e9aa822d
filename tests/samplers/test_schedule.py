"""A mixture's schedule, and its sources by name."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

from lsamplers import MixtureSampler, ResumableLoader, StateMismatchError
from lsamplers.core.stored import seal
from tests.support.mixtures import check_passes, sources_of
from tests.support.plain_loops import stored

SIZES = [70, 300, 5000]


def mixture(schedule=None, epoch_size=6000):
    return MixtureSampler(SIZES, [1, 2, 3], schedule=schedule, epoch_size=epoch_size, seed=0)


def draw(sampler, count):
    order = []
    while len(order) < count:
        order += sampler.next(count - len(order)) or sampler.reset() or []
    return order


@settings(max_examples=30)
@given(
    starts=st.lists(st.integers(0, 12_000) | st.sampled_from([4096, 6000]), min_size=3, max_size=3, unique=True),
    cuts=st.lists(st.integers(1, 7000), min_size=1, max_size=4),
)
def test_weights_change_at_exact_counts_through_short_epochs_and_resumes(starts, cuts):
    starts = sorted(starts)
    schedule = dict(zip(starts, np.eye(3), strict=True))
    sampler, order = mixture(schedule), []
    for cut in [*cuts, 13_000]:
        order += draw(sampler, cut)
        sampler.reset()
        sampler, state = mixture(schedule), stored(sampler.state_dict())
        sampler.load_state_dict(state)
    stages = np.split(sources_of(order, SIZES), starts)[1:]
    assert [set(stage) for stage in stages] == [{0}, {1}, {2}]
    check_passes(order, SIZES)


def test_a_stage_holds_its_proportions_from_block_to_block():
    sources = sources_of(list(mixture({1000: [5, 3, 2]}, 9000)), SIZES)
    assert np.abs(np.bincount(sources[1000:]) - [4000, 2400, 1600]).max() <= 2


@pytest.mark.parametrize("before", [None, {150: [1, 0, 0]}])
@pytest.mark.parametrize(("done", "start"), [(0, 0), (100, 100), (100, 101), (100, 7000)])
def test_stages_ahead_may_be_added_or_edited(before, done, start):
    early, late = mixture(before), mixture({start: [0, 1, 1]})
    order = draw(early, done)
    late.load_state_dict(early.state_dict())
    assert order + draw(late, 8000) == draw(mixture({start: [0, 1, 1]}), done + 8000)


@pytest.mark.parametrize("after", [None, {50: [1, 1, 0]}, {51: [1, 0, 0]}, {50: [1, 0, 0], 99: [1, 1, 1]}])
def test_stages_that_have_passed_must_stay(after):
    sampler = mixture({50: [1, 0, 0]})
    sampler.next(100)
    with pytest.raises(StateMismatchError, match="the schedule for its first 100 samples"):
        mixture(after).load_state_dict(sampler.state_dict())


def test_a_state_from_before_schedules_counts_what_was_drawn():
    sampler = mixture()
    for count in (7000, 300):
        draw(sampler, count), sampler.reset()
    state = sampler.state_dict()
    old = {key: state["permutation"][key] for key in ("algorithm", "settings", "data", "check", "drawn", "origin")}
    state = {**state, "permutation": {**old, "origin": old["origin"][:3]}}
    late = mixture({7400: [1, 0, 0]})
    late.load_state_dict(seal({key: state[key] for key in state if key != "seal"}, "cursor", "epoch"))
    assert late.next(100) == sampler.next(100) and max(late.next(100)) < SIZES[0]


def test_a_stage_far_ahead_needs_little_memory():
    tracemalloc.start()
    sampler = MixtureSampler([10**12] * 2, [1, 0], schedule={3e12: [0, 1]}, seed=0)
    sampler.load_state_dict({**sampler.state_dict(), "epoch": 1, "cursor": 10**12 - 2})
    sources, peak = [index // 10**12 for index in sampler.next(4)], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sources == [0, 0, 1, 1] and peak < 4e6


CORPORA = {"a": range(500), "b": range(1000, 1500), "c": range(2000, 2700), "d": range(3000, 3400)}


def loader(names, named=True, **options):
    sampler = MixtureSampler(names=list(names) if named else None, seed=0, **options)
    return ResumableLoader(ConcatDataset([CORPORA[name] for name in names]), 10, sampler=sampler, on_mismatch="restart")


def read(loader, batches):
    return [sample for batch in islice(loader, batches) for sample in batch.tolist()]


@pytest.mark.parametrize("named_from_the_start", [True, False])
def test_sources_go_on_unrepeated_when_others_come_go_or_return(named_from_the_start):
    first, now = loader("abc", named_from_the_start), loader("abc")
    seen = read(first, 20)
    now.load_state_dict(first.state_dict())
    for names in ("bac", "bc", "dcb", "ad", "abcd"):
        state, now = stored(now.state_dict()), loader(names)
        with pytest.warns(UserWarning, match="fresh pass"):
            now.load_state_dict(state)
        seen += read(now, 8)
        state, now = stored(now.state_dict()), loader(names)
        now.load_state_dict(state)
        seen += read(now, 8)
    assert len(set(seen)) == len(seen) == 1000


def test_the_schedule_counts_the_samples_of_a_source_that_has_gone():
    first, second = loader("abc"), loader("bc", weights=[1, 0], schedule={250: [0, 1]})
    read(first, 20)
    with pytest.warns(UserWarning, match="fresh pass"):
        second.load_state_dict(first.state_dict())
    assert [sample // 1000 for sample in read(second, 10)] == [1] * 50 + [2] * 50


def test_other_names_are_a_mismatch():
    with pytest.raises(StateMismatchError, match=r"names \['a', 'b'\], but it is now \['b', 'a'\]"):
        MixtureSampler([5, 5], names=["b", "a"]).load_state_dict(MixtureSampler([5, 5], names=["a", "b"]).state_dict())


def test_weights_that_a_schedule_would_overrule_cannot_be_reset():
    with pytest.raises(ValueError, match="has a schedule"):
        mixture({5: [1, 1, 1]}).reset(weights=[1, 0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": [[5, [1, 1]]]}, "schedule must map"),
        ({"schedule": {0.5: [1, 1]}}, "number of samples must be a whole number"),
        ({"schedule": {5: [1]}}, r"1 weights in schedule\[5\] for 2"),
        ({"schedule": {5: [0, 0]}}, r"schedule\[5\] are all zero"),
        ({"names": ["a"]}, "1 names for 2"),
        ({"names": ["a", "a"]}, "a different string"),
        ({"names": "ab"}, "must be a list"),
    ],
)
def test_bad_arguments_are_clear_errors(options, message):
    with pytest.raises(ValueError, match=message):
        MixtureSampler([5, 5], **options)


def test_the_count_survives_two_resumes_at_the_end_of_an_epoch_with_grown_sources():
    sampler = MixtureSampler([5, 5], [1, 0], schedule={13: [0, 1]}, seed=0)
    sampler.next(10)
    for size in (8, 9):
        state, sampler = sampler.state_dict(), MixtureSampler([5, size], [1, 0], schedule={13: [0, 1]})
        sampler.load_state_dict(state)
    assert [index < 5 for index in draw(sampler, 5)] == [True, True, True, False, False]
