"""The loader, saving and loading, and YAML. Times are per sample unless marked as totals."""

import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from harness import Case, Side, drain
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import lsamplers as ls

RESUME_SIZES = (10**4, 10**5, 10**6, 10**7, 10**9, 10**12)
SHUFFLED = {"batch_size": 256, "shuffle": True}


class Ordinary(data.Dataset):
    """50 µs of work for each sample."""

    def __init__(self, size: int, shape: tuple[int, ...] = (64,)) -> None:
        self.size, self.sample = size, torch.randn(shape)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        until = time.perf_counter() + 50e-6
        while time.perf_counter() < until:
            pass
        return self.sample, index % 10


class OrdinaryStream(data.IterableDataset):
    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        return map(Ordinary(4096).__getitem__, range(4096))


def both(name: str, dataset: object, units: int, target: float | None, **options: object) -> Case:
    ours, peer = (
        Side(lambda kind=kind: drain(kind(dataset, **options)), units) for kind in (ls.ResumableLoader, data.DataLoader)
    )
    # Three processes on two cores vary by a tenth from one run to the next, so they need many rounds.
    return Case(name, ours, "DataLoader", peer, target, seconds=15 if options.get("num_workers") else 3)


def memmap_of(rows: np.ndarray) -> np.memmap:
    with tempfile.TemporaryFile() as file:
        rows.tofile(file)
        return np.memmap(file, rows.dtype, "r+", shape=rows.shape)


def loaders(_: Path | None) -> Iterator[Case]:
    rows, labels = torch.randn(200_000, 64), torch.randint(10, (200_000,))
    tensors, arrays = data.TensorDataset(rows, labels), ls.ArrayDataset({"x": rows.numpy(), "y": labels.numpy()})
    in_memory = {
        "`TensorDataset`": (tensors, 30),
        "`TensorDataset` under `Subset`": (data.random_split(tensors, [0.9, 0.1])[0], 25),
        "`ArrayDataset`": (arrays, 30),
        "a bare tensor": (rows, 20),
        "a NumPy array": (rows.numpy(), 20),
        "a memmap": (memmap_of(rows.numpy()), 20),
    }
    for name, (dataset, target) in in_memory.items():
        yield both(f"{name}, rows of 64 floats, batches of 256", dataset, len(dataset), target, **SHUFFLED)
    yield both("`TensorDataset` with `pin_memory`", tensors, len(tensors), 20, pin_memory=True, **SHUFFLED)
    yield both("`TensorDataset`, batches of 4,096", tensors, len(tensors), 20, batch_size=4096, shuffle=True)
    yield both(
        "`TensorDataset`, batches of 1", data.Subset(tensors, range(10_000)), 10_000, None, batch_size=1, shuffle=True
    )
    for batch, workers in [(32, 0), (32, 2), (256, 0), (256, 2), (1, 0)]:
        size, name = 4096 * (workers or 1), f"ordinary dataset, batches of {batch}, {workers} workers"
        yield both(
            name, Ordinary(size), size, 0.98 if batch > 1 else 0.8, batch_size=batch, shuffle=True, num_workers=workers
        )
    for workers in (0, 2):
        yield both(
            f"stream, batches of 32, {workers} workers",
            OrdinaryStream(),
            4096 * (workers or 1),
            0.98,
            batch_size=32,
            num_workers=workers,
        )


def resume_case(size: int) -> Case:
    def resumed(kind: type, state: dict) -> Side:
        def work() -> None:
            loader = kind(range(size), 256, shuffle=True)
            loader.load_state_dict(state)
            next(iter(loader))

        return Side(work)

    ours = ls.ResumableLoader(range(size), 256, shuffle=True)
    ours.skip(size // 512)
    name, ours_side = f"resume in the middle of {size:,} (total)", resumed(ls.ResumableLoader, ours.state_dict())
    if size > 10**7:
        return Case(name, ours_side)
    peer = StatefulDataLoader(range(size), 256, shuffle=True, collate_fn=len)
    drain(islice(peer, size // 512))
    return Case(
        name,
        ours_side,
        "StatefulDataLoader",
        resumed(StatefulDataLoader, peer.state_dict()),
        1000 if size == 10**7 else None,
    )


def resuming(_: Path | None) -> Iterator[Case]:
    yield from map(resume_case, RESUME_SIZES)
    loaders = [kind(range(10**6), 256, shuffle=True) for kind in (ls.ResumableLoader, StatefulDataLoader)]
    for loader in loaders:
        next(iter(loader))
    yield Case("`state_dict()` (total)", Side(loaders[0].state_dict), "StatefulDataLoader", Side(loaders[1].state_dict))
    config = Path(__file__).parents[1] / "configs" / "random.yaml"
    build = ls.ResumableDataModule.from_config
    yield Case("`from_config` (total)", Side(lambda: build(config, train=range(10**6))))
