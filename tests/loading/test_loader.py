import pickle
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import lsamplers as ls
from lsamplers import ResumableLoader, StateMismatchError
from lsamplers.core.stored import digest
from tests.support.damage import damaged
from tests.support.lab import Chosen
from tests.support.plain_loops import Augmented, indices, steps, stored
from tests.support.processes import on_ranks, python

WORKERS = {
    "none": {},
    "forked": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "spawned": {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
}


@pytest.mark.parametrize(
    ("writer", "reader"), [("none", "forked"), ("forked", "none"), ("persistent", "persistent"), ("none", "spawned")]
)
def test_plain_loop_resumes_with_the_same_samples_and_randomness(writer, reader):
    def make(workers, seed):
        torch.manual_seed(seed)
        return ResumableLoader(Augmented(), 4, shuffle=True, **WORKERS[workers])

    whole = make("none", 0)
    expected = [steps(whole), steps(whole)]
    first = make(writer, 0)
    before, second = steps(first, 2), make(reader, 1)
    second.load_state_dict(stored(first.state_dict()))
    assert [before + steps(second), steps(second)] == expected
    drawn = [value for batch, *_ in expected[0] + expected[1] for row in batch for value in row[1:]]
    assert len(set(drawn)) == len(drawn)


def test_resume_and_skip_read_no_skipped_sample():
    first, second = (ResumableLoader(Augmented(), 4, shuffle=True, seed=0) for _ in "ab")
    steps(first, 2)
    second.load_state_dict(first.state_dict())
    second.skip(1)
    steps(second), steps(first)
    assert second.dataset.read == first.dataset.read[4:8] + first.dataset.read[12:]  # the witness comes first
    with pytest.raises(ValueError, match="6 batches left"):
        second.skip(7)


def test_a_load_while_iterating_drops_what_was_prefetched():
    loader = ResumableLoader(Augmented(), 4, shuffle=True, num_workers=2)
    iterator = iter(loader)
    steps(iterator, 1)
    state, expected = loader.state_dict(), steps(iterator, 3)
    loader.load_state_dict(state)
    assert steps(iterator, 3) == expected


def test_without_replay_the_global_generators_are_left_alone():
    before = torch.get_rng_state()
    assert len(indices(ResumableLoader(range(9), 2, shuffle=True, replay_rng=False))) == 9
    assert torch.equal(before, torch.get_rng_state())


class Batched(data.Dataset):
    mark = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        return [(type(indices).__name__, index, self.mark) for index in indices]


def mark_dataset(worker):
    data.get_worker_info().dataset.mark = worker + 1


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "collate_fn": tuple, "num_workers": 2, "worker_init_fn": mark_dataset},
        {"batch_size": 3, "collate_fn": list, "drop_last": True},
        {"batch_size": None, "num_workers": 1},
        {"batch_size": None, "sampler": [[1, 2], [3]]},
        {"batch_sampler": [[6, 0], [3]], "collate_fn": list},
        {"batch_size": 2, "sampler": [5, 5, 1], "collate_fn": list},
        {"batch_sampler": data.BatchSampler(data.SequentialSampler(range(5)), 2, True), "collate_fn": list},
    ],
)
def test_dataloaders_arguments_mean_the_same(options):
    ours, theirs = ResumableLoader(Batched(), **options), data.DataLoader(Batched(), **options)
    assert list(ours) == list(theirs) and len(ours) == len(theirs) and ours.num_workers == theirs.num_workers


@pytest.mark.parametrize(
    ("make", "kind", "expected"),
    [
        (lambda d: data.RandomSampler(range(5)), ls.RandomSampler, set(range(5))),
        (lambda d: data.RandomSampler(d, True, 500), ls.RandomSampler, set(range(20))),
        (lambda d: data.SubsetRandomSampler([3, 9, 11]), ls.ResumableSampler, {3, 9, 11}),
        (lambda d: data.WeightedRandomSampler([1, 0] * 10, 300), ls.WeightedSampler, set(range(0, 20, 2))),
        (lambda d: data.WeightedRandomSampler([1, 0] * 10, 10, False), ls.WeightedSampler, set(range(0, 20, 2))),
        (
            lambda d: data.DistributedSampler(d, 3, 2, shuffle=False, drop_last=True),
            ls.SequentialSampler,
            {8, 9, 10, 11, 16, 17},
        ),
        (
            lambda d: type("Own", (data.SequentialSampler,), {"__iter__": lambda _: iter([4] * 20)})(d),
            ls.WrappedSampler,
            {4},
        ),
    ],
)
def test_torchs_samplers_keep_their_meaning(make, kind, expected):
    dataset = range(20)
    loader = ResumableLoader(dataset, 4, sampler=make(dataset))
    drawn = indices(loader)
    assert isinstance(loader.sampler, kind) and set(drawn) == expected and len(drawn) == len(make(dataset))


