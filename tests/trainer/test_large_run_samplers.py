"""Shards, packs, scheduled mixtures and level buckets under a Trainer."""

from collections import Counter

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DataLoader, Subset

import lsamplers as ls
from tests.support.lab import Crash, Net, Noisy, Saver, assert_resumes, ddp, train, with_loader
from tests.support.processes import on_ranks

SIZE = 96


def parts(*ends):
    return ConcatDataset([Subset(Noisy(SIZE), range(start, end)) for start, end in zip((0, *ends), ends, strict=False)])


def mixture(schedule, **options):
    return DataLoader(parts(20, SIZE), 4, sampler=ls.MixtureSampler(schedule=schedule, names=["a", "b"]), **options)


LOADERS = {
    "shard": lambda _: DataLoader(parts(9, 30, 31, 70, SIZE), 4, sampler=ls.ShardSampler(window=3)),
    "packing": lambda _: DataLoader(Noisy(SIZE), batch_sampler=ls.PackingSampler("lengths", 64)),
    "bucket": lambda _: DataLoader(Noisy(SIZE), batch_sampler=ls.BucketSampler("lengths", batch_size=4)),
    "mixture": lambda _: mixture({SIZE + 10: [1, 1]}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_resumes_exactly(name):
    assert_resumes((5, 29), data=with_loader(LOADERS[name]), max_epochs=2)


def test_a_schedule_counts_what_was_trained_on_and_not_what_workers_read_ahead():
    data = with_loader(lambda _: mixture({0: [1, 0], 30: [0, 1]}, num_workers=1))
    whole = assert_resumes((4,), data=data, limit_train_batches=3, max_epochs=4)
    assert [index < 20 for _, batch in whole.model.seen for index in batch] == [True] * 30 + [False] * 18


def run_each(resumed):
    seen = {}
    for name, make in LOADERS.items():
        part = {"resume": f"{name}.ckpt"} if resumed else {"callbacks": [Saver(3, f"{name}.ckpt")], "raises": Crash}
        outcome = train(with_loader(make), **ddp(max_epochs=2, limit_val_batches=0, **part))
        seen[name] = [[batch for epoch, batch in outcome.model.seen if epoch == number] for number in range(2)]
    return seen


def test_each_continues_on_other_ranks_with_what_was_left():
    before, after = on_ranks(2, run_each, False), on_ranks(3, run_each, True)
    for name in LOADERS:
        counts = Counter(index for rank in before + after for batch in rank[name][0] for index in batch)
        padding = {index for rank in after[1:] for index in rank[name][0][-1]}
        assert sorted(counts) == list(range(SIZE)) and {index for index in counts if counts[index] > 1} <= padding
    longest = [[Noisy(SIZE).lengths[batch].max() for batch in rank["bucket"][1]] for rank in after]
    assert np.ptp(longest, axis=0).max() <= 3


def test_a_second_loader_around_a_trainers_buckets_leaves_their_order_alone():
    def orders(**hooks):
        sampler = ls.BucketSampler("lengths", batch_size=4)
        hooks = {place: lambda _: ls.BatchSampler(sampler, None, rank=0, world_size=3) for place in hooks}
        data = with_loader(lambda _: DataLoader(Noisy(SIZE), batch_sampler=sampler))
        return train(data, lambda: Net(at=hooks), max_epochs=2, limit_train_batches=9).model.seen

    assert orders(step=True) == orders()
