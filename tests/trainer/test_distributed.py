"""Real processes on gloo. Each function that takes no fixture runs on every rank."""

import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler

import lsamplers as ls
from tests.support.averages import OwnAverage
from tests.support.lab import (
    QUIET,
    Chosen,
    Crash,
    Data,
    L,
    Net,
    Noisy,
    Plain,
    Saver,
    assert_continues,
    ddp,
    shuffled,
    train,
    with_loader,
)
from tests.support.loaders import LOADERS, Seekable
from tests.support.matrix import crash, on_call, plateau, scheduled
from tests.support.processes import on_ranks


def run(data=Data, model=Net, **options):
    return train(data, model, **ddp(**options))


def resumed_exactly(data=Data, model=Net, after=(2, 5), **options):
    """The uninterrupted run's batches, by epoch."""
    whole = run(data, model, **options)
    for batches in after:
        first = run(data, model, callbacks=[Saver(batches)], raises=Crash, **options)
        assert_continues(whole, first, run(data, model, resume="saved.ckpt", **options))
    return [[batch for epoch, batch in whole.model.seen if epoch == number] for number in range(3)]


def samples(ranks, epoch=0):
    return [index for rank in ranks for batch in rank[epoch] for index in batch]


class Gathering(Net):
    def training_step(self, batch, batch_idx):
        if self.trainer.datamodule.pad:
            self.all_gather(batch["x"])  # needs equal shapes
        else:
            dist.all_gather_object([None] * self.trainer.world_size, batch["index"])
        return super().training_step(batch, batch_idx)


def unseeded(pad):
    def fit(resume=None, callbacks=()):
        torch.seed()
        model = Gathering()
        trainer = L.Trainer(
            max_epochs=2, callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **QUIET, **ddp()
        )
        trainer.fit(model, datamodule=Data(size=33, pad=pad), ckpt_path=resume)
        return model

    whole = fit(callbacks=[L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=3, save_top_k=-1)])
    rest = fit("step=3.ckpt")
    assert rest.seen == whole.seen[3:] and all(map(torch.equal, rest.parameters(), whole.parameters()))
    return [[batch for epoch, batch in whole.seen if epoch == 0]]


@pytest.mark.parametrize(("pad", "repeats"), [(True, 1), (False, 0)])
def test_unseeded_ranks_share_out_one_order_and_resume(pad, repeats):
    ranks = on_ranks(2, unseeded, pad)
    assert set(samples(ranks)) == set(range(33)) and len(samples(ranks)) == 33 + repeats
    assert len(ranks[0][0]) == len(ranks[1][0]) == 5


class Halves(DistributedSampler):
    def __iter__(self):
        return iter(torch.randperm(15).add(15 * self.rank).tolist())


def own_part(size):
    return data.Subset(Noisy(100), range(50 * dist.get_rank(), 50 * dist.get_rank() + size))


NO_INJECTION = {"use_distributed_sampler": False}
SHARDING = {
    "unshuffled": (lambda d: DataLoader(d, 4), {}),
    "overfit": (lambda d: shuffled(d), {"overfit_batches": 4}),
    "drop_last": (lambda d: shuffled(d, drop_last=True), {}),
    "ours": (lambda d: DataLoader(d, 4, sampler=ls.SequentialSampler()), NO_INJECTION),
    "our_loader": (lambda d: ls.ResumableLoader(d, 4, shuffle=True), NO_INJECTION),
    "world_size_1": (lambda d: ls.ResumableLoader(d, 8, shuffle=True, world_size=1), {}),
    "distributed": (
        lambda d: DataLoader(Noisy(31), 4, sampler=DistributedSampler(range(31), shuffle=False, drop_last=True)),
        {},
    ),
    "distributed_seed": (lambda d: DataLoader(d, 4, sampler=DistributedSampler(d, seed=7)), NO_INJECTION),
    "foreign": (lambda d: DataLoader(d, 4, sampler=list(range(29, -1, -1))), {}),
    "subclass": (lambda d: DataLoader(d, 4, sampler=Halves(d)), {}),
    "own_data": (lambda d: shuffled(own_part(15)), NO_INJECTION),
    "own_data_uneven": (lambda d: shuffled(own_part(15 - 6 * dist.get_rank())), NO_INJECTION),
    "own_data_uneven_dropped": (lambda d: shuffled(own_part(17 - 4 * dist.get_rank()), drop_last=True), NO_INJECTION),
}


