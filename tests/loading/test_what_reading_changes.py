"""Plain data in foreign samplers and streams comes back, and a witness notices what does not."""

import enum
import itertools
import random
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset, default_collate

from lsamplers import StateMismatchError
from lsamplers.core import attributes, objects
from tests.support.generators import Transformed
from tests.support.lab import Crash, Data, Net, Noisy, Saver, assert_resumes, interrupted, shuffled, train, with_loader
from tests.support.matrix import CrashAfterSaving


class ClassCursors(Sampler):
    """Each epoch goes on through every class where the last one stopped, and is shorter."""

    def __init__(self):
        self.members = {label: np.arange(label, 30, 3) for label in range(3)}
        self.used, self.turns, self.share = dict.fromkeys(range(3), 0), deque(range(3)), 8
        self.generator = random.Random(0)

    def __len__(self):
        return 3 * self.share

    def __iter__(self):
        order = []
        for label in list(self.turns) * self.share:
            if self.used[label] % 10 == 0:
                np.random.shuffle(self.members[label])
            order.append(int(self.members[label][self.used[label] % 10]))
            self.used[label] += 1
        self.generator.shuffle(order)
        self.turns.rotate()
        self.share -= 1
        return iter(order)


def with_sampler(kind):
    return with_loader(lambda dataset: DataLoader(dataset, 4, sampler=kind()))


def test_a_foreign_samplers_cursors_and_schedule_come_back():
    whole = assert_resumes((3, 6, 8), data=with_sampler(ClassCursors))
    assert [len(whole.epoch(epoch)) for epoch in range(3)] == [24, 21, 18]


Level = enum.Enum("Level", ["EASY", "HARD"])


class Levels(Sampler):
    def __init__(self):
        self.present, self.history = Level.EASY, {"levels": []}

    def __len__(self):
        return 16

    def __iter__(self):
        start = self.history["levels"].count(Level.EASY) + 8 * (self.present is Level.HARD)
        self.history["levels"].append(self.present)
        self.present = Level.HARD if self.present is Level.EASY else Level.EASY
        return iter(range(start, start + 16))


def test_enums_come_back_from_a_checkpoint_of_plain_values():
    assert_resumes((3, 6), data=with_sampler(Levels))
    assert "lsamplers" in torch.load("saved.ckpt", weights_only=True)


class Cycling(Sampler):
    def __init__(self):
        self.indices = itertools.cycle(range(30))

    def __len__(self):
        return 16

    def __iter__(self):
        return itertools.islice(self.indices, 16)


class Reshuffled(Cycling):
    def __init__(self):
        self.table = pd.DataFrame({"index": range(30)})

    def __iter__(self):
        self.table = self.table.sample(frac=1)
        return iter(self.table["index"].tolist()[:16])


class ReshuffledBesideAnother(Reshuffled):
    def __init__(self):
        super().__init__()
        self.labels = self.table.copy()


class DrawnFromAnother(Cycling):
    def __init__(self):
        self.labels = self.table = pd.DataFrame({"index": range(30)})

    def __iter__(self):
        self.table = self.labels.sample(frac=1)
        return iter(self.table["index"].tolist()[:16])


def test_a_table_that_each_pass_makes_from_another_needs_no_saving():
    assert_resumes((7,), data=with_sampler(DrawnFromAnother))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (ClassCursors, "more than 20 plain values"),
        (Cycling, "an iterator"),
        (Reshuffled, "a table"),
        (ReshuffledBesideAnother, "a table"),
    ],
)
def test_what_cannot_be_saved_of_a_sampler_warns(kind, message, monkeypatch):
    monkeypatch.setattr(attributes, "MOST_VALUES", 20)
    interrupted(7, data=with_sampler(kind))
    with pytest.warns(UserWarning, match=f"not exact.*{message}"):
        train(with_sampler(kind), resume="saved.ckpt")


