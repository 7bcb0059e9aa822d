"""Every kind of loader, and the streams and foreign samplers in them."""

import itertools
import random
from functools import partial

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


class Lazy:
    """Batches from a private generator and a cursor for each class, one at a time."""

    def __init__(self):
        self.generator, self.cursors = random.Random(3), dict.fromkeys(range(5), 0)

    def __len__(self):
        return 8

    def __iter__(self):
        for _ in range(8):
            chosen = self.generator.sample(range(5), 2)
            for each in chosen:
                self.cursors[each] += 2
            yield [each + 5 * ((self.cursors[each] + turn) % 6) for each in chosen for turn in range(2)]


class Tiles:
    """Has no length, and takes keys."""

    def __getitem__(self, key):
        return Noisy(99)[key[0].start + len(key[1])]


class Windows:
    def __len__(self):
        return 30

    def __iter__(self):
        return iter([(slice(start, start + 8), "") for start in torch.randperm(30).tolist()])


class Endless:
    def __iter__(self):
        while True:
            yield from np.random.permutation(30)


class PrivatelyNoisy(Noisy):
    def __init__(self):
        super().__init__(30, noise=False)
        self.transforms = [{"numpy": np.random.default_rng(1), "python": random.Random(2)}]
        self.transforms += [partial(torch.rand, generator=torch.Generator().manual_seed(3))]

    def __getitem__(self, index):
        sample, (held, draw) = super().__getitem__(index), self.transforms
        return {**sample, "x": sample["x"] + held["numpy"].random() + held["python"].random() + draw(4)}


class CountsPasses(data.IterableDataset):
    def __init__(self):
        self.passes, self.order, self.generator = 0, list(range(32)), np.random.RandomState(4)

    def __iter__(self):
        worker, workers = worker_place()
        self.generator.shuffle(self.order)
        self.passes += 1
        return (Noisy(99)[index + self.passes] for index in self.order[worker::workers])


class OwnItems(data.IterableDataset):
    """Starts over whenever it is iterated."""

    def __iter__(self):
        self.left = torch.randperm(30).tolist()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return Noisy(30)[self.left.pop()]


class Batches:
    """No DataLoader, and without a length."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        for indices in (torch.randperm(30) + self.passes).split(4):
            yield data.default_collate([Noisy(99)[int(index)] for index in indices])
        self.passes += 1


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        yield from self.loader


def own_iteration(loader):
    return DataLoader.__iter__(loader)


def stateful(dataset, shuffle=True, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    generator = torch.Generator().manual_seed(0)
    return StatefulDataLoader(dataset, batch_size=4, shuffle=shuffle, generator=generator, **options)


class SeedsItself(data.IterableDataset):
    """Workers agree on each shard's shuffle through the global generator, and then take every other row."""

    def __iter__(self):
        worker, workers = worker_place()
        random.seed(42)
        for shard in range(3):
            rows = random.sample(range(10 * shard, 10 * shard + 10), 10)
            yield from map(Noisy(30, noise=False).__getitem__, rows[worker::workers])


class SharesInitialSeed(data.IterableDataset):
    def __iter__(self):
        worker, workers = worker_place()
        rows = random.Random(torch.initial_seed() - worker).sample(range(30), 30)
        return map(Noisy(30).__getitem__, rows[worker::workers])


def noisy_collate(items):
    batch = data.default_collate(items)
    return {**batch, "x": batch["x"] + 0.1 * (torch.rand(1) + np.random.rand() + random.random())}


class Records(data.IterableDataset):
    def __iter__(self):
        return iter(np.array([(index, str(index)) for index in range(30)], [("index", int), ("name", object)]))


class UnevenWorkers(data.IterableDataset):
    """The first worker's share ends early."""

    done = 0

    def __iter__(self):
        worker, _ = worker_place()
        while self.done < (4, 28)[worker]:
            self.done += 1
            yield Noisy(99)[50 * worker + self.done]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Cycled(Wrapper):
    def __len__(self):
        return 2 * len(self.loader)

    def __iter__(self):
        return itertools.chain(self.loader, self.loader)