def test_later_changes_to_a_torch_sampler_are_followed():
    sampler = data.WeightedRandomSampler([1.0, 0, 0], 5)
    loader = ResumableLoader(range(3), sampler=sampler)
    assert set(indices(loader)) == {0}
    sampler.weights[:] = torch.tensor([0, 0, 1.0])
    assert set(indices(loader)) == {2}


def test_named_labels_are_read_through_subsets_and_parts_and_again_after_growth():
    nested = data.Subset(data.ConcatDataset([Augmented(4), Augmented(9)]), [12, 0, 5, 4, 3, 2])
    assert ResumableLoader(nested, 2, sampler=ls.MPerClassSampler("targets", 1)).sampler.columns["labels"].tolist() == [
        2,
        0,
        1,
        0,
        0,
        2,
    ]
    loader = ResumableLoader(Augmented(6), 4, sampler=ls.MPerClassSampler("targets", 2))
    indices(loader)
    loader.dataset.targets += [7, 7]
    assert set(indices(loader)) == set(range(8))


def test_reset_selects_the_first_samples_until_the_length_changes():
    loader = ResumableLoader(Augmented(10), 4, shuffle=True)
    loader.sampler.reset(6)
    assert sorted(indices(loader)) == sorted(indices(loader)) == list(range(6))
    with pytest.raises(ValueError, match=r"11.*only 10"):
        loader.sampler.reset(11)
    loader.dataset.targets += [0, 0]
    assert len(loader) == 3 and sorted(indices(loader)) == list(range(12))


class Transformed(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("batches", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: data.random_split(range(30), [20, 10])[0],
        lambda n: Transformed(data.random_split(range(30), [20, 10])[0]),
        lambda n: data.ConcatDataset([range(5 + n), range(15 - n)]),
    ],
)
def test_other_data_of_the_same_size_is_a_mismatch(make, batches):
    first, second = (ResumableLoader(make(n), 4, shuffle=True) for n in (0, 1))
    steps(first, batches)
    before = second.state_dict()
    with pytest.raises(StateMismatchError, match="Subset indices or ConcatDataset parts"):
        second.load_state_dict(first.state_dict())
    assert second.state_dict() == before


@pytest.mark.parametrize("batches", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: Chosen(torch.arange(20) + n),
        lambda n: Transformed(Chosen(list(range(n, 20 + n)))),
        lambda n: data.ConcatDataset([Chosen((1, 2)), data.Subset(Chosen(np.arange(20) + n), range(10))]),
    ],
)
def test_a_home_made_subset_must_hold_the_same_samples(make, batches):
    first, same, other = (ResumableLoader(make(n), 4, shuffle=True) for n in (0, 0, 1))
    list(islice(first, batches))
    with pytest.raises(StateMismatchError, match="other indices of its own"):
        other.load_state_dict(first.state_dict())
    same.load_state_dict(first.state_dict())
    assert [batch["index"].tolist() for batch in same] == [batch["index"].tolist() for batch in first]


@pytest.mark.parametrize("indices", [[(0, 1), (2,)], ["a", "b"], [0, None], [2**70, 1], np.array(3), {0: 1}, 2])
def test_an_attribute_that_only_looks_like_a_selection_is_no_obstacle(indices):
    dataset = Transformed(range(2))
    dataset.indices = indices
    resumed = ResumableLoader(dataset)
    resumed.load_state_dict(ResumableLoader(dataset).state_dict())
    assert len(list(resumed)) == 2