class ManyClasses(Sampler):
    """An object for each class. They count their draws, unless they are `still`."""

    def __init__(self, classes, attributes, still=False):
        more = dict.fromkeys("abcdefgh"[:attributes], 0)
        self.classes = [SimpleNamespace(drawn=0, **more) for _ in range(classes)]
        self.still, self.passes, self.draws = still, 0, 0

    def __len__(self):
        return 16

    def __iter__(self):
        self.passes, self.draws = self.passes + 1, self.draws + 16
        for each in () if self.still else self.classes:
            each.drawn += 1
        return iter([(self.passes + self.classes[-1].drawn + index) % 30 for index in range(16)])


@pytest.mark.parametrize("size", [(5000, 0), (3000, 8)])
def test_a_sampler_whose_state_goes_on_beyond_the_search_warns(size):
    interrupted(7, data=(data := with_sampler(partial(ManyClasses, *size))))
    with pytest.warns(UserWarning, match=r"not exact.*more objects than are searched, in \.classes"):
        train(data, resume="saved.ckpt")


def test_many_objects_that_do_not_change_give_no_warning():
    assert_resumes((7,), data=with_sampler(partial(ManyClasses, 5000, 8, still=True)))


@dataclass(slots=True)
class Cursor:
    drawn: int = 0


class AfterRecords(Sampler):
    def __init__(self):
        self.records = [SimpleNamespace(path="", label=0, width=1, height=1, depth=1) for _ in range(4096)]
        self.cursors = [Cursor() for _ in range(3)]

    def __len__(self):
        return 16

    def __iter__(self):
        for cursor in self.cursors:
            cursor.drawn += 1
        return iter(range(self.cursors[-1].drawn, self.cursors[-1].drawn + 16))


def test_cursors_in_slots_come_back_from_behind_a_long_list():
    assert_resumes((7,), data=with_sampler(AfterRecords))


class Shards(IterableDataset):
    def __init__(self, shards):
        self.shards = [{"path": "", "generator": random.Random(number)} for number in range(shards)]

    def __iter__(self):
        return (Noisy(30)[shard["generator"].randrange(30)] for shard in self.shards[-8:])


def test_a_streams_generator_for_each_shard_comes_back_or_warns(monkeypatch):
    assert_resumes((3,), data=(data := with_loader(lambda _: DataLoader(Shards(40), 4))))
    monkeypatch.setattr(objects, "_MANY", 20)
    train(data, callbacks=[CrashAfterSaving(1, save_on_train_epoch_end=True)], raises=Crash)
    with pytest.warns(UserWarning, match=r"not exact.*more objects than are searched, in \.shards"):
        train(data, resume="saved.ckpt")


@dataclass(frozen=True, slots=True)
class Shard:
    first: int


class PointsAtAShard(IterableDataset):
    def __init__(self):
        self.shards, self.files = [Shard(first) for first in (0, 8, 16)], [Path(str(number)) for number in range(5000)]
        self.current = self.shards[0]

    def __iter__(self):
        assert len(set(map(str, self.files))) == 5000  # which each path then caches
        for self.current in self.shards:  # noqa: B020
            yield from map(Noisy(30).__getitem__, range(self.current.first, self.current.first + 8))


def test_a_name_that_moves_along_a_list_leaves_its_first_item_alone_and_paths_are_no_state():
    assert_resumes((6, 8), data=with_loader(lambda _: DataLoader(PointsAtAShard(), 4)))


class TakesTurns(IterableDataset):
    """Its sources count their reads, and `current` is a second name for one of them."""

    def __init__(self, begins_with_one, passes_on):
        self.sources, self.passes_on = [SimpleNamespace(first=first, read=0) for first in (0, 8, 16)], passes_on
        self.current = self.sources[0] if begins_with_one else None

    def __iter__(self):
        after = [each is self.current for each in self.sources].index(True) + 1 if self.current else 0
        for self.current in [self.sources[after % 3]] * 3 if self.passes_on else self.sources:  # noqa: B020
            for _ in range(8):
                self.current.read += 1
                yield Noisy(30)[self.current.first + self.current.read % 7]


