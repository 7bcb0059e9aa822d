import tracemalloc

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

from lsamplers import BatchSampler, MixtureSampler, ResumableLoader
from tests.support.mixtures import check_passes, sources_of


def test_default_weights_give_every_sample_once():
    sampler = MixtureSampler([3000, 17, 0, 9000], seed=0)
    assert [sorted(sampler) for _ in range(2)] == [list(range(12_017))] * 2


def test_counts_do_not_drift():
    weights = np.array([0.0001, *np.random.RandomState(0).rand(10)])
    sizes = [1000] * 11
    sources = sources_of(MixtureSampler(sizes, weights, epoch_size=4096 * 60, seed=0).permutation(), sizes)
    counts = np.array([np.bincount(block, minlength=11) for block in sources.reshape(60, -1)]).cumsum(axis=0)
    assert np.abs(counts - np.outer(np.arange(1, 61) * 4096, weights / weights.sum())).max() <= 4
    assert counts[-1, 0] >= 3


def test_a_tiny_weight_is_honoured_across_short_epochs():
    sampler = MixtureSampler([50, 50], [0.0001, 0.9999], epoch_size=500, seed=0)
    assert sum(index < 50 for _ in range(100) for index in sampler) == 5


def test_every_rank_sees_every_source():
    for rank in range(4):
        batches = BatchSampler(MixtureSampler([100] * 4, seed=0), 1, rank=rank, world_size=4)
        assert {index // 100 for (index,) in batches} == {0, 1, 2, 3}


def test_sources_carry_on_across_epochs_and_new_weights():
    sizes = [20, 70, 300]
    sampler, order = MixtureSampler(sizes, [3, 2, 1], epoch_size=111, seed=0), []
    for weights in ([1, 1, 5], [0, 1, 1], [9, 1, 1]):
        order += [*sampler, *sampler.next(40)]
        sampler.reset(weights=weights)
    check_passes(order + list(sampler), sizes)


def test_sources_carry_on_after_a_restart_with_other_weights():
    def loader(weights, **options):
        parts = ConcatDataset([range(30), range(30, 130)])
        return ResumableLoader(parts, 5, sampler=MixtureSampler(weights=weights, seed=0), **options)

    first, second = loader([1, 1]), loader([1, 4], on_mismatch="restart")
    order = [index for _, batch in zip(range(9), first, strict=False) for index in batch.tolist()]
    with pytest.warns(UserWarning, match="fresh pass"):
        second.load_state_dict(first.state_dict())
    check_passes(order + [index for batch in second for index in batch.tolist()], [30, 100])


def test_ten_billion_samples_need_little_memory():
    tracemalloc.start()
    batch = MixtureSampler([10**8] * 100, seed=0).next(256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch)) == 256 and peak < 2e6


@pytest.mark.parametrize(
    ("sizes", "weights", "message"),
    [([5, 5], [1], "1 weights for 2"), ([0, 5], [1, 1], "Source 0 is empty"), ([5, -1], None, "-1")],
)
def test_bad_sources_are_clear_errors(sizes, weights, message):
    with pytest.raises(ValueError, match=message):
        MixtureSampler(sizes, weights)


def test_what_an_epoch_leaves_unread_comes_in_the_next():
    def make():
        return BatchSampler(MixtureSampler([50, 50], epoch_size=20, seed=0), 8, drop_last=True)

    sampler, order = make(), []
    for _ in range(12):
        order += [index for batch in sampler for index in batch] + sampler.next(1)[0]
        sampler.reset()
        sampler, state = make(), sampler.state_dict()
        sampler.load_state_dict(state)
    check_passes(order, [50, 50])


def test_a_concat_dataset_gives_its_sizes_and_another_dataset_is_refused():
    parts = ConcatDataset([[(0, 0)] * 3, [(0, 0)] * 4])
    assert sorted(MixtureSampler(parts)) == list(range(7))
    with pytest.raises(ValueError, match="one size per source"):
        MixtureSampler(Subset(parts, [0]))


def test_sizes_that_contradict_the_parts_are_refused():
    with pytest.raises(ValueError, match=r"sizes is \[10, 90\].*\[90, 10\]"):
        ResumableLoader(ConcatDataset([range(90), range(10)]), sampler=MixtureSampler([10, 90], [1, 1]))


def test_resume_after_the_last_whole_batch_of_a_changed_batch_size_keeps_the_dropped_tail():
    loader, twin = (
        ResumableLoader(ConcatDataset([range(50), range(50, 103)]), 4, sampler=MixtureSampler(), drop_last=True)
        for _ in range(2)
    )
    loader.batch_size = 10
    twin.load_state_dict([loader.state_dict() for _ in loader][-1])
    assert not list(twin) and next(iter(twin)).tolist() == next(iter(loader)).tolist()