def sharding_table():
    return {name: resumed_exactly(with_loader(make), **options) for name, (make, options) in SHARDING.items()}


def test_every_row_of_the_sharding_tables():
    tables = on_ranks(2, sharding_table)
    rows = {name: [table[name] for table in tables] for name in SHARDING}
    for name, (first, second) in rows.items():
        assert len(first[0]) == len(second[0]), name
    for name in (
        "unshuffled",
        "overfit",
        "ours",
        "our_loader",
        "distributed",
        "distributed_seed",
        "foreign",
        "subclass",
    ):
        assert sorted(samples(rows[name])) == list(range(30)), name
        is_shuffled = name in ("unshuffled", "our_loader", "distributed_seed", "subclass")
        assert (samples(rows[name], 0) != samples(rows[name], 1)) == is_shuffled, name
    assert rows["distributed_seed"][0][0][0] == ls.RandomSampler(30, seed=7).next(4)
    assert len(set(samples(rows["drop_last"]))) == len(samples(rows["drop_last"])) == 24
    assert Counter(samples(rows["world_size_1"])) == dict.fromkeys(range(30), 2)
    assert set(samples(rows["subclass"][:1])) == set(range(15))
    first, second = (samples([rank]) for rank in rows["own_data"])
    assert sorted(first) == list(range(15)) and second == [index + 50 for index in first]  # they began with one seed
    assert set(samples(rows["own_data_uneven"])) == {*range(15), *range(50, 59)}
    assert len(set(samples(rows["own_data_uneven_dropped"]))) == 24


def every_loader(names):
    return {name: resumed_exactly(with_loader(LOADERS[name])) for name in names}


@pytest.mark.slow
def test_every_sampler_shards_and_resumes():
    names = [name for name in LOADERS if "stream" not in name]
    first, second = on_ranks(2, every_loader, names)
    for name in names:
        assert len(first[name][0]) == len(second[name][0]) and first[name][0] != second[name][0], name
    for name in ("m_per_class", "m_per_class_samples", "bucket", "weighted"):
        assert set(samples([first[name], second[name]])) == set(range(30)), name
    assert all(sorted(Counter(index % 5 for index in batch).values()) == [2, 2] for batch in second["m_per_class"][0])


class OwnStream(data.IterableDataset):
    """Rank 1's ends early."""

    def __init__(self):
        self.rank = dist.get_rank()

    def __iter__(self):
        info = data.get_worker_info()
        order = 100 * self.rank + torch.arange(44 - 9 * self.rank)
        for index in order[info.id :: 2] if info else order:
            yield Noisy(200)[int(index)]


def streams():
    def trusted(_):
        collate = lambda rows: {"index": torch.stack(rows)[:, 0].long(), "x": torch.stack(rows)[:, 1:].repeat(1, 4)}  # noqa: E731
        return DataLoader(Seekable(60 + 10 * dist.get_rank()), 2, collate_fn=collate)

    resumed_exactly(with_loader(trusted, trust_stream_state=True), after=(21,))
    resumed_exactly(with_loader(lambda _: DataLoader(OwnStream(), 4, num_workers=2)), after=(5,))
    resumed_exactly(
        with_loader(lambda _: ls.ResumableLoader(OwnStream(), 4, sampler=ls.StreamSampler(30))), after=(11,)
    )
    return resumed_exactly(with_loader(lambda _: DataLoader(OwnStream(), 4)), after=(9, 12))


def refused_stream():
    with pytest.raises(ls.StateMismatchError, match=r"world_size was 2 and is now 3"):
        run(with_loader(lambda _: DataLoader(OwnStream(), 4)), resume="saved.ckpt")


def test_streams_resume_and_end_together_but_not_on_other_ranks():
    first, second = on_ranks(2, streams)
    assert samples([first]) == list(range(36)) and samples([second]) == list(range(100, 135))
    on_ranks(3, refused_stream)


def elastic_leg(batch_size, steps, resume, pad, accumulate=1):
    setup = with_loader(lambda _: shuffled(Noisy(401), batch_size), pad=pad)
    stop = {"callbacks": [Saver(steps)], "raises": Crash} if steps else {}
    outcome = run(
        setup,
        resume=resume,
        max_epochs=2,
        accumulate_grad_batches=accumulate,
        val_check_interval=0.5 if accumulate == 1 else 1.0,
        **stop,
    )
    return [
        [batch for epoch, batch in outcome.model.seen if epoch == number] for number in range(2)
    ], outcome.model.validated