@pytest.mark.parametrize("begins_with_one", [False, True])
@pytest.mark.parametrize("passes_on", [False, True])
def test_a_second_name_for_a_source_comes_back_with_that_sources_state(begins_with_one, passes_on):
    data = with_loader(lambda _: DataLoader(TakesTurns(begins_with_one, passes_on), 4))
    assert_resumes((6, 8, 18), data=data, max_epochs=4)


class ShufflesItsSources(TakesTurns):
    def __init__(self, seed):
        super().__init__(True, False)
        self.random = random.Random(seed)

    def __iter__(self):
        self.random.shuffle(self.sources)
        return super().__iter__()


@pytest.mark.parametrize("seed", range(4))
def test_so_it_does_where_the_sources_are_shuffled(seed):
    assert_resumes((6, 14), data=with_loader(lambda _: DataLoader(ShufflesItsSources(seed), 4)))


class GoesOn(IterableDataset):
    """As a stream, a sampler or a loader. It makes its iterator on first use, and keeps it."""

    iterator = None

    def __init__(self, convert):
        self.convert = convert

    def __len__(self):
        return 4

    def __iter__(self):
        if self.iterator is None:
            self.iterator = (index for index in range(30))
        return (self.convert(next(self.iterator)) for _ in range(4))


class AsksAMethod(GoesOn):
    def is_open(self):
        return self.iterator is not None

    def __iter__(self):
        if not self.is_open():
            self.iterator = (index for index in range(30))
        return (self.convert(next(self.iterator)) for _ in range(4))


class MayRestart(GoesOn):
    restarts = False

    def __iter__(self):
        if self.iterator is None or self.restarts:
            self.iterator = (index for index in range(30))
        return (self.convert(next(self.iterator)) for _ in range(4))


class Forever:
    def __init__(self):
        self.iterator = (index for index in range(30))

    def __next__(self):
        return next(self.iterator)


class ThroughHelper(GoesOn):
    def __init__(self, convert):
        super().__init__(convert)
        self.iterator = Forever()


@pytest.mark.parametrize("saver", [partial(Saver, 4), partial(CrashAfterSaving, 1, save_on_train_epoch_end=True)])
@pytest.mark.parametrize(
    "make",
    [
        lambda dataset: DataLoader(GoesOn(Noisy(30).__getitem__), 1),
        lambda dataset: DataLoader(AsksAMethod(Noisy(30).__getitem__), 1),
        lambda dataset: DataLoader(MayRestart(Noisy(30).__getitem__), 1),
        lambda dataset: GoesOn(lambda index: default_collate([Noisy(30)[index]])),
        lambda dataset: ThroughHelper(lambda index: default_collate([Noisy(30)[index]])),
    ],
    ids=["stream", "method", "two tests", "loader", "helper"],
)
def test_an_iterator_that_is_made_on_first_use_and_kept_warns(make, saver):
    train(with_loader(make), callbacks=[saver()], raises=Crash)
    with pytest.warns(UserWarning, match=r"not exact.*keeps an iterator.*\.iterator"):
        train(with_loader(make), resume="saved.ckpt")


class UnlessRestored(GoesOn):
    """As litdata's loader, it only ever clears a flag that starts out cleared."""

    def __init__(self, convert):
        super().__init__(convert)
        self.is_restored = False

    def __iter__(self):
        if not self.is_restored:
            self.iterator = (index for index in range(30))
        self.is_restored = False
        return (self.convert(next(self.iterator)) for _ in range(4))


def test_one_that_each_pass_makes_anew_does_not():
    assert_resumes((4,), data=with_loader(lambda _: DataLoader(UnlessRestored(Noisy(30).__getitem__), 1)))


class CountsPasses(IterableDataset):
    def __init__(self):
        self.passes, self.samples, self.order = 0, Noisy(30), list(range(30))

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return (self.samples[index] for index in self.order)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["here", "persistent"])
def test_a_streams_count_of_passes_and_its_shuffled_list_come_back(options):
    whole = assert_resumes((8, 11), data=partial(Data, lambda _: DataLoader(CountsPasses(), 4, **options)))
    assert len({tuple(whole.epoch(epoch)) for epoch in range(3)}) == 3


