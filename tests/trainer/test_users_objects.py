"""The user's samplers, loaders and hooks stay in charge."""

import dataclasses
from functools import partial

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import lsamplers as ls
from tests.support.lab import (
    ALL,
    Chosen,
    Data,
    L,
    Net,
    Noisy,
    assert_resumes,
    interrupted,
    shuffled,
    train,
    with_loader,
)
from tests.support.loaders import UNADOPTED, Endless, Lazy


def test_the_trainer_shows_the_users_samplers_and_the_datamodule_ours():
    sampler, batches = data.RandomSampler(ALL), Lazy()
    outcome = train(with_loader(lambda d: [DataLoader(d, 4, sampler=sampler), DataLoader(d, batch_sampler=batches)]))
    first, second = outcome.trainer.train_dataloader
    assert first.sampler is first.batch_sampler.sampler is sampler and second.batch_sampler is batches
    assert all(isinstance(each, ls.ResumableSampler) for each in outcome.data.samplers.values())


def test_new_weights_count_from_the_next_epoch():
    def favour(trainer):
        trainer.train_dataloader.sampler.weights = (torch.arange(30) == trainer.current_epoch).double()

    loader = with_loader(lambda d: DataLoader(d, 4, sampler=data.WeightedRandomSampler(d.weights, 30)))
    whole = assert_resumes(data=loader, model=partial(Net, at={"epoch_start": favour}))
    assert [set(whole.epoch(epoch)) for epoch in (1, 2)] == [{1}, {2}]


class Shifted:
    shift = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 30

    def __iter__(self):
        return ((index + self.epoch + self.shift) % 30 for index in ALL)


def test_set_epoch_and_attributes_reach_a_foreign_sampler():
    shift = partial(
        Net, at={"epoch_start": lambda t: setattr(t.train_dataloader.sampler, "shift", 9 * t.current_epoch)}
    )
    whole = assert_resumes(data=with_loader(lambda d: DataLoader(d, 4, sampler=Shifted())), model=shift)
    assert [whole.epoch(epoch)[0] for epoch in range(3)] == [0, 10, 20]


def test_a_change_to_a_loader_that_the_datamodule_keeps_takes_effect():
    def keep(module):
        module.kept = DataLoader(module.dataset, 4)
        return module.kept

    def widen(trainer):
        trainer.datamodule.kept.batch_sampler.batch_size = 4 + trainer.current_epoch

    whole = assert_resumes(data=partial(Data, keep), model=partial(Net, at={"epoch_start": widen}))
    assert {epoch: len(batch) for epoch, batch in reversed(whole.model.seen)} == {0: 4, 1: 5, 2: 6}


class Cropping:
    """Tells the dataset something before each batch."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return 8

    def __iter__(self):
        for batch in range(8):
            self.dataset.indices = range(batch * 100, batch * 100 + 4)
            yield [0, 1, 2, 3]


def test_a_sampler_is_drawn_no_earlier_than_by_a_dataloader():
    whole = assert_resumes(data=with_loader(lambda _: DataLoader(d := Chosen(range(4)), batch_sampler=Cropping(d))))
    assert whole.epoch(1)[::4] == list(range(0, 800, 100))


def test_a_sampler_without_an_end_resumes():
    loader = with_loader(lambda d: DataLoader(d, 4, sampler=Endless()))
    assert len(assert_resumes(data=loader, max_steps=20).model.seen) == 20
    assert len(assert_resumes(data=loader, limit_train_batches=7).model.seen) == 21


def test_a_subset_that_the_start_hook_redraws_resumes():
    def redraw(trainer):
        trainer.train_dataloader.dataset.indices = torch.randperm(99)[:30].tolist()

    loader = with_loader(lambda _: shuffled(data.Subset(Noisy(99), ALL)))
    whole = assert_resumes(data=loader, model=partial(Net, at={"epoch_start": redraw}))
    assert set(whole.epoch(1)) != set(whole.epoch(2))


def test_progress_that_a_hook_drops_stays_dropped():
    class Restarting(Net):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["loops"]
            checkpoint.update(epoch=0, global_step=0)

    interrupted(11)
    rest = train(model=Restarting, resume="saved.ckpt")
    assert len(rest.model.seen) == 24 and sorted(rest.epoch(0)) == ALL


def test_a_loop_that_is_left_after_the_last_batch_has_finished_its_epoch():
    loader = ls.ResumableLoader(ALL, 4)
    for _ in range(2):
        assert torch.cat([batch for _, batch in zip(range(8), loader, strict=False)]).tolist() == ALL


def test_unhashable_callbacks_inference_tensors_and_quantized_buffers_train():
    @dataclasses.dataclass
    class Unhashable(L.Callback):
        calls: int = 0

        def on_train_epoch_end(self, *_):
            self.calls += 1

    class Unusual(Net):
        def __init__(self):
            super().__init__()
            with torch.inference_mode():
                self.register_buffer("table", torch.ones(100_000), persistent=False)
            self.register_buffer("codes", torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.quint8), False)

    outcome = train(model=Unusual, callbacks=[callback := Unhashable()])
    assert callback.calls == 3 and outcome.model.seen == train().model.seen


def test_what_cannot_be_iterated_is_named():
    with pytest.raises(TypeError, match=r"Loader 'b' is a int, which cannot be iterated"):
        train(with_loader(lambda d: {"a": shuffled(d), "b": 3}))


def test_an_unmanaged_loader_keeps_lightnings_warning():
    setup = with_loader(UNADOPTED["wrapper"], unmanaged_loaders=["train"])
    interrupted(data=setup)
    with (
        pytest.warns(UserWarning, match="not exact: an unmanaged Wrapper"),
        pytest.warns(UserWarning, match="resuming from a checkpoint that ended before the epoch ended"),
    ):
        train(setup, resume="saved.ckpt")