class Restarting:
    """Holds an iterator, but a new one for each pass."""

    def __init__(self, loader):
        self.loader, self.iterators = loader, {}

    def __len__(self):
        return 8

    def __iter__(self):
        if not self.loader:
            raise ValueError
        self.reset()
        return itertools.islice(self.iterators[0], 8)

    def reset(self):
        for key in range(1):
            self.iterators[key] = iter(self.loader)


class StatefulWrapper(Wrapper):
    """Its generator makes the inner iterator, which draws a seed, only when the first batch is asked for."""

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


class ShufflesFirst(data.IterableDataset):
    """Its opening lines draw from the global generators, also when it starts from a state."""

    def __init__(self, size=32):
        self.size, self.done = size, 0

    def __iter__(self):
        order = torch.randperm(self.size).tolist()
        while self.done < self.size:
            self.done += 1
            yield Noisy(self.size)[order[self.done - 1]]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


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
    "lazy_batches": lambda d: DataLoader(d, batch_sampler=Lazy()),
    "stream_is_its_iterator": lambda d: DataLoader(OwnItems(), 4),
    "keys": lambda d: DataLoader(Tiles(), 4, sampler=Windows()),
    "private_generators": lambda d: shuffled(PrivatelyNoisy()),
    "stream_that_counts": lambda d: DataLoader(CountsPasses(), 4),
    "stream_that_counts_in_workers": lambda d: DataLoader(CountsPasses(), 4, num_workers=2, persistent_workers=True),
    "stream": lambda d: DataLoader(Items(), 4),
    "stream_with_length": lambda d: DataLoader(SizedItems(), 4),
    "stream_with_workers": lambda d: DataLoader(Items(), 4, num_workers=2),
    "stream_sampler": lambda d: ResumableLoader(Items(), 4, sampler=ls.StreamSampler(26), num_workers=2),
    "stream_seeds_itself": lambda d: DataLoader(SeedsItself(), 4, collate_fn=noisy_collate),
    "stream_with_random_collate": lambda d: DataLoader(Items(), 4, num_workers=1, collate_fn=noisy_collate),
    "stream_of_records": lambda d: DataLoader(
        Records(), 4, collate_fn=lambda rows: data.default_collate([d[int(row["index"])] for row in rows])
    ),
    "stream_beside_indices": lambda d: [shuffled(Noisy(12)), DataLoader(Items(), 4)],
}
# Those that are read as they are.
UNADOPTED = {
    "iterable": lambda d: Batches(),
    "without_length": lambda d: type("Own", (DataLoader,), {"__iter__": own_iteration})(
        d, 4, sampler=InPlace(list(range(30)))
    ),
    "wrapper": lambda d: Wrapper(shuffled(PrivatelyNoisy())),
    "wrapper_with_workers": lambda d: Wrapper(shuffled(PrivatelyNoisy(), num_workers=2, persistent_workers=True)),
    "stateful": stateful,
    "stateful_with_workers": lambda d: stateful(d, num_workers=2),
    "stateful_weighted": lambda d: stateful(d, None, sampler=data.WeightedRandomSampler(d.weights, 30)),
    "stateful_snapshots": lambda d: stateful(d, num_workers=2, snapshot_every_n_steps=4),
    "stateful_uneven_workers": lambda d: stateful(UnevenWorkers(), None, num_workers=2),
    "stateful_stream_without_state": lambda d: stateful(Items(), None, num_workers=2),
    "iterated_twice": lambda d: Cycled(shuffled(Noisy(16), num_workers=1)),
    "restarting": lambda d: Restarting(shuffled(Noisy(50))),
    "cycled": lambda d: [shuffled(d), stateful(Noisy(10)), Wrapper(shuffled(Noisy(11)))],
}


class OwnStream(IterableDataset):
    """Rank 1's ends early."""

    def __iter__(self):
        rank = torch.distributed.get_rank()
        return (Noisy(200)[100 * rank + index] for index in range(24 - 4 * rank))
