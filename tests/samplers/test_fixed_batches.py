import numpy as np
import pytest
import torch

from lsamplers import EndlessBatchSampler, EpochBatchSampler, SimpleBatchSampler


def test_endless_request_continues_in_the_next_pass():
    sampler = EndlessBatchSampler(10, shuffle=False)
    assert [sampler.get_next(4).tolist() for _ in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]


def test_epochs_completed_counts_passes_left_behind():
    sampler = EndlessBatchSampler(10)
    assert [(sampler.get_next(5), sampler.epochs_completed)[1] for _ in range(3)] == [0, 0, 1]


def test_endless_batches_of_any_size_are_shuffled_passes_and_stay_unchanged():
    sampler, twin = EndlessBatchSampler(50, seed=0), EndlessBatchSampler(50)
    batches = [sampler.get_next(size) for size in (7, 50, 1, 42)]
    twin.load_state_dict(sampler.state_dict())
    copies = [batch.copy() for batch in batches]
    assert sampler.get_next(30).tolist() == twin.get_next(30).tolist()
    first, second = np.concatenate(batches).reshape(2, 50)
    assert sorted(first) == sorted(second) == list(range(50)) and (first != second).any()
    assert all(map(np.array_equal, batches, copies))


def test_endless_batch_larger_than_the_data_is_refused():
    with pytest.raises(ValueError, match=r"batch_size .* 10, but is 11"):
        EndlessBatchSampler(10).get_next(11)


def test_epoch_batches_are_drawn_with_replacement():
    batches = np.array(list(EpochBatchSampler(8, 50, size=5, seed=0)))
    assert batches.shape == (50, 8) and set(batches.ravel()) == set(range(5))


def test_simple_batches_are_whole_and_come_from_permutations():
    passes = np.array(list(SimpleBatchSampler(4, 3, size=10, seed=0))).reshape(3, 8)
    assert [len(set(one)) for one in passes] == [8, 8, 8] and len({tuple(one) for one in passes}) == 3


DATA = {"a": np.arange(10), "b": torch.arange(10) * 2, "c": list("abcdefghij"), "unused": [0]}


@pytest.mark.parametrize("make", [lambda: EpochBatchSampler(4, 6, seed=0), lambda: SimpleBatchSampler(4, 3, seed=0)])
def test_calling_gives_dict_batches_of_the_chosen_columns(make):
    sampler, indices = make(), make()
    indices.reset(10)
    for _ in range(2):
        batches = sampler(DATA, ["b", "a", "c"], ["double", "x", "letter"])
        assert len(batches) == 6
        for batch, rows in zip(batches, indices, strict=True):
            assert list(batch) == ["double", "x", "letter"] and batch["x"].tolist() == rows
            assert torch.equal(batch["double"], torch.tensor(rows) * 2) and batch["letter"] == [
                DATA["c"][r] for r in rows
            ]
        assert sampler.epoch == indices.epoch


@pytest.mark.parametrize(
    ("keys", "renames", "message"),
    [(["a", "unused"], None, "same length"), (["z"], None, r"\['z'\]"), (["a", "b"], ["x"], "renames")],
)
def test_bad_columns_are_clear_errors(keys, renames, message):
    with pytest.raises(ValueError, match=message):
        EpochBatchSampler(4, 2)(DATA, keys, renames)


@pytest.mark.parametrize("sizes", [(1000, 100), (100, 1000)])
def test_one_sampler_serves_two_tables(sizes):
    sampler = SimpleBatchSampler(10, 1)
    outer, inner = (sampler({"row": np.arange(size)}, ["row"]) for size in sizes)
    assert [len(outer), len(inner)] == [size // 10 for size in sizes]
    epochs = [[], []]
    for rows in epochs:
        for number, batch in enumerate(outer):
            rows += batch["row"].tolist()
            if number == 4:
                assert sorted(np.concatenate([each["row"] for each in inner])) == list(range(sizes[1]))
        assert sorted(rows) == list(range(sizes[0]))
    assert epochs[0] != epochs[1]


def test_calling_on_a_second_table_keeps_a_loaded_position():
    rows, first, second = {"row": np.arange(100)}, SimpleBatchSampler(10, 1), SimpleBatchSampler(10, 1)
    next(iter(first(rows, ["row"])))
    second.load_state_dict(first.state_dict())
    batches, _ = second(rows, ["row"]), second({"row": np.arange(30)}, ["row"])
    assert [batch["row"].tolist() for batch in batches] == list(first)
