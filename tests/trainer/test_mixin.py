import logging
import multiprocessing
import pickle
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils import data
from torch.utils.data import DataLoader

import lsamplers as ls
from lsamplers import ResumableLoader, ResumableMixin, StateMismatchError
from lsamplers.trainer import internals
from tests.loading.test_streams import Reshuffling
from tests.samplers.test_wrapped import InPlace
from tests.trainer.lab import (
    QUIET,
    Crash,
    Data,
    L,
    Net,
    Noisy,
    Saver,
    assert_continues,
    assert_resumes,
    leaves,
    shuffled,
    train,
)
from tests.trainer.test_matrix import Growing, crash, decay, on_call, plateau, save, scheduled

ALL = list(range(30))


def with_loader(make, **options):
    return partial(Data, lambda module: make(module.dataset), **options)


def interrupted(after=3, **setup):
    return train(callbacks=[Saver(after)], raises=Crash, **setup)


class Items(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        order = range(30) if info is None else range(info.id, 30, info.num_workers)
        return (Noisy(30)[index] for index in order)


class SizedItems(Items):
    def __len__(self):
        return 30


def hierarchical(dataset):
    from pytorch_metric_learning.samplers import HierarchicalSampler
    from pytorch_metric_learning.utils import common_functions

    labels = np.stack([np.arange(30) % 6, np.arange(30) % 6 // 2], axis=1)
    assert common_functions.NUMPY_RANDOM is np.random
    return DataLoader(dataset, batch_sampler=HierarchicalSampler(labels, 4, 1, batches_per_super_tuple=3))


LOADERS = {
    "unshuffled": lambda d: DataLoader(d, 4),
    "drop_last": lambda d: shuffled(d, drop_last=True),
    "generator": lambda d: shuffled(d, generator=torch.Generator()),
    "resumable": lambda d: ResumableLoader(d, 4, shuffle=True),
    "epoch_size": lambda d: DataLoader(d, 4, sampler=ls.RandomSampler(epoch_size=26)),
    "batch_sampler": lambda d: DataLoader(d, batch_sampler=ls.BatchSampler(ls.RandomSampler(d), 4)),
    "m_per_class": lambda d: DataLoader(d, 4, sampler=ls.MPerClassSampler("targets", 2)),
    "m_per_class_samples": lambda d: DataLoader(d, 4, sampler=ls.MPerClassSampler(d.targets, 2, 4, balance="samples")),
    "epoch_batch": lambda d: DataLoader(d, batch_sampler=ls.EpochBatchSampler(4, 7)),
    "simple_batch": lambda d: DataLoader(d, batch_sampler=ls.SimpleBatchSampler(8, 2)),
    "weighted": lambda d: DataLoader(d, 4, sampler=ls.WeightedSampler("weights", replacement=False)),
    "mixture": lambda d: DataLoader(data.ConcatDataset([d, Noisy(6)]), 4, sampler=ls.MixtureSampler(weights=[1, 1])),
    "mixture_drop_last": lambda d: DataLoader(d, 4, sampler=ls.MixtureSampler([20, 10], [1, 1]), drop_last=True),
    "bucket": lambda d: DataLoader(d, batch_sampler=ls.BucketSampler("lengths", max_tokens=70)),
    "torch_weighted": lambda d: DataLoader(d, 4, sampler=data.WeightedRandomSampler(d.weights, 30)),
    "torch_subset": lambda d: DataLoader(d, 4, sampler=data.SubsetRandomSampler(range(3, 30))),
    "hierarchical": hierarchical,
    "shuffled_in_place": lambda d: DataLoader(d, 4, sampler=InPlace(list(range(30)))),
    "stream": lambda d: DataLoader(Items(), 4),
    "stream_with_length": lambda d: DataLoader(SizedItems(), 4),
    "stream_with_workers": lambda d: DataLoader(Items(), 4, num_workers=2),
    "stream_sampler": lambda d: ResumableLoader(Items(), 4, sampler=ls.StreamSampler(26), num_workers=2),
    "stream_beside_indices": lambda d: [shuffled(Noisy(12)), DataLoader(Items(), 4)],
}


@pytest.mark.parametrize("name", LOADERS)
def test_every_kind_of_loader_resumes_exactly(name):
    assert_resumes((3, 7, 8, 11), data=with_loader(LOADERS[name]))


def test_no_skipped_sample_is_read_and_later_epochs_are_whole(caplog):
    first = interrupted()
    with caplog.at_level(logging.INFO, "lightning.pytorch.lsamplers"):
        caplog.handler.setLevel(logging.INFO)
        logging.getLogger("lightning.pytorch.lsamplers").addHandler(caplog.handler)
        rest = train(resume="saved.ckpt")
    assert rest.data.dataset.read[:18] == rest.epoch(0) and sorted(first.epoch(0) + rest.epoch(0)) == ALL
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


def test_a_sweep_of_global_seeds_varies_dropout_even_with_a_fixed_sampler_seed():
    def draws(seed):
        drawn = []
        setup = with_loader(lambda d: DataLoader(d, 4, sampler=ls.RandomSampler(seed=5)))
        outcome = train(setup, partial(Net, at={"step": lambda _: drawn.append(torch.rand(1).item())}), seed=seed)
        return outcome.epoch(0), drawn

    (order_0, drawn_0), (order_1, drawn_1) = draws(0), draws(1)
    assert order_0 == order_1 and len({*drawn_0, *drawn_1}) == 48


def test_split_that_comes_out_differently_is_a_mismatch():
    setup = with_loader(lambda d: shuffled(data.random_split(d, [24, 6])[0]))
    interrupted(data=setup)
    with pytest.raises(StateMismatchError, match=r"'train'.*random_split"):
        train(setup, resume="saved.ckpt")


def test_other_loader_names_are_a_mismatch():
    interrupted()
    with pytest.raises(StateMismatchError, match=r"\['train'\].*\['a'\]"):
        train(with_loader(lambda d: {"a": shuffled(d)}), resume="saved.ckpt")


class Plain(L.LightningDataModule):
    def train_dataloader(self):
        return shuffled(Noisy(30))

    def val_dataloader(self):
        return DataLoader(Noisy(8), 4)


class MixinLast(Plain, ResumableMixin):
    def state_dict(self):
        return {"own": 1}


def test_order_of_bases_renaming_and_own_state_lose_nothing():
    assert_continues(train(), interrupted(data=MixinLast), train(resume="saved.ckpt"))
    assert set(torch.load("saved.ckpt", weights_only=True)["lsamplers"]["loaders"]) == {"train"}


def test_mixin_on_a_lightning_module_fails_at_definition():
    with pytest.raises(TypeError, match="goes on the LightningDataModule"):
        type("Wrong", (ResumableMixin, Net), {})


def test_checkpoint_from_before_the_mixin_resumes_with_a_warning_only_inside_an_epoch(recwarn):
    interrupted(data=Plain)
    with pytest.warns(UserWarning, match="without lsamplers"):
        rest = train(resume="saved.ckpt")
    assert rest.trainer.global_step == 24 and sorted(rest.epoch(1)) == ALL
    train(Plain, max_epochs=1).trainer.save_checkpoint("ended.ckpt")
    assert len(train(resume="ended.ckpt").model.seen) == 16
    assert not [each for each in recwarn if "without lsamplers" in str(each.message)]


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_what_cannot_be_adopted_is_refused_unless_named_unmanaged():
    def loaders(dataset):
        return {"a": shuffled(dataset), "b": OwnIteration(Noisy(30, noise=False), 4)}

    with pytest.raises(ValueError, match=r"'b'.*own __iter__.*unmanaged_loaders"):
        train(with_loader(loaders))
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


def test_outside_a_trainer_the_datamodule_gives_a_resumable_loader():
    module = Data()
    loader = module.train_dataloader()
    assert isinstance(loader, ResumableLoader) and module.samplers == {"train": loader.sampler}


def test_validation_with_a_sampler_of_ours_is_whole_after_the_sanity_check():
    class Validating(Data):
        def val_dataloader(self):
            self.val = Noisy(20)
            return DataLoader(self.val, 4, sampler=ls.SequentialSampler())

    assert train(Validating, max_epochs=1).data.val.read == [*range(8), *range(20)]


@pytest.mark.parametrize("steps", [8, 11])
def test_second_fit_continues_the_first(steps):
    model = scheduled(decay, interval="step")
    whole, first = train(model=model, max_steps=20), train(model=model, max_steps=steps)
    L.Trainer(**QUIET).validate(Net(), datamodule=first.data, verbose=False)
    first.trainer.fit_loop.epoch_loop.max_steps = 20
    first.trainer.fit(first.model, datamodule=first.data)
    assert first.model.seen == whole.model.seen and torch.equal(
        first.model.layers[0].weight, whole.model.layers[0].weight
    )


def test_second_fit_after_an_exception_repeats_the_step():
    first = train(model=partial(Net, at={"step": on_call(12, crash)}), raises=Crash)
    first.trainer.fit(first.model, datamodule=first.data)
    assert first.events == train().events


@pytest.mark.parametrize("methods", [{}, {"__len__": lambda stream: stream.size}])
def test_trusted_stream_that_counts_its_passes_resumes(methods):
    def collate(rows):
        return {"index": torch.stack(rows)[:, 0].long(), "x": torch.stack(rows)[:, 1:].repeat(1, 4)}

    stream = type("Stream", (Reshuffling,), methods)
    assert_resumes(
        (3, 8, 11, 16),
        data=with_loader(lambda _: DataLoader(stream(32), 4, collate_fn=collate), trust_stream_state=True),
    )


def test_second_fit_with_another_learning_rate_gets_its_new_optimizer():
    first = train(max_steps=11)
    first.trainer.fit_loop.epoch_loop.max_steps, first.model.lr = 12, 0.002
    first.trainer.fit(first.model, datamodule=first.data)
    assert first.events[-1].learning_rates == (0.002,)


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize("tool", ["lr_find", "scale_batch_size"])
def test_after_tuning_training_starts_at_sample_0_with_the_tuned_value(tool, as_callback):
    setup = partial(Data, lambda module: shuffled(module.dataset, module.batch_size), batch_size=4)
    L.seed_everything(0)
    options = {"lr_find": {"max_lr": 0.005, "early_stop_threshold": None}, "scale_batch_size": {"max_trials": 2}}[tool]
    finder = {"lr_find": L.callbacks.LearningRateFinder, "scale_batch_size": L.callbacks.BatchSizeFinder}[tool]
    model, module = Net(), setup()
    started = L.callbacks.LambdaCallback(on_train_start=lambda *_: model.seen.clear())
    trainer = L.Trainer(
        max_epochs=2,
        callbacks=[started, *([finder(**options)] if as_callback else [])],
        enable_checkpointing=False,
        **QUIET,
    )
    if not as_callback:
        getattr(L.tuner.Tuner(trainer), tool)(model, datamodule=module, **options)
    trainer.fit(model, datamodule=module)
    assert model.seen == train(partial(setup, batch_size=module.batch_size), max_epochs=2).model.seen
    assert model.lr != 0.01 if tool == "lr_find" else len(model.seen[0][1]) == module.batch_size


def test_fast_dev_run_works():
    assert len(train(fast_dev_run=2).model.seen) == 2


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_early_failure_never_replaces_a_good_checkpoint(hook):
    first = interrupted(11)
    failing = type("Failing", (L.Callback,), {hook: lambda *_, **__: crash(None)})()
    train(resume="saved.ckpt", callbacks=[failing, L.callbacks.OnExceptionCheckpoint(".", "saved")], raises=Crash)
    assert torch.load("saved.ckpt", weights_only=True)["global_step"] == 11
    assert_continues(train(), first, train(resume="saved.ckpt"))


def test_weights_that_match_no_safe_point_are_marked():
    model = partial(Net, manual=1, at={"stepped": on_call(3, crash)})
    train(model=model, callbacks=[L.callbacks.OnExceptionCheckpoint(".", "saved")], raises=Crash)
    with pytest.warns(UserWarning, match="not exact.*optimizer had stepped"):
        train(model=partial(Net, manual=1), resume="saved.ckpt")


def test_large_buffers_are_rewound_if_they_change_and_not_copied_if_they_do_not():
    copies = set()

    class Large(Net):
        def __init__(self, **options):
            super().__init__(**options)
            self.register_buffer("constant", torch.ones(100_000))
            self.register_buffer("codebook", torch.ones(100_000))

        def loss(self, batch):
            if self.training:
                self.codebook.data.add_(1)
                copies.add(self.trainer.datamodule._lsamplers_run.tracker.buffers._large["constant"].copy)
            return super().loss(batch)

    whole = train(model=Large)
    assert len(copies) == 1
    first = train(
        model=partial(Large, at={"step": on_call(12, crash)}),
        callbacks=[L.callbacks.OnExceptionCheckpoint(".", "saved")],
        raises=Crash,
    )
    assert "constant" not in torch.load("saved.ckpt", weights_only=True)["lsamplers"]["tensors"]
    assert_continues(whole, first, train(model=Large, resume="saved.ckpt"))


def test_parameters_changed_by_epoch_hooks_are_changed_once():
    def shrink(trainer):
        trainer.lightning_module.layers[0].weight.data.mul_(0.9)

    model = partial(Net, at={"epoch_start": shrink, "epoch_end": shrink})
    whole, first = assert_resumes(model=model), train(model=model, max_steps=11)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(whole, first, train(model=model, resume="saved.ckpt"))


def test_state_loads_into_loaders_that_already_exist():
    class RestoresLate(L.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = True

        def setup(self, trainer):
            super().setup(trainer)
            assert trainer.estimated_stepping_batches == 24
            assert trainer.datamodule.train_dataloader().batch_sampler.batch_size == 4  # as DeepSpeed asks

    def setup():
        loader = ResumableLoader(Noisy(30), 4, shuffle=True)
        return Data(lambda _: loader)

    first = interrupted(11, data=setup, strategy=RestoresLate())
    assert_continues(train(setup), first, train(setup, resume="saved.ckpt", strategy=RestoresLate()))


def test_step_that_takes_its_own_batches_resumes():
    class Pulling(Net):
        def training_step(self, dataloader_iter):
            return super().training_step([next(dataloader_iter)[0] for _ in range(2)], 0)

        def on_train_batch_start(self, *_):
            pass

    whole, first = train(model=Pulling), interrupted(6, model=Pulling)
    rest = train(model=Pulling, resume="saved.ckpt")
    assert first.model.seen + rest.model.seen == whole.model.seen and rest.events[-1] == whole.events[-1]


@pytest.mark.parametrize("held", [ls.RandomSampler(seed=1), OmegaConf.create({"a": {"b": [1, 2.5, "c"]}})])
def test_saved_hyperparameters_do_not_break_resuming(held):
    class Saving(Data):
        def __init__(self, held):
            super().__init__()
            self.save_hyperparameters()

    assert_resumes((3,), data=partial(Saving, held))
    assert torch.load("saved.ckpt", weights_only=True)["global_step"] == 3


def pickle_datamodule(trainer):
    assert pickle.loads(pickle.dumps(trainer.datamodule)).trainer.global_step == trainer.global_step


def test_datamodule_can_be_pickled_with_its_trainer_as_a_spawned_worker_may_need():
    trainer = L.Trainer(max_steps=3, enable_checkpointing=False, **QUIET)
    trainer.fit(Net(at={"batch_start": pickle_datamodule}), datamodule=Data())
    pickle_datamodule(trainer)


def test_missing_private_name_names_the_tested_versions(monkeypatch):
    monkeypatch.setitem(internals._NEEDED, "fit_loop.", "_renamed_upstream")
    with pytest.raises(RuntimeError, match=r"_renamed_upstream.*2\.4, 2\.5 and 2\.6"):
        train()


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_an_attribute_that_both_loaders_use_never_leaks_validation_data(sanity_steps):
    class Sharing(Data):
        def loader(self, indices, batch_size):
            self.dataset, self.batch_size = data.Subset(Noisy(50), indices), batch_size
            return shuffled(self.dataset, self.batch_size)

        def train_dataloader(self):
            return self.loader(range(30), 4)

        def val_dataloader(self):
            return self.loader(range(30, 50), 10)

    outcome = train(Sharing, num_sanity_val_steps=sanity_steps)
    assert [sorted(outcome.epoch(epoch)) for epoch in range(3)] == [ALL] * 3 and len(outcome.model.seen) == 24


def test_a_split_that_setup_redoes_while_training_is_not_taken_up():
    def split_again(trainer):
        trainer.datamodule.dataset = data.Subset(Noisy(50), range(20, 50))

    assert sorted(train(model=partial(Net, at={"epoch_end": split_again})).epoch(2)) == ALL


@pytest.mark.parametrize("hook", ["batch_end", "epoch_end"])
def test_another_trainer_may_validate_with_the_same_datamodule_meanwhile(hook):
    def validate(trainer):
        L.Trainer(**QUIET).validate(Net(), datamodule=trainer.datamodule, verbose=False)

    assert train(model=partial(Net, at={hook: on_call(2, validate)})).model.seen == train().model.seen


def test_saving_after_evaluating_other_data_keeps_the_state_and_later_changes():
    first = train(Growing, max_steps=11)
    first.trainer.validate(first.model, datamodule=Data(), verbose=False)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(train(), first, train(Growing, resume="saved.ckpt"))
    first = train(Growing, max_steps=11)
    first.data.dataset.size = 77
    first.trainer.save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt", weights_only=True)["Growing"] == {"size": 77}


class Cooling(Net):
    heat = 1.0

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.heat *= 0.5
        for state in self.trainer.optimizers[0].state.values():
            state["momentum_buffer"].zero_()

    def loss(self, batch):
        loss, indices = super().loss(batch)
        return loss * self.heat, indices

    def on_train_epoch_end(self):
        self.heat *= 1.5

    def on_save_checkpoint(self, checkpoint):
        checkpoint["heat"] = self.heat

    def on_load_checkpoint(self, checkpoint):
        self.heat = checkpoint.pop("heat")


def test_what_epoch_hooks_do_to_saved_attributes_and_the_optimizer_counts_once():
    whole, first = assert_resumes(model=Cooling), train(model=Cooling, max_steps=11)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(whole, first, train(model=Cooling, resume="saved.ckpt"))


@pytest.mark.parametrize("kind", ["MeanMetric", "CatMetric"])
def test_plateau_on_a_torchmetrics_object_resumes(kind):
    import torchmetrics

    class Measuring(Net):
        def __init__(self):
            super().__init__(lambda *given: {"scheduler": plateau(*given), "monitor": "measured"})
            base = getattr(torchmetrics, kind)
            self.metric = type("Mean", (base,), {"compute": lambda metric: base.compute(metric).mean()})()

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.metric.update(loss.detach())
            self.log("measured", self.metric, on_step=False, on_epoch=True)
            return loss

    assert_resumes((3, 8), model=Measuring)


def test_fine_tuning_resumes_with_its_layers_unfrozen():
    class Thawing(L.callbacks.BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.layers[:3], train_bn=False)

        def finetune_function(self, model, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(model.layers[:3], optimizer)

    class Tuned(Net):
        def configure_callbacks(self):
            return Thawing()

        def configure_optimizers(self):
            return torch.optim.SGD(self.layers[-1].parameters(), 0.01, momentum=0.9)

    assert_resumes((3, 11, 19), model=Tuned)


def test_the_best_checkpoint_exists_when_the_modules_validation_hook_runs():
    class Copying(Net):
        def on_validation_end(self):
            assert self.trainer.sanity_checking or Path(self.trainer.checkpoint_callback.best_model_path).is_file()

    assert train(model=Copying, callbacks=[L.callbacks.ModelCheckpoint(".", save_on_train_epoch_end=False)]).saved_after


def test_hook_that_needs_a_step_gets_an_explanation(caplog):
    model = partial(Net, at={"epoch_end": lambda trainer: trainer.lightning_module.seen[-1]})
    interrupted(8, model=model)
    logging.getLogger("lightning.pytorch.lsamplers").addHandler(caplog.handler)
    train(model=model, resume="saved.ckpt", raises=IndexError)
    assert "pass over an empty one" in caplog.text


def test_a_program_that_a_worker_starts_can_be_terminated():
    def start_and_stop(_):
        child = subprocess.Popen(["sleep", "20"])
        child.terminate()
        assert child.wait(5) < 0

    assert train(with_loader(lambda d: shuffled(d, num_workers=1, worker_init_fn=start_and_stop)), max_epochs=1).epoch(
        0
    )


def test_no_worker_outlives_an_exception_in_the_loader():
    before = set(multiprocessing.active_children())
    outcome = train(with_loader(lambda _: shuffled(Noisy(30, lambda index: index == 5), num_workers=2)), raises=Crash)
    assert outcome.error.__traceback__ and set(multiprocessing.active_children()) <= before


def test_no_training_batches_is_no_error():
    assert train(limit_train_batches=0).model.seen == []


def test_subclass_keeps_its_attributes_and_may_not_have_another_length():
    named = type("Named", (DataLoader,), {"name": "mine"})
    assert train(with_loader(lambda d: named(d, 4)), max_epochs=1).trainer.train_dataloader.name == "mine"
    with pytest.raises(ValueError, match="own __len__"):
        train(with_loader(lambda d: type("Short", (DataLoader,), {"__len__": lambda _: 2})(d, 4)))


@pytest.mark.parametrize("exact_eval", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_random_validation_is_replayed(exact_eval, options):
    class RandomValidation(Data):
        def val_dataloader(self):
            return shuffled(Noisy(12), **options)

    model = scheduled(plateau, monitor="val_loss")
    assert_resumes((11,), data=partial(RandomValidation, exact_eval=exact_eval), model=model, limit_val_batches=2)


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


def test_persistent_validation_workers_follow_the_run_seed_or_their_own_generator():
    def loss(seed, generator=None):
        data = Data()
        data.val_dataloader = lambda: DataLoader(
            Noisy(4), 4, num_workers=1, persistent_workers=True, generator=generator
        )
        seen = []
        watch = L.callbacks.LambdaCallback(on_validation_batch_start=lambda *given: seen.append(given[2]["x"].sum()))
        train(lambda: data, callbacks=[watch], seed=seed, max_epochs=1, num_sanity_val_steps=0)
        return seen

    assert loss(1) != loss(2)
    assert loss(1, torch.Generator().manual_seed(5)) == loss(2, torch.Generator().manual_seed(5))