@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.slow
def test_ranks_and_batch_size_change_twice_inside_an_epoch(pad):
    legs = [
        on_ranks(2, elastic_leg, 8, 3, None, pad),
        on_ranks(3, elastic_leg, 32, 2, "saved.ckpt", pad),
        on_ranks(1, elastic_leg, 5, 0, "saved.ckpt", pad),
    ]
    ranks = [seen for leg in legs for seen, _ in leg]
    assert sorted(samples(ranks, 0)) == sorted(samples(ranks, 1)) == list(range(401))
    assert [epoch for leg in legs for epoch, _ in leg[0][1]] == [0, 0, 1, 1]


@pytest.mark.slow
def test_same_product_of_ranks_batch_size_and_accumulation_gives_the_same_steps():
    def optimizer_steps(ranks, accumulate):
        batches = [seen[0] for seen, _ in ranks]
        return [
            {index for rank in batches for batch in rank[at : at + accumulate] for index in batch}
            for at in range(0, len(batches[0]), accumulate)
        ]

    whole = optimizer_steps(on_ranks(2, elastic_leg, 6, 0, None, False, 2), 2)
    on_ranks(2, elastic_leg, 6, 6, None, False, 2)
    assert optimizer_steps(on_ranks(1, elastic_leg, 8, 0, "saved.ckpt", False, 3), 3) == whole[3:]


def with_schedulers():
    resumed_exactly(model=scheduled(plateau, monitor="train_loss_epoch"), after=(2, 4))
    return resumed_exactly(partial(Data, size=70), accumulate_grad_batches=2, after=(3, 4))


def test_three_ranks_are_bit_identical_with_schedulers():
    assert set(samples(on_ranks(3, with_schedulers))) == set(range(70))


def disagreements():
    rank = dist.get_rank
    cases = {
        "length is 30 on rank 0 and 31": lambda d: shuffled(Noisy(30 + rank())),
        "batch_size is 4 on rank 0 and 5": lambda d: shuffled(d, 4 + rank()),
        "Subset indices": lambda d: shuffled(own_part(20)),
        "dataset's own indices": lambda d: shuffled(Chosen(list(range(rank(), 20 + rank())))),
        "seed is 0 on rank 0 and 1": lambda d: DataLoader(d, 4, sampler=ls.RandomSampler(seed=rank())),
        "weights": lambda d: DataLoader(d, 4, sampler=ls.WeightedSampler(d.weights + rank())),
    }
    for message, make in cases.items():
        with pytest.raises(ValueError, match=f"ranks disagree about loader 'train'.*{message}"):
            run(with_loader(make))
    with pytest.raises(ValueError, match="size is 20 on rank 0 and 21"):
        run(model=partial(Net, at={"epoch_end": lambda trainer: trainer.datamodule.reset(20 + rank())}))
    return True


def test_ranks_that_disagree_fail_and_name_the_difference():
    assert on_ranks(2, disagreements) == [True, True]


def step_draws(apart):
    draws = []

    class Seeding(Net):
        def on_train_start(self):
            torch.manual_seed(torch.initial_seed() + apart * self.global_rank)

    resumed_exactly(model=partial(Seeding, at={"step": lambda _: draws.append(torch.rand(1).item())}), after=(2,))
    return draws


@pytest.mark.parametrize("apart", [False, True])
def test_step_seeds_keep_the_relation_that_the_ranks_began_with(apart):
    first, second = on_ranks(2, step_draws, apart)
    assert set(first).isdisjoint(second) if apart else first == second


class Mean(L.LightningModule):
    def __init__(self, reduces):
        super().__init__()
        self.weight, self.reduces, self.seen = torch.nn.Parameter(torch.zeros(1)), reduces, []

    def validation_step(self, batch, batch_idx):
        if self.reduces:
            dist.all_reduce(torch.zeros(1))
        loader = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        self.seen += [None if loader.is_padding else index for index in batch["index"].tolist()]
        self.log("mean", batch["index"].double().square().mean(), batch_size=len(batch["index"]), sync_dist=True)

    test_step = validation_step