class OpensOnFirstUse(IterableDataset):
    def __init__(self):
        self.is_open, self.samples = False, None

    def __iter__(self):
        if not self.is_open:
            self.is_open, self.samples = True, Noisy(30)
        return map(self.samples.__getitem__, range(30))


def test_a_flag_does_not_come_back_without_what_it_stands_for():
    assert_resumes((11,), data=partial(Data, lambda _: DataLoader(OpensOnFirstUse(), 4)), max_epochs=2)


def hidden_counter():
    return Transformed(partial(next, itertools.count(0.0, 0.01)))


@pytest.mark.parametrize(
    ("before", "after"),
    [(hidden_counter, hidden_counter), (partial(Noisy, 30), partial(Noisy, 30, noise=False))],
    ids=["hidden state", "other files"],
)
def test_other_contents_behind_the_same_indices_warn(before, after):
    interrupted(data=partial(Data, lambda _: shuffled(before())))
    with pytest.warns(UserWarning, match="not exact: a batch that was read again"):
        train(partial(Data, lambda _: shuffled(after())), resume="saved.ckpt", max_epochs=1)


def test_the_witness_costs_one_batch():
    first = interrupted()
    rest = train(resume="saved.ckpt", max_epochs=1)
    assert rest.data.dataset.read == first.model.seen[-1][1] + rest.epoch(0)


class Listed(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return map(Noisy(30).__getitem__, self.order)


def test_a_stream_that_differs_after_its_first_batch_is_refused():
    def data(order):
        return partial(Data, lambda _: DataLoader(Listed(order), 4))

    interrupted(data=data(range(30)))
    with pytest.raises(StateMismatchError, match=r"other items in batch 2.*unseeded shuffle"):
        train(data([*range(4), *range(29, 3, -1)]), resume="saved.ckpt")


def flip(trainer):
    trainer.datamodule.dataset.noise = trainer.current_epoch % 2 == 0


FLIPPING = partial(Net, at={"epoch_start": flip})


def test_a_dataset_that_a_hook_changes_between_epochs_is_no_alarm():
    assert_resumes((8, 11), model=FLIPPING)


PERSISTENT = with_loader(partial(shuffled, num_workers=1, persistent_workers=True))


@pytest.mark.parametrize("after", [8, 11], ids=["changed after the resume", "before it"])
def test_a_change_that_persistent_workers_never_saw_warns(after):
    interrupted(after, data=PERSISTENT, model=FLIPPING)
    with pytest.warns(UserWarning, match="not exact") as caught:
        train(PERSISTENT, FLIPPING, resume="saved.ckpt", max_epochs=2)
    assert any("persistent workers never saw" in str(each.message) for each in caught)


def test_a_change_that_they_saw_from_the_start_is_no_alarm():
    model = partial(Net, at={"epoch_start": lambda trainer: setattr(trainer.datamodule.dataset, "noise", False)})
    assert_resumes((8,), data=PERSISTENT, model=model, max_epochs=2)


class Caching(Noisy):
    def __init__(self):
        super().__init__(38)
        self.cache = {}

    def __getitem__(self, index):
        self.cache[index] = True
        return Noisy(38)[index]


class SharedCache(Data):
    def train_dataloader(self):
        return shuffled(Subset(self.dataset, range(30)), num_workers=1, persistent_workers=True)

    def val_dataloader(self):
        return DataLoader(Subset(self.dataset, range(30, 38)), 2)


def test_a_cache_that_validation_fills_beside_persistent_workers_is_no_alarm():
    assert_resumes((11,), data=lambda: SharedCache(dataset=Caching()), max_epochs=2)


def test_a_reload_is_no_resume_and_warns_of_no_kept_iterator():
    def data():
        return Data(lambda own: DataLoader(own.stream, 1), stream=GoesOn(Noisy(30).__getitem__))

    assert train(data, reload_dataloaders_every_n_epochs=1).epoch(2) == [8, 9, 10, 11]
