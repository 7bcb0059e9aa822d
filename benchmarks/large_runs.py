"""Shards and packs. Times are per row or document, and include building the sampler.

MosaicML's `streaming` pins an old NumPy, so it is in no extra. Its rows are left out unless it can be imported.
"""

import tempfile
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from harness import Case, Side, drain
from pyarrow import parquet
from sampling import SEEDS, shuffled
from trl import pack_dataset

import lsamplers as ls

GROUPS, ROWS, TOKENS, WINDOW = 256, 1000, 128, 16


def read_rows(path: Path, order: Callable[[], Iterable[int]], rows: int = GROUPS * ROWS) -> Side:
    def read() -> None:
        file = parquet.ParquetFile(path)

        @lru_cache(2 * WINDOW + 4)
        def load(group: int) -> np.ndarray:
            tokens = file.read_row_group(group, use_threads=False)["tokens"].combine_chunks()
            return tokens.flatten().to_numpy().reshape(ROWS, TOKENS)

        drain(load(index // ROWS)[index % ROWS] for index in islice(order(), rows))

    return Side(read, rows)


def shards(_: Path | None) -> Iterator[Case]:
    random, sizes = np.random.default_rng(0), np.full(GROUPS, ROWS)

    def ours() -> ls.ShardSampler:
        return ls.ShardSampler(sizes, window=WINDOW, seed=next(SEEDS))

    with tempfile.TemporaryDirectory() as folder:
        path, tokens = Path(folder) / "rows.parquet", random.integers(0, 50_000, GROUPS * ROWS * TOKENS, np.int32)
        table = pa.table({"tokens": pa.FixedSizeListArray.from_arrays(tokens, TOKENS)})
        parquet.write_table(table, path, row_group_size=ROWS)
        name = f"Parquet rows from {GROUPS} groups behind a cache of {2 * WINDOW + 4}"
        everywhere = read_rows(path, partial(shuffled, GROUPS * ROWS), 300)
        yield Case(name, read_rows(path, ours), "a global shuffle", everywhere, 50)
        if find_spec("streaming"):
            from streaming.base.shuffle import get_shuffle

            def mosaic() -> list[int]:
                # Its default algorithm. Its default block would hold all of this file.
                return get_shuffle("py1e", sizes, 1, next(SEEDS), 0, WINDOW * ROWS).tolist()

            yield Case(name, read_rows(path, ours), "MosaicML's order", read_rows(path, mosaic), 1, seconds=10)
            alone, peer = (Side(lambda make=make: drain(make()), GROUPS * ROWS) for make in (ours, mosaic))
            yield Case("that order alone", alone, "MosaicML", peer)
    many = random.integers(500_000, 1_500_000, 10**5).tolist()
    state = {**ls.ShardSampler(many).state_dict(), "epoch": 3, "cursor": sum(many) // 2}

    def first_batch() -> None:
        sampler = ls.ShardSampler(many)
        sampler.load_state_dict(state)
        sampler.next(256)

    yield Case("first batch of a resume, 10^11 samples in 10^5 shards (total)", Side(first_batch))


def sorted_best_fit(lengths: list[int], cap: int) -> list[list[int]]:
    """What people write by hand: longest first, each into the fullest pack that has room."""
    packs, rooms, with_room = [], [], [[] for _ in range(cap + 1)]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        at = bisect_left(rooms, lengths[index])
        if at == len(rooms):
            room, pack = cap, []
            packs.append(pack)
        else:
            room = rooms[at]
            pack = with_room[room].pop()
            if not with_room[room]:
                del rooms[at]
        pack.append(index)
        room -= lengths[index]
        if not with_room[room]:
            insort(rooms, room)
        with_room[room].append(pack)
    return packs


def trl_packs(lengths: np.ndarray, cap: int) -> Callable[[], datasets.Dataset]:
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    documents = datasets.Dataset(
        pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))})
    )
    return partial(pack_dataset, documents, cap)


def packing(folder: Path | None) -> Iterator[Case]:
    datasets.disable_progress_bars()
    random = np.random.default_rng(0)
    shapes = {
        "10^6 log-normal lengths": (random.lognormal(5.5, 1, 10**6).clip(1, 2048).astype(int), 2048),
        "10^6 uniform lengths": (random.integers(1, 2049, 10**6), 2048),
    }
    for path in sorted(folder.glob("*lengths.txt") if folder else ()):
        shapes[path.name.split("_train")[0]] = np.loadtxt(path, int), 512
    for name, (lengths, cap) in shapes.items():
        make, some, is_large = partial(ls.PackingSampler, lengths, cap), lengths[:20_000], len(lengths) >= 10**6
        ours = Side(lambda make=make: drain(make(seed=next(SEEDS))), len(lengths))
        name = f"packing {name} into {cap:,} ({lengths.sum() / cap / len(make()):.2%} full)"
        for peer, work, packed, target in [
            ("TRL", trl_packs(some, cap), some, 20),
            ("sorted best fit", partial(sorted_best_fit, lengths.tolist(), cap), lengths, 2),
        ]:
            peer = f"{peer} ({packed.sum() / cap / len(work()):.2%})"
            yield Case(name, ours, peer, Side(work, len(packed)), target if is_large else None)
    many = random.lognormal(7, 1.3, 10**7).clip(1, 32_768).astype(int)
    yield Case("first pack, 10^7 lengths into 32,768 (total)", Side(lambda: ls.PackingSampler(many, 32_768).next(1)))
