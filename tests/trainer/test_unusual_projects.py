"""Things that are rare one by one, and that somebody's project has."""

import enum
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from tests.support.lab import Data, L, Net, Noisy, assert_resumes, interrupted, shuffled, train, with_loader

TENSORS = {
    "sparse": torch.eye(3).to_sparse(),
    "empty": torch.from_numpy(np.array([])),
    "one_of_a_column": torch.ones(1, 3)[:, 0],
    "too_large_to_flatten": torch.ones(1).expand(10**6, 10**6),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_dataset_may_hold_any_tensor(name):
    def loader(dataset):
        dataset.held = TENSORS[name]
        return shuffled(dataset)

    assert_resumes((3,), data=with_loader(loader), max_epochs=1)


def test_a_buffer_may_be_strided():
    class Strided(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.arange(8.0)[::2], persistent=False)

    assert_resumes((3,), model=Strided, max_epochs=1)


def test_a_concat_dataset_may_skip_its_parents_init():
    class Joined(Noisy, ConcatDataset):
        datasets = ()

    assert_resumes((3,), data=with_loader(lambda _: shuffled(Joined(30))), max_epochs=1)


class Cursor:
    def __init__(self):
        self.at = 0


class Sampler:
    def __len__(self):
        return 30


class ClassAware(Sampler):
    def __init__(self):
        self.cursors = [Cursor() for _ in range(100)]

    def __iter__(self):
        for cursor in self.cursors:
            cursor.at += 1
        return iter([(index + cursor.at) % 30 for index, cursor in enumerate(self.cursors[-30:])])


class Staged(Sampler):
    def __init__(self, stages):
        self.stage, self.stages = stages.EASY, stages

    def __iter__(self):
        order, self.stage = range(30)[:: 1 if self.stage is self.stages.EASY else -1], self.stages.HARD
        return iter(list(order))


@pytest.mark.parametrize(
    "sampler", [ClassAware, *(partial(Staged, kind("Stage", "EASY HARD")) for kind in (enum.Enum, enum.IntEnum))]
)
def test_a_samplers_objects_and_enums_come_back(sampler):
    assert_resumes(data=with_loader(lambda d: DataLoader(d, 4, sampler=sampler())))


def test_a_sampler_that_yields_from_a_list_made_from_the_model_resumes():
    class Hardest(Sampler):
        def __init__(self, module):
            self.module = module

        def __iter__(self):
            bias = self.module.trainer.lightning_module.layers[0].bias.detach().sum()
            yield from torch.sin(torch.arange(30) * bias * 100).argsort().tolist()

    assert_resumes(data=partial(Data, lambda module: DataLoader(module.dataset, 4, sampler=Hardest(module))))


def test_sampler_state_that_began_with_other_values_is_not_dropped_in_silence():
    class Scored(Sampler):
        def __init__(self):
            self.scores = np.random.rand(30)

        def __iter__(self):
            self.scores[self.scores.argmax()] /= 3
            return iter(self.scores.argsort().tolist())

    setup = with_loader(lambda d: DataLoader(d, 4, sampler=Scored()))
    interrupted(data=setup)
    with pytest.warns(UserWarning, match="not exact.*scores began with other values"):
        train(setup, resume="saved.ckpt")


def test_a_wrapper_decides_the_epoch_of_its_inner_sampler():
    class Inner:
        def set_epoch(self, epoch):
            self.epoch = epoch

    class Outer(Sampler):
        sampler = Inner()

        def set_epoch(self, epoch):
            self.sampler.set_epoch(epoch + 5)

        def __iter__(self):
            return iter([self.sampler.epoch] * 30)

    assert train(with_loader(lambda d: DataLoader(d, 4, sampler=Outer()))).epoch(2)[0] == 7


def test_the_model_can_be_pickled_right_after_a_save():
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.save_checkpoint("saved.ckpt")
            self.copy = pickle.loads(pickle.dumps(module))

    outcome = train(callbacks=[saves := Saves()], max_steps=1)
    assert saves.copy.layers[0].weight.equal(outcome.model.layers[0].weight)


def fit_again(first):
    first.trainer.fit_loop.epoch_loop.max_steps = 6
    first.trainer.fit(first.model, datamodule=first.data)


def test_what_the_user_unfreezes_between_two_fits_trains():
    freeze = {"step": lambda t: t.global_step or t.lightning_module.layers[0].requires_grad_(False)}
    first = train(model=partial(Net, at=freeze), max_steps=3)
    before = first.model.layers[0].requires_grad_(True).weight.clone()
    fit_again(first)
    assert not first.model.layers[0].weight.equal(before)


def test_a_second_fit_may_bring_other_data():
    first = train(max_steps=3)
    first.data.dataset = Noisy(40)
    with pytest.warns(UserWarning, match="begins a fresh pass"):
        fit_again(first)
    assert first.trainer.global_step == 6
