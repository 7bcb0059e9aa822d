"""Every kind of loader, and the streams and foreign samplers in them."""

import itertools

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import lsamplers as ls
from lsamplers import ResumableLoader
from tests.support.lab import Noisy, shuffled


def worker_place():
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


class Seekable(IterableDataset):
    def __init__(self, size=2000):
        self.size, self.next, self.read = size, 0, 0

    def __iter__(self):
        worker, workers = worker_place()
        while (index := self.next * workers + worker) < self.size:
            self.next, self.read = self.next + 1, self.read + 1
            yield torch.tensor([index, torch.rand(1).item()])
        self.next = 0

    def state_dict(self):
        return {"next": np.int64(self.next)}

    def load_state_dict(self, state):
        self.next = int(state["next"])


class Reshuffling(Seekable):
    passes = 0

    def __iter__(self):
        order = np.random.RandomState(self.passes).permutation(self.size)
        yield from (torch.tensor([order[int(item[0])], item[1]]) for item in super().__iter__())
        self.passes += 1

    def state_dict(self):
        return {**super().state_dict(), "passes": self.passes}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.passes = state["passes"]


class InPlace:
    def __init__(self, held, shuffler=np.random):
        self.held, self.shuffler = held, shuffler

    def __iter__(self):
        parts = list(self.held.values()) if isinstance(self.held, dict) else [self.held]
        for part in parts:
            self.shuffler.shuffle(part.numpy() if torch.is_tensor(part) else part)
        return itertools.chain(*parts)


class Items(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        order = range(30) if info is None else range(info.id, 30, info.num_workers)
        return (Noisy(30)[index] for index in order)


class SizedItems(Items):
    def __len__(self):
        return 30


def hierarchical(dataset):
    from pytorch_metric_learning.samplers import HierarchicalSampler
    from pytorch_metric_learning.utils import common_functions

    labels = np.stack([np.arange(30) % 6, np.arange(30) % 6 // 2], axis=1)
    assert common_functions.NUMPY_RANDOM is np.random
    return DataLoader(dataset, batch_sampler=HierarchicalSampler(labels, 4, 1, batches_per_super_tuple=3))


LOADERS = {
    "unshuffled": lambda d: DataLoader(d, 4),
    "drop_last": lambda d: shuffled(d, drop_last=True),
    "generator": lambda d: shuffled(d, generator=torch.Generator()),
    "resumable": lambda d: ResumableLoader(d, 4, shuffle=True),
    "epoch_size": lambda d: DataLoader(d, 4, sampler=ls.RandomSampler(epoch_size=26)),
    "batch_sampler": lambda d: DataLoader(d, batch_sampler=ls.BatchSampler(ls.RandomSampler(d), 4)),
    "m_per_class": lambda d: DataLoader(d, 4, sampler=ls.MPerClassSampler("targets", 2)),
    "m_per_class_samples": lambda d: DataLoader(d, 4, sampler=ls.MPerClassSampler(d.targets, 2, 4, balance="samples")),
    "epoch_batch": lambda d: DataLoader(d, batch_sampler=ls.EpochBatchSampler(4, 7)),
    "simple_batch": lambda d: DataLoader(d, batch_sampler=ls.SimpleBatchSampler(8, 2)),
    "weighted": lambda d: DataLoader(d, 4, sampler=ls.WeightedSampler("weights", replacement=False)),
    "mixture": lambda d: DataLoader(data.ConcatDataset([d, Noisy(6)]), 4, sampler=ls.MixtureSampler(weights=[1, 1])),
    "mixture_drop_last": lambda d: DataLoader(d, 4, sampler=ls.MixtureSampler([20, 10], [1, 1]), drop_last=True),
    "bucket": lambda d: DataLoader(d, batch_sampler=ls.BucketSampler("lengths", max_tokens=70)),
    "torch_weighted": lambda d: DataLoader(d, 4, sampler=data.WeightedRandomSampler(d.weights, 30)),
    "torch_subset": lambda d: DataLoader(d, 4, sampler=data.SubsetRandomSampler(range(3, 30))),
    "hierarchical": hierarchical,
    "shuffled_in_place": lambda d: DataLoader(d, 4, sampler=InPlace(list(range(30)))),
    "stream": lambda d: DataLoader(Items(), 4),
    "stream_with_length": lambda d: DataLoader(SizedItems(), 4),
    "stream_with_workers": lambda d: DataLoader(Items(), 4, num_workers=2),
    "stream_sampler": lambda d: ResumableLoader(Items(), 4, sampler=ls.StreamSampler(26), num_workers=2),
    "stream_beside_indices": lambda d: [shuffled(Noisy(12)), DataLoader(Items(), 4)],
}
