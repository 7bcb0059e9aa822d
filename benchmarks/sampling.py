"""Samplers on their own. Times are per index, and include building the sampler."""

from collections.abc import Callable, Iterator
from itertools import chain, count, islice, repeat
from pathlib import Path

import grain
import numpy as np
import torch
from harness import Case, Side, drain
from pytorch_metric_learning import samplers as pml
from torch.utils import data

import lsamplers as ls

SEEDS = count()  # a new seed for every run, so that no table is reused
RANDOM = np.random.default_rng(0)


def shuffled(size: int) -> ls.RandomSampler:
    return ls.RandomSampler(size, seed=next(SEEDS))


def torch_batches(size: int, batch: int, **options: object) -> Side:
    return Side(lambda: drain(data.BatchSampler(data.RandomSampler(range(size), **options), batch, False)), size)


def shuffling(_: Path | None) -> Iterator[Case]:
    for size, batch, target in [
        (50_000, 256, 2),
        (1_280_000, 256, 3),
        (10**7, 256, 4),
        (70_001, 1, 2),
        (777_777, 4096, 2),
        (5003, 32, 2),
    ]:
        ours = Side(lambda size=size, batch=batch: drain(ls.BatchSampler(shuffled(size), batch)), size)
        yield Case(
            f"shuffled batches of {batch:,}, {size:,} samples", ours, "torch", torch_batches(size, batch), target
        )
    size = 1_280_000
    single = Side(lambda: drain(data.RandomSampler(range(size))), size)
    yield Case("single indices, 1,280,000", Side(lambda: drain(shuffled(size)), size), "torch", single, 2)

    def by_next() -> None:
        sampler = shuffled(size)
        drain(iter(lambda: sampler.next(256), None))

    def endless() -> None:
        sampler = ls.EndlessBatchSampler(size, seed=next(SEEDS))
        drain(sampler.get_next(256) for _ in range(size // 256))

    batches, drawn = torch_batches(size, 256), torch_batches(size, 256, replacement=True)
    yield Case("`next(256)`, 1,280,000", Side(by_next, size), "torch", batches, 2)
    yield Case("`EndlessBatchSampler.get_next(256)`", Side(endless, size), "torch", batches, 2)
    yield Case(
        "`SimpleBatchSampler`",
        Side(lambda: drain(ls.SimpleBatchSampler(256, 1, size=size, seed=next(SEEDS))), size),
        "torch",
        batches,
        2,
    )
    yield Case(
        "`EpochBatchSampler`", Side(lambda: drain(ls.EpochBatchSampler(256, 5000, size=size)), size), "torch", drawn, 2
    )
    in_order = Side(lambda: drain(data.BatchSampler(data.SequentialSampler(range(size)), 256, False)), size)
    yield Case(
        "sequential batches of 256",
        Side(lambda: drain(ls.BatchSampler(ls.SequentialSampler(size), 256)), size),
        "torch",
        in_order,
        2,
    )
    wrapped = Side(lambda: drain(ls.BatchSampler(ls.WrappedSampler(data.RandomSampler(range(size))), 256)), size)
    yield Case("`WrappedSampler` around torch's shuffle", wrapped, "unwrapped", batches)
    tiny = Side(lambda: drain(data.RandomSampler(range(100))))
    yield Case("a whole epoch of 100 samples (total)", Side(lambda: drain(shuffled(100))), "torch", tiny)


def sharding(_: Path | None) -> Iterator[Case]:
    for size, world, target in [(1_280_000, 8, 8), (12_800_000, 64, 8), (12_800_000, 1024, 8)]:

        def ours(size: int = size, world: int = world) -> None:
            drain(ls.BatchSampler(shuffled(size), 256, rank=world // 2, world_size=world))

        def peer(size: int = size, world: int = world) -> None:
            drain(data.BatchSampler(data.DistributedSampler(range(size), world, world // 2), 256, False))

        share = size // world
        yield Case(
            f"one rank of {world:,}, {size:,} samples",
            Side(ours, share),
            "DistributedSampler",
            Side(peer, share),
            target,
        )
    flat = Side(lambda: drain(ls.BatchSampler(shuffled(1024 * 160_000), 256, rank=512, world_size=1024)), 160_000)
    yield Case("one rank of 1,024, with as many samples each as above for 8", flat)
    places = RANDOM.integers(0, 10**9 // 256, 200).tolist()
    loader, source = ls.ResumableLoader(range(10**9), 256, shuffle=True), grain.MapDataset.range(10**9).shuffle(seed=0)
    by_place = Side(lambda: drain(loader.indices_at(0, place) for place in places), 200 * 256)
    from_grain = Side(lambda: drain(source[place * 256 + at] for place in places[:20] for at in range(256)), 20 * 256)
    order = loader.sampler.order
    by_position = Side(lambda: drain(order(0, np.arange(256) + 256 * place).tolist() for place in places), 200 * 256)
    yield Case("random access by batch, 10^9 samples, `sampler.order`", by_position, "grain", from_grain, 50)
    yield Case("the same through `loader.indices_at`", by_place, "grain", from_grain, 50)


def weighting(_: Path | None) -> Iterator[Case]:
    for size, spread, targets in [(10**6, 1, (3, 2)), (10**7, 1, (2, 2)), (30_011, 12, (2, 2))]:
        weights = torch.from_numpy(RANDOM.random(size) ** spread + 1e-12)
        for replacement, target in zip((True, False), targets, strict=True):
            ours = Side(
                lambda w=weights, r=replacement: drain(ls.WeightedSampler(w, replacement=r, seed=next(SEEDS))), size
            )
            peer = Side(lambda w=weights, r=replacement: drain(data.WeightedRandomSampler(w, len(w), r)), size)
            name = f"weighted, {size:,}{' skewed' * (spread > 1)}, with{'out' * (not replacement)} replacement"
            yield Case(name, ours, "torch", peer, target)


def first(count: int, make: Callable[[], object]) -> Side:
    return Side(lambda: drain(islice(make(), count)), count)


def classes(folder: Path | None) -> Iterator[Case]:
    shapes = {
        "100 classes of 600": np.full(100, 600),
        "1,000 skewed classes": 5000 // np.arange(1, 1001),
        "11,318 classes of 5": np.full(11_318, 5),
    }
    shapes |= {
        path.name.split("_train")[0]: np.loadtxt(path, int)
        for path in sorted(folder.glob("*counts.txt") if folder else ())
    }
    for name, counts in shapes.items():
        labels = np.repeat(np.arange(len(counts)), counts)
        peer = first(51_200, lambda labels=labels: pml.MPerClassSampler(labels, 4, 128, 51_200))
        for balance in ("classes", "samples"):

            def epochs(labels: np.ndarray = labels, balance: str = balance) -> Iterator[int]:
                return chain.from_iterable(
                    repeat(ls.MPerClassSampler(labels, 4, 128, balance=balance, seed=next(SEEDS)))
                )

            # At least as many indices as the peer draws, and a whole epoch up to a million.
            ours = first(np.clip(len(ls.MPerClassSampler(labels, 4, 128, balance=balance)), 51_200, 10**6), epochs)
            yield Case(f"m per class, {name}, by {balance}", ours, "pytorch-metric-learning", peer, 10)
    many = RANDOM.integers(0, 10**6, 10**7)
    for balance in ("classes", "samples"):
        ready = Side(lambda b=balance: ls.MPerClassSampler(many, 4, 128, balance=b).next(128))
        yield Case(f"first batch, 10^7 labels in 10^6 classes, by {balance} (total)", ready)


def mixing(_: Path | None) -> Iterator[Case]:
    weights = list(range(1, 11))
    for size in (100_000, 1_000_000):

        def mixed(size: int = size) -> Iterator[int]:
            parts = [grain.MapDataset.range(size).shuffle(seed=n).repeat() for n in range(10)]
            return map(grain.MapDataset.mix(parts, weights).__getitem__, count())

        ours = first(10**6, lambda size=size: ls.MixtureSampler([size] * 10, weights, seed=next(SEEDS)))
        yield Case(f"mixture of 10 sources of {size:,}", ours, "grain", first(20_000, mixed), 20)
    stages = {100_000 * stage + 7: np.roll(weights, stage) for stage in range(1, 10)}
    ours = first(10**6, lambda: ls.MixtureSampler([10**6] * 10, weights, schedule=stages, seed=next(SEEDS)))
    yield Case("the same with a schedule of 10 stages", ours, "grain, without one", first(20_000, mixed), 20)
    yield Case("first batch, 100 sources of 10^8 (total)", Side(lambda: ls.MixtureSampler([10**8] * 100).next(256)))


def sorted_pools(lengths: list[int], batch: int) -> list[list[int]]:
    """What people write by hand, since no peer has a bucketing sampler: sort pools of 50 batches."""
    pools = data.BatchSampler(data.RandomSampler(lengths), 50 * batch, False)
    batches = [
        each for pool in pools for each in data.BatchSampler(sorted(pool, key=lengths.__getitem__), batch, False)
    ]
    return [batches[at] for at in torch.randperm(len(batches)).tolist()]


def bucketing(folder: Path | None) -> Iterator[Case]:
    shapes = {f"{size:,} lengths": RANDOM.lognormal(4, 0.5, size).astype(int) for size in (10_000, 100_003, 10**6)}
    shapes |= {
        path.name.split("_train")[0]: np.loadtxt(path, int)
        for path in sorted(folder.glob("*lengths.txt") if folder else ())
    }
    for name, lengths in shapes.items():
        peer = Side(lambda listed=lengths.tolist(): sorted_pools(listed, 32), len(lengths))  # noqa: B008
        for limit in ({"batch_size": 32}, {"max_tokens": 4096}):
            padded = sum(len(batch) * lengths[batch].max() for batch in ls.BucketSampler(lengths, seed=0, **limit))
            ours = Side(
                lambda lengths=lengths, limit=limit: drain(ls.BucketSampler(lengths, seed=next(SEEDS), **limit)),
                len(lengths),
            )
            yield Case(
                f"buckets by {next(iter(limit))}, {name} ({1 - lengths.sum() / padded:.1%} padding)",
                ours,
                "sorted pools",
                peer,
                2 if len(lengths) >= 100_000 else 1.2,
            )
    many = RANDOM.lognormal(4, 0.5, 10**7).astype(int)
    yield Case("first batch, 10^7 lengths (total)", Side(lambda: ls.BucketSampler(many, max_tokens=4096).next(1)))


def scaling(_: Path | None) -> Iterator[Case]:
    """Each sampler beside itself at a tenth of the size. Growing by half is a ratio of 0.67."""
    numbers, weights = RANDOM.integers(1, 10**4, 10**7), RANDOM.random(10**7)
    makers = {
        "shuffled": shuffled,
        "weighted": lambda size: ls.WeightedSampler(weights[:size]),
        "weighted without replacement": lambda size: ls.WeightedSampler(weights[:size], replacement=False),
        "m per class, by classes": lambda size: ls.MPerClassSampler(numbers[:size], 4, 128, size),
        "m per class, by samples": lambda size: ls.MPerClassSampler(numbers[:size], 4, 128, size, balance="samples"),
        "mixture": lambda size: ls.MixtureSampler([size // 10] * 10),
        "buckets": lambda size: ls.BucketSampler(numbers[:size], batch_size=32),
        "shards": lambda size: ls.ShardSampler([size // 100] * 100),
        "packs": lambda size: ls.PackingSampler(numbers[:size], 32_768),
    }
    for name, make in makers.items():
        large, small = (Side(lambda make=make, size=size: drain(make(size)), size) for size in (10**7, 10**6))
        yield Case(f"{name}, 10^7 samples", large, "at 10^6", small, 0.67)
