import logging
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import lsamplers as ls
from lsamplers import ResumableLoader
from tests.support.lab import (
    ALL,
    Crash,
    Data,
    Net,
    Noisy,
    assert_continues,
    assert_resumes,
    interrupted,
    leaves,
    shuffled,
    train,
    with_loader,
)
from tests.support.loaders import LOADERS, UNADOPTED, InPlace, Reshuffling
from tests.support.matrix import CrashAfterSaving, on_call, save


@pytest.mark.parametrize("name", LOADERS | UNADOPTED)
def test_every_kind_of_loader_resumes_exactly(name):
    setup = with_loader((LOADERS | UNADOPTED)[name])
    whole = assert_resumes((3, 7, 8, 11), data=setup)
    first = train(setup, raises=Crash, callbacks=[CrashAfterSaving(2, save_on_train_epoch_end=True)])
    assert_continues(whole, first, train(setup, resume="saved.ckpt"))


def test_no_skipped_sample_is_read_and_later_epochs_are_whole(caplog):
    first = interrupted()
    with caplog.at_level(logging.INFO, "lightning.pytorch.lsamplers"):
        caplog.handler.setLevel(logging.INFO)
        logging.getLogger("lightning.pytorch.lsamplers").addHandler(caplog.handler)
        rest = train(resume="saved.ckpt")
    assert (
        rest.data.dataset.read[:22] == first.epoch(0)[-4:] + rest.epoch(0)
        and sorted(first.epoch(0) + rest.epoch(0)) == ALL
    )
    assert sorted(rest.epoch(1)) == sorted(rest.epoch(2)) == ALL and rest.epoch(1) != rest.epoch(2)
    lines = {record for record in caplog.records if "lsamplers" in record.name}
    assert len(lines) == 1 and "epoch 0 at batch 3 of 8" in lines.pop().getMessage()


def test_unshuffled_loader_stays_unshuffled_and_overfitting_unshuffles():
    assert train(with_loader(LOADERS["unshuffled"])).epoch(1) == ALL
    for make in (shuffled, LOADERS["resumable"]):
        outcome = train(with_loader(make), overfit_batches=2)
        assert outcome.epoch(0) == outcome.epoch(2) == ALL[:8]


def test_two_loaders_of_one_size_are_not_paired_and_a_cycled_one_reshuffles():
    seen = train(
        with_loader(lambda d: [shuffled(d, 5), shuffled(d, 5), shuffled(Noisy(10), 5)]), max_epochs=2
    ).model.seen
    first, second, short = (np.array([batch[at : at + 5] for _, batch in seen]) for at in (0, 5, 10))
    assert (first != second).any() and len({tuple(cycle) for cycle in short.reshape(6, 10)}) == 6
    assert (np.sort(short.reshape(6, 10)) == np.arange(10)).all()


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_an_unmanaged_loader_is_passed_through():
    def loaders(dataset):
        return {"a": shuffled(dataset), "b": OwnIteration(Noisy(30, noise=False), 4)}

    outcome = train(with_loader(loaders, unmanaged_loaders=["b"]))
    assert list(outcome.data.samplers) == ["a"] and type(outcome.trainer.train_dataloader["b"]) is OwnIteration
    assert train(with_loader(lambda d: OwnIteration(d, 4), unmanaged_loaders=["train"])).epoch(2) == ALL
    with pytest.raises(ValueError, match=r"names \['c'\]"):
        train(with_loader(shuffled, unmanaged_loaders=["c"]))


