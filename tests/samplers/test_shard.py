import tracemalloc
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from torch.utils.data import ConcatDataset, Dataset

from lsamplers import BatchSampler, ResumableLoader, ShardSampler, StateMismatchError

SIZES = np.random.RandomState(0).randint(30, 270, 256)


def shards_of(indices):
    return np.searchsorted(SIZES.cumsum(), indices, side="right")


def on_ranks(world, batch_size, sizes=SIZES, window=16, **options):
    return [
        BatchSampler(ShardSampler(sizes, window=window, seed=0), batch_size, rank=rank, world_size=world, **options)
        for rank in range(world)
    ]


@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(sum),
    window=st.integers(1, 20),
    world=st.integers(1, 5),
    batch_size=st.integers(1, 9),
    pad=st.booleans(),
)
def test_ranks_share_out_each_step_of_the_one_order(sizes, window, world, batch_size, pad):
    order = list(ShardSampler(sizes, window=window, seed=0))
    assert sorted(order) == list(range(sum(sizes)))
    ranks, cursor = on_ranks(world, batch_size, sizes, window, pad=pad), 0
    for step in zip(*ranks, strict=True):
        drawn = [index for batch in step for index in batch]
        assert sorted(drawn) == sorted(np.take(order, range(cursor, cursor + len(drawn)), mode="wrap"))
        cursor += len(drawn)
    assert len(order) <= cursor < len(order) + world


def test_shards_and_rows_come_in_a_new_order_each_epoch():
    sampler = ShardSampler(SIZES, window=16, seed=0)
    first, second = np.array(list(sampler)), np.array(list(sampler))
    assert len(set(shards_of(first[:16])) & set(shards_of(second[:16]))) < 6
    for shard in range(3):
        assert abs(np.corrcoef(first[shards_of(first) == shard], second[shards_of(second) == shard])[0, 1]) < 0.4


@pytest.mark.parametrize("step", [16, 64])
def test_a_step_mixes_a_window_of_shards(step):
    batches = list(*on_ranks(1, step))[:-1]
    assert 16 <= np.mean([len(set(shards_of(batch))) for batch in batches]) < 17


@pytest.mark.parametrize("batch_size", [5, 32])
@pytest.mark.parametrize(("world", "most"), [(1, 1.2), (2, 1.2), (4, 1.2), (8, 1.2), (3, 1.6), (6, 1.6), (32, 2.4)])
def test_ranks_keep_to_their_own_shards(world, most, batch_size):
    loads = 0
    for rank in on_ranks(world, batch_size):
        load = lru_cache(2 * 16 // world + 4)(int)
        for shard in shards_of(np.concatenate(list(rank))).tolist():
            load(shard)
        loads += load.cache_info().misses
    assert loads / len(SIZES) <= most


def test_memory_follows_the_number_of_shards():
    sizes = [10**6] * 10**5
    state = {**ShardSampler(sizes, seed=0).state_dict(), "epoch": 3, "cursor": 10**11 - 256}
    tracemalloc.start()
    sampler = ShardSampler(sizes)
    sampler.load_state_dict(state)
    batch, peak = sampler.next(300), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch)) == 256 and len({index // 10**6 for index in batch}) == 32 and peak < 16e6


class RowGroups(Dataset):
    def __init__(self, path):
        self.file = parquet.ParquetFile(path)
        self.rows = [self.file.metadata.row_group(group).num_rows for group in range(self.file.num_row_groups)]
        self.load = lru_cache(8)(lambda group: self.file.read_row_group(group)["x"].to_pylist())

    def __len__(self):
        return sum(self.rows)

    def __getitem__(self, index):
        return self.load(index // 50)[index % 50]


def test_parquet_row_groups_are_read_about_once_with_sizes_named_by_attribute():
    parquet.write_table(pa.table({"x": range(2020)}), "rows.parquet", row_group_size=50)
    dataset = RowGroups("rows.parquet")
    loader = ResumableLoader(dataset, 16, sampler=ShardSampler("rows", window=4))
    assert sorted(x for batch in loader for x in batch.tolist()) == list(range(2020))
    assert dataset.load.cache_info().misses <= 41 + 3


def test_indices_at_gives_a_ranks_batches():
    loader = ResumableLoader(
        ConcatDataset([range(9), range(9, 50)]), 3, sampler=ShardSampler(window=4, seed=0), rank=1, world_size=3
    )
    assert [loader.indices_at(0, batch) for batch in range(len(loader))] == [batch.tolist() for batch in loader]


@pytest.mark.parametrize(("sizes", "window", "message"), [([6, 4], 2, "other sizes"), ([4, 6], 3, "window 2")])
def test_other_shards_or_another_window_are_a_mismatch(sizes, window, message):
    with pytest.raises(StateMismatchError, match=message):
        ShardSampler(sizes, window=window).load_state_dict(ShardSampler([4, 6], window=2).state_dict())


@pytest.mark.parametrize(
    ("sizes", "window", "message"),
    [([5], 0, "window must be"), ([5, -1], 2, "-1"), ([2.5], 2, "2.5"), ([0], 2, "sum of"), (None, 2, "no parts")],
)
def test_bad_arguments_are_clear_errors(sizes, window, message):
    with pytest.raises(ValueError, match=message):
        ResumableLoader(range(5), sampler=ShardSampler(sizes, window=window))
