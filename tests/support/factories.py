"""One list that every sampler joins. A factory takes a size and a seed, and `resize` says how to reset to a size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import lsamplers as ls
from lsamplers.samplers.families.subset import SubsetSampler


def labels(size):
    return np.arange(size) ** 2 % 11 % 5


def weights(size):
    return np.arange(size) % 7 + 0.5


def lengths(size):
    return np.arange(size) * 13 % 17 + 1


def parts(size):
    return [size // 4, size - size // 4]


def shards(size):
    return np.diff(size * np.arange(8) ** 2 // 49)


class Foreign:
    def __init__(self, size, batch_size=None):
        self.size, self.batch_size = size, batch_size

    def __iter__(self):
        # From the legacy generator, whose stream NumPy never changes.
        order = np.random.permutation(self.size)
        return iter(
            [batch.tolist() for batch in torch.tensor(order).split(self.batch_size)] if self.batch_size else order
        )


@dataclass
class Factory:
    make: Callable
    resize: Callable | None = lambda size: {"new_size": size}


def by(name, column):
    return lambda size: {name: column(size)}


FACTORIES = {
    "sequential": Factory(lambda n, seed: ls.SequentialSampler(n)),
    "random": Factory(lambda n, seed: ls.RandomSampler(n, seed=seed)),
    "random_replacement": Factory(lambda n, seed: ls.RandomSampler(n, seed=seed, replacement=True)),
    "random_epoch_size": Factory(lambda n, seed: ls.RandomSampler(n, seed=seed, epoch_size=27)),
    "batch": Factory(lambda n, seed: ls.BatchSampler(ls.RandomSampler(n, seed=seed), 4)),
    "batch_rank_1_of_3": Factory(
        lambda n, seed: ls.BatchSampler(ls.RandomSampler(n, seed=seed), 3, rank=1, world_size=3, pad=False)
    ),
    "m_per_class": Factory(lambda n, seed: ls.MPerClassSampler(labels(n), 2, 4, seed=seed), by("labels", labels)),
    "m_per_class_short": Factory(
        lambda n, seed: ls.MPerClassSampler(labels(n), 2, 6, 12, seed=seed), by("labels", labels)
    ),
    "m_per_class_samples": Factory(
        lambda n, seed: ls.MPerClassSampler(labels(n), 2, 4, balance="samples", seed=seed), by("labels", labels)
    ),
    "endless": Factory(lambda n, seed: ls.EndlessBatchSampler(n, seed=seed)),
    "epoch_batch": Factory(lambda n, seed: ls.EpochBatchSampler(4, 9, size=n, seed=seed)),
    "simple_batch": Factory(lambda n, seed: ls.SimpleBatchSampler(4, 2, size=n, seed=seed)),
    "stream": Factory(lambda n, seed: ls.StreamSampler(n)),
    "weighted": Factory(lambda n, seed: ls.WeightedSampler(weights(n), seed=seed), by("weights", weights)),
    "weighted_unique": Factory(
        lambda n, seed: ls.WeightedSampler(weights(n), 15, False, seed=seed), by("weights", weights)
    ),
    "mixture": Factory(lambda n, seed: ls.MixtureSampler(parts(n), [1, 2], seed=seed), by("sizes", parts)),
    "bucket": Factory(lambda n, seed: ls.BucketSampler(lengths(n), batch_size=4, seed=seed), by("lengths", lengths)),
    "bucket_tokens": Factory(
        lambda n, seed: ls.BucketSampler(lengths(n), max_tokens=40, seed=seed), by("lengths", lengths)
    ),
    "bucket_neighbours": Factory(
        lambda n, seed: ls.BucketSampler(lengths(n), batch_size=2, neighbours=3, seed=seed), by("lengths", lengths)
    ),
    "mixture_schedule": Factory(
        lambda n, seed: ls.MixtureSampler(
            parts(n), [1, 2], schedule={25: [3, 1], 40: [0, 1], 5000: [1, 1]}, names=["a", "b"], seed=seed
        ),
        by("sizes", parts),
    ),
    "packing": Factory(lambda n, seed: ls.PackingSampler(lengths(n), 40, seed=seed), by("lengths", lengths)),
    "shard": Factory(lambda n, seed: ls.ShardSampler(shards(n), window=3, seed=seed), by("sizes", shards)),
    "shard_rank_1_of_3": Factory(
        lambda n, seed: ls.BatchSampler(ls.ShardSampler(shards(n), window=4, seed=seed), 3, rank=1, world_size=3),
        by("sizes", shards),
    ),
    "subset": Factory(lambda n, seed: SubsetSampler(np.arange(0, n, 2), seed=seed), None),
    "wrapped": Factory(lambda n, seed: ls.WrappedSampler(Foreign(n), seed=seed), None),
    "wrapped_batches": Factory(lambda n, seed: ls.WrappedSampler(Foreign(n, 4), seed=seed), None),
}