def evaluations():
    seen = {}
    for size, batch_size in [(size, batch_size) for size in (10, 21, 65) for batch_size in (1, 4, 32)]:
        module = ls.ResumableDataModule(None, Noisy(size), Noisy(size), batch_size=batch_size)
        for stage in ("validate", "test"):
            model = Mean(reduces=batch_size > 1)
            (result,) = getattr(L.Trainer(**QUIET, **ddp()), stage)(model, datamodule=module, verbose=False)
            assert result["mean"] == pytest.approx(sum(index**2 for index in range(size)) / size, rel=1e-6)
            seen[size, batch_size, stage] = model.seen
    model = Mean(reduces=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        L.Trainer(**QUIET, **ddp()).validate(
            model, datamodule=ls.ResumableDataModule(None, Noisy(2), batch_size=4), verbose=False
        )
    return seen, model.seen, sum("is_padding" in str(each.message) for each in caught)


@pytest.mark.skipif(L.__name__ != "lightning.pytorch", reason="ResumableDataModule belongs to lightning.pytorch")
@pytest.mark.parametrize("world", [1, 2, 3])
def test_exact_evaluation_equals_one_process(world):
    seen, tiny, warned = zip(*on_ranks(world, evaluations), strict=True)
    for case in seen[0]:
        assert sorted(index for rank in seen for index in rank[case]) == list(range(case[0]))
    assert [index for rank in tiny for index in rank] == [0, 1, None][: max(2, world)] and sum(warned) == (world == 3)


def tensor_parallel():
    from torch.distributed.fsdp import fully_shard  # from torch 2.6 on

    class Sharded(Net):
        def configure_model(self):
            fully_shard(self.layers[0], mesh=self.device_mesh["data_parallel"])

    def fit(**options):
        strategy = L.strategies.ModelParallelStrategy(
            data_parallel_size=2, tensor_parallel_size=2, save_distributed_checkpoint=False
        )
        return train(partial(Data, size=32), Sharded, strategy=strategy, devices=4, max_epochs=1, **options)

    whole, first = fit(), fit(callbacks=[Saver(2)], raises=Crash)
    rest = fit(resume="saved.ckpt")
    assert first.model.seen + rest.model.seen == whole.model.seen
    assert [event.contents for event in first.events + rest.events] == [event.contents for event in whole.events]
    return whole.epoch(0), [event.contents for event in whole.events]


def test_model_parallel_shards_by_data_parallel_rank():
    ranks = on_ranks(4, tensor_parallel)
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3] and sorted(ranks[0][0] + ranks[2][0]) == list(range(32))


def fails_alone():
    at = {"batch_start": on_call(3, lambda trainer: trainer.is_global_zero and crash(trainer))}
    run(
        with_loader(lambda d: shuffled(own_part(30))),
        partial(Net, at=at),
        callbacks=[L.callbacks.OnExceptionCheckpoint(".", "saved")],
        raises=(Crash, RuntimeError),
        **NO_INJECTION,
    )


def continues_after_lone_failure():
    setup = with_loader(lambda d: shuffled(own_part(30)))
    assert run(setup, resume="saved.ckpt", **NO_INJECTION).events == run(setup, **NO_INJECTION).events[2:]


def test_one_rank_saves_everyones_state_after_an_exception_without_a_collective():
    on_ranks(2, fails_alone)
    on_ranks(2, continues_after_lone_failure)


def unshuffled_pair():
    return run(partial(Data, lambda _: [DataLoader(Noisy(30), 4), DataLoader(Noisy(30), 4)]), max_epochs=1).model.seen


def test_unshuffled_loaders_stay_paired_where_lightning_shuffles_them():
    batches = [batch for rank in on_ranks(2, unshuffled_pair) for _, batch in rank]
    assert all(batch[: len(batch) // 2] == batch[len(batch) // 2 :] for batch in batches)
    assert batches[0][:4] != [0, 1, 2, 3]


def swaps_on_first_rank():
    class OnFirstRank(OwnAverage):
        def on_validation_start(self, trainer, module):
            if trainer.is_global_zero:
                super().on_validation_start(trainer, module)

        on_validation_end = on_validation_start

    return len(run(callbacks=[OnFirstRank()], max_epochs=1).model.validated)


def test_weights_swapped_on_one_rank_alone_do_not_hang():
    assert on_ranks(2, swaps_on_first_rank) == [1, 1]


def handed_on():
    class Outer(Plain):
        def train_dataloader(self):
            return Data().train_dataloader()

    passed = Net()
    L.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET, **ddp()).fit(passed, Data().train_dataloader())
    return [[batch for _, batch in model.seen] for model in (passed, run(Outer, max_epochs=1).model)]


def test_a_loader_taken_from_the_datamodule_is_sharded_by_lightning():
    ranks = on_ranks(2, handed_on)
    assert sorted(samples(ranks, 0)) == sorted(samples(ranks, 1)) == list(range(30))