def test_another_size_is_a_mismatch_inside_an_epoch_and_a_resize_between():
    first = ResumableLoader(range(20), 4, shuffle=True)
    steps(first, 2)
    with pytest.raises(StateMismatchError, match=r"20 samples.*24.*on_mismatch"):
        ResumableLoader(range(24), 4, shuffle=True).load_state_dict(first.state_dict())
    restarted, resized = (
        ResumableLoader(range(24), 4, shuffle=True, on_mismatch="restart"),
        ResumableLoader(range(24), 4, shuffle=True),
    )
    with pytest.warns(UserWarning, match="fresh pass"):
        restarted.load_state_dict(first.state_dict())
    steps(first)
    resized.load_state_dict(first.state_dict())
    assert resized.epoch == 1 and sorted(indices(resized)) == sorted(indices(restarted)) == list(range(24))


@given(st.data())
def test_damaged_state_is_refused_or_harmless(drawn):
    source, target, expected = (ResumableLoader(range(20), 4, shuffle=True, seed=0) for _ in "abc")
    steps(source, 2)
    state = drawn.draw(damaged(source.state_dict()))
    try:
        target.load_state_dict(state)
    except StateMismatchError:
        pass
    else:
        expected.source.position.move_to(state["sampler"]["epoch"], state["sampler"]["cursor"])
    assert indices(target) == indices(expected)


def test_indices_at_knows_the_past_and_the_future_or_refuses():
    loader = ResumableLoader(range(21), 2, shuffle=True, rank=1, world_size=2, pad=False)
    future = [[loader.indices_at(epoch, batch) for batch in range(6)] for epoch in range(2)]
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == future
    assert loader.indices_at(0, 5) == future[0][5]
    steps(loader, 1)
    wider = ResumableLoader(range(21), 5, shuffle=True)
    wider.load_state_dict(loader.state_dict())
    assert [wider.indices_at(2, batch) for batch in range(1, 5)] == [batch.tolist() for batch in wider]
    loader.sampler.reset(10)
    wrapped = ResumableLoader(range(3), sampler=[2, 1])
    for asked, place, reason in [
        (wider, (2, 0), "batch size"),
        (loader, (2, 0), "size"),
        (loader, (3, 3), "3 batches"),
        (wrapped, (1, 0), "wrapped"),
    ]:
        with pytest.raises(ValueError, match=f"cannot be computed.*{reason}"):
            asked.indices_at(*place)