def test_torch_geometric_loader_is_adopted_with_its_collate():
    from torch_geometric.data import Data as Graph
    from torch_geometric.loader import DataLoader as GraphLoader

    class Graphs(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch if isinstance(batch, dict) else {"index": batch.y, "x": batch.x}

    graphs = [Graph(x=torch.full((1, 4), index / 30), y=torch.tensor([index])) for index in range(30)]
    whole = assert_resumes(data=with_loader(lambda _: GraphLoader(graphs, 4, shuffle=True)), model=Graphs)
    assert sorted(whole.epoch(1)) == ALL


def test_order_that_depends_on_the_model_resumes():
    class Hardest:
        def __init__(self, module):
            self.module = module

        def __len__(self):
            return 30

        def __iter__(self):
            bias = self.module.trainer.lightning_module.layers[0].bias.detach().sum()
            return iter(torch.sin(torch.arange(30) * bias * 100).argsort())

    assert_resumes(data=partial(Data, lambda module: DataLoader(module.dataset, 4, sampler=Hardest(module))))


def test_looking_at_the_loader_or_sampler_moves_nothing():
    def look(trainer):
        assert leaves(next(iter(trainer.train_dataloader)))
        list(trainer.datamodule.samplers["train"]), next(iter(trainer.datamodule.train_dataloader()))

    sampler = ls.RandomSampler()
    setup = with_loader(lambda d: DataLoader(d, 4, sampler=sampler))
    assert train(setup, partial(Net, at={"epoch_start": look, "batch_start": look})).model.seen == train().model.seen


@pytest.mark.parametrize("methods", [{}, {"__len__": lambda stream: stream.size}])
def test_trusted_stream_that_counts_its_passes_resumes(methods):
    def collate(rows):
        return {"index": torch.stack(rows)[:, 0].long(), "x": torch.stack(rows)[:, 1:].repeat(1, 4)}

    stream = type("Stream", (Reshuffling,), methods)
    assert_resumes(
        (3, 8, 11, 16),
        data=with_loader(lambda _: DataLoader(stream(32), 4, collate_fn=collate), trust_stream_state=True),
    )


def test_step_that_takes_its_own_batches_resumes():
    class Pulling(Net):
        def training_step(self, dataloader_iter):
            return super().training_step([next(dataloader_iter)[0] for _ in range(2)], 0)

        def on_train_batch_start(self, *_):
            pass

    whole, first = train(model=Pulling), interrupted(6, model=Pulling)
    rest = train(model=Pulling, resume="saved.ckpt")
    assert first.model.seen + rest.model.seen == whole.model.seen and rest.events[-1] == whole.events[-1]


def test_no_training_batches_is_no_error():
    assert train(limit_train_batches=0).model.seen == []


def test_subclass_keeps_its_attributes_and_its_own_length():
    named = type("Named", (DataLoader,), {"name": "mine"})
    assert train(with_loader(lambda d: named(d, 4)), max_epochs=1).trainer.train_dataloader.name == "mine"
    short = type("Short", (DataLoader,), {"__len__": lambda _: 2})
    assert len(assert_resumes((1, 3), data=with_loader(lambda d: short(d, 4, shuffle=True))).model.seen) == 6


@pytest.mark.parametrize(("shards", "starts"), [(True, [0, 100, 200]), (False, [0, 12, 24])])
def test_reloaded_stream_carries_on_only_if_it_is_the_same(shards, starts):
    class Shard(data.IterableDataset):
        def __init__(self, start):
            self.start = start

        def __iter__(self):
            return (Noisy(999)[self.start + index] for index in range(50))

    def loader(module):
        return ResumableLoader(Shard(100 * shards * module.trainer.current_epoch), 4, sampler=ls.StreamSampler(12))

    setup = {"data": partial(Data, loader), "reload_dataloaders_every_n_epochs": 1}
    whole = assert_resumes((3, 4), **setup)
    assert [whole.epoch(epoch) for epoch in range(3)] == [list(range(start, start + 12)) for start in starts]
    first = train(model=partial(Net, at={"batch_start": on_call(4, save)}), raises=Crash, **setup)
    assert_continues(whole, first, train(resume="saved.ckpt", **setup))


def test_a_foreign_sampler_that_a_reload_builds_keeps_its_own_generator():
    def sampler(epoch):
        return InPlace(list(range(30)), np.random.default_rng(epoch))

    loaders = partial(Data, lambda module: DataLoader(module.dataset, 4, sampler=sampler(module.trainer.current_epoch)))
    whole = assert_resumes((3, 8, 11), data=loaders, reload_dataloaders_every_n_epochs=1)
    assert [whole.epoch(epoch) for epoch in range(3)] == [list(sampler(epoch)) for epoch in range(3)]