def test_loader_survives_pickling():
    loader = ResumableLoader(Augmented(), 4, sampler=ls.MPerClassSampler("targets", 2))
    steps(loader, 2)
    assert steps(pickle.loads(pickle.dumps(loader))) == steps(loader)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "dataset is empty"),
        (range(4), {"batch_size": 0}, "batch_size .* 0"),
        (range(4), {"batch_size": True}, "batch_size .* True"),
        (range(4), {"rank": 2, "world_size": 2}, "rank .* 2"),
        (range(4), {"on_mismatch": "ignore"}, "on_mismatch .* 'ignore'"),
        (range(4), {"shuffle": True, "sampler": [0]}, "shuffle"),
        (range(4), {"in_order": False}, "in_order"),
        (range(4), {"sampler": ls.WeightedSampler([1, 2])}, "2 samples, but there are 4"),
        (range(4), {"sampler": ls.MPerClassSampler([0, 0, 1], 1)}, "3 samples, but there are 4"),
        (Augmented(), {"sampler": ls.MPerClassSampler("target", 1)}, "'target'.*targets"),
        (range(4), {"batch_sampler": ls.RandomSampler()}, "Pass it as sampler"),
    ],
)
def test_bad_arguments_are_named(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        ResumableLoader(dataset, **options)


def plain_distributed_loop(shared_seed):
    dist.init_process_group("gloo")
    if shared_seed:
        torch.manual_seed(0)
    sampler = ls.BatchSampler(ls.RandomSampler(21), 4, rank=dist.get_rank(), world_size=2, pad=False)
    by_hand = [index for batch in sampler for index in batch]
    loader = ResumableLoader(Augmented(21), 4, shuffle=True, pad=False)
    before, states = steps(loader, 1), [stored(loader.state_dict())]
    dist.broadcast_object_list(states)
    rest, twin = steps(loader), ResumableLoader(Augmented(21), 4, shuffle=True, pad=False)
    twin.load_state_dict(states[0])
    assert steps(twin) == rest
    return by_hand, before + rest, digest(loader.state_dict())


@pytest.mark.parametrize("shared_seed", [False, True])
def test_ranks_agree_on_an_order_and_keep_the_relation_of_their_seeds(shared_seed):
    (hand_0, first, state_0), (hand_1, second, state_1) = on_ranks(2, plain_distributed_loop, shared_seed)
    assert (
        sorted(hand_0 + hand_1)
        == sorted(int(row[0]) for batch, *_ in first + second for row in batch)
        == list(range(21))
    )
    assert (first[0][1:] == second[0][1:]) == shared_seed and state_0 == state_1
    assert first[0][0][0][1:] != second[0][0][0][1:]


@pytest.mark.parametrize("sampler", [data.RandomSampler(range(4)), ls.RandomSampler(4)])
def test_growth_does_not_widen_what_a_sampler_was_built_over(sampler):
    loader = ResumableLoader(Augmented(10), 2, sampler=sampler)
    indices(loader)
    loader.dataset.targets += [0] * 5
    assert sorted(indices(loader)) == [0, 1, 2, 3]


def test_growth_inside_an_epoch_does_not_hide_another_split():
    first = ResumableLoader(data.Subset(range(99), list(range(10))), 2)
    steps(first, 2)
    first.dataset.indices += range(10, 20)
    with pytest.raises(StateMismatchError):
        ResumableLoader(data.Subset(range(99), list(range(50, 70))), 2).load_state_dict(first.state_dict())


def test_indices_at_and_skip_see_changes_made_between_epochs():
    loader = ResumableLoader(Augmented(10), 2, shuffle=True)
    indices(loader)
    loader.batch_size = 4
    with pytest.raises(ValueError, match="batch size"):
        loader.indices_at(0, 1)
    loader.dataset.targets += [0] * 10
    skipped = loader.indices_at(1, 0)
    loader.skip(1)
    assert sorted(skipped + indices(loader)) == list(range(20))


def test_batch_size_that_an_order_depends_on_cannot_change_inside_an_epoch():
    loader = ResumableLoader(Augmented(), 4, sampler=ls.MPerClassSampler("targets", 2))
    steps(loader, 1)
    with pytest.raises(ValueError, match="inside an epoch"):
        loader.batch_size = 6


@pytest.mark.parametrize("workers", [0, 1])
def test_our_batch_sampler_without_collation_hands_over_whole_batches(workers):
    batches = ls.BatchSampler(ls.SequentialSampler(), 4)
    loader = ResumableLoader(torch.arange(6), None, sampler=batches, num_workers=workers)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5]]


def test_drop_last_reaches_our_batch_sampler():
    assert len(ResumableLoader(range(10), sampler=ls.BatchSampler(ls.SequentialSampler(), 4), drop_last=True)) == 2


@pytest.mark.parametrize(
    "shard",
    [
        lambda **place: indices(ResumableLoader(range(100), 5, shuffle=True, **place)),
        lambda **place: [index for batch in ls.BatchSampler(ls.RandomSampler(100), 5, **place) for index in batch],
    ],
)
def test_ranks_without_a_process_group_share_one_order_whatever_their_global_seeds(shard):
    seen = []
    for rank in range(2):
        torch.manual_seed(rank)
        seen += shard(rank=rank, world_size=2)
    assert sorted(seen) == list(range(100))


def test_a_loop_left_after_its_last_batch_has_finished_the_epoch_but_its_state_has_not():
    loader, resumed = (ResumableLoader(Augmented(8), 4) for _ in range(2))
    steps(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.epoch, list(resumed), resumed.epoch) == (0, [], 1)
    assert loader.epoch == 1 and steps(loader, 2) == steps(resumed, 2)
    loader.set_epoch(1)
    assert indices(loader) == list(range(8)) and loader.epoch == 2


def test_a_loop_that_holds_its_iterator_exits_quietly():
    code = "import lsamplers; batches = iter(lsamplers.ResumableLoader(range(9), 4)); next(batches)"
    assert not python("-c", code).stderr
