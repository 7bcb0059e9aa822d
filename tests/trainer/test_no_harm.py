"""With us against without us: what plain Lightning does, it also does with the mixin and with the callback."""

import inspect
import warnings
from functools import partial

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from lsamplers import ExactResume, ResumableMixin
from tests.support.lab import QUIET, Crash, L, Noisy, ddp, leaves, shuffled
from tests.support.loaders import LOADERS, UNADOPTED, Endless, Lazy, Tiles, Windows
from tests.support.processes import on_ranks

OwnBatches = type("OwnBatches", (data.BatchSampler,), {})  # under DDP, Lightning gives torch's own a batch size of 1
HOOKS = [name for name, _ in inspect.getmembers(L.Callback, inspect.isfunction) if name.startswith("on_")]
# Each is a loader, the Trainer's options, and whether the samples of an epoch are the same whatever the seed.
SETUPS = {
    "unshuffled": (LOADERS["unshuffled"], {}, True),
    "shuffled": (shuffled, {}, True),
    "drop_last": (LOADERS["drop_last"], {}, False),
    "workers": (partial(shuffled, num_workers=1, persistent_workers=True), {}, True),
    "weighted": (LOADERS["torch_weighted"], {}, False),
    "subset": (lambda d: DataLoader(d, 4, sampler=data.SubsetRandomSampler(range(4, 30))), {}, True),
    "list_of_indices": (lambda d: DataLoader(d, 4, sampler=[5, 5, 2, 9, 9, 1]), {}, True),
    "batch_sampler": (lambda d: DataLoader(d, batch_sampler=OwnBatches(range(30), 4, False)), {}, True),
    "own_batches": (lambda d: DataLoader(d, batch_sampler=Lazy()), {"use_distributed_sampler": False}, True),
    "keys": (lambda d: DataLoader(Tiles(), 4, sampler=Windows()), {"use_distributed_sampler": False}, True),
    "endless": (
        lambda d: DataLoader(d, 5, sampler=Endless()),
        {"limit_train_batches": 6, "limit_val_batches": 6, "limit_test_batches": 6, "limit_predict_batches": 6}
        | {"use_distributed_sampler": False},
        True,
    ),
    "stream_is_its_iterator": (LOADERS["stream_is_its_iterator"], {}, True),
    "stream": (LOADERS["stream"], {}, True),
    "stream_with_length": (LOADERS["stream_with_length"], {}, True),
    "iterable": (UNADOPTED["iterable"], {}, True),
    "wrapper": (UNADOPTED["wrapper"], {}, True),
    "stateful": (UNADOPTED["stateful"], {}, True),
    "list_of_batches": (lambda d: DataLoader(list(DataLoader(d, 5)), None), {}, True),
    "two": (lambda d: [DataLoader(d, 5), DataLoader(Noisy(10), 5)], {}, False),
    "accumulation": (shuffled, {"accumulate_grad_batches": 3, "val_check_interval": 2}, True),
    "max_steps": (shuffled, {"max_steps": 5}, False),
    "limit": (shuffled, {"limit_train_batches": 0.5}, False),
    "overfit": (LOADERS["unshuffled"], {"overfit_batches": 2}, False),
    "fast_dev_run": (shuffled, {"fast_dev_run": 2}, False),
    "reload": (shuffled, {"reload_dataloaders_every_n_epochs": 1}, True),
}


class Model(L.LightningModule):
    def __init__(self, fails_in=None):
        super().__init__()
        self.weight, self.seen, self.calls, self.fails_in = torch.nn.Parameter(torch.ones(1)), {}, [], fails_in

    def note(self, batch, batch_idx, dataloader_idx=0):
        indices = [index for leaf in leaves(batch) for index in leaf["index"].tolist()]
        stage = self.trainer.state.stage.value
        if stage != "sanity_check":  # it takes the first batches of any order
            self.seen.setdefault((self.trainer.state.fn.value, stage, self.current_epoch), []).extend(indices)
        return self.weight.sum()

    def training_step(self, batch, batch_idx):
        return self.note(batch, batch_idx)

    validation_step = test_step = predict_step = note

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def called(name, _, trainer, module, *arguments, **keywords):
    module.calls.append((name, trainer.current_epoch, trainer.global_step, *filter(is_number, arguments)))
    if name == module.fails_in:
        raise Crash(name)


def is_number(value):
    return type(value) is int


def hook(name):
    return lambda *arguments, **keywords: called(name, *arguments, **keywords)


Calls = type("Calls", (L.Callback,), {name: hook(name) for name in HOOKS})


class Writer(L.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, *_):
        module.calls.append(("indices", len(batch_indices), batch_indices == batch["index"].tolist()))


def observe(form, setup, fails_in=None, options=dict):
    make, own_options, _ = SETUPS[setup]
    to_predict = make(Noisy(30))
    for loader in to_predict if isinstance(to_predict, list) else [to_predict]:
        # Lightning cannot rebuild a loader that it saw being made with a positional batch size.
        vars(loader).pop("__pl_saved_args", None)

    class Data(*[ResumableMixin] * (form == "mixin"), L.LightningDataModule):
        def train_dataloader(self):
            model.calls.append(("train_dataloader", self.trainer.current_epoch))
            return make(Noisy(30))

        def val_dataloader(self):
            return make(Noisy(30))

        test_dataloader = val_dataloader

        def predict_dataloader(self):
            return to_predict

    L.seed_everything(0, verbose=False)
    model, callbacks = Model(fails_in), [Calls(), Writer(), *[ExactResume()] * (form == "callback")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        usual = {"max_epochs": 2, "enable_checkpointing": False, **QUIET}
        trainer = L.Trainer(callbacks=callbacks, **usual | own_options | options())
        try:
            for run in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
                run(model, datamodule=Data(), **{"verbose": False} if run in (trainer.validate, trainer.test) else {})
        except Crash as error:
            model.calls.append((repr(error), error.__context__, trainer.state.status.value))
    said = {str(each.message) for each in caught if issubclass(each.category, UserWarning)}
    return {"seen": model.seen, "calls": model.calls, "warnings": said, "steps": trainer.global_step}


def assert_alike(setup, ours, plain):
    """Each holds what every rank observed."""
    for one, other in zip(ours, plain, strict=True):
        assert {**one, "seen": None} == {**other, "seen": None}, setup
    found, expected = (
        {place: sorted(index for rank in ranks for index in rank["seen"][place]) for place in ranks[0]["seen"]}
        for ranks in (ours, plain)
    )
    measure = list if SETUPS[setup][2] else len
    assert {at: measure(each) for at, each in found.items()} == {at: measure(each) for at, each in expected.items()}


@pytest.mark.parametrize("setup", SETUPS)
def test_every_stage_runs_as_in_plain_lightning(setup):
    plain = observe("plain", setup)
    assert {place[0] for place in plain["seen"]} == {"fit", "validate", "test", "predict"}
    for form in ("mixin", "callback"):
        ours = observe(form, setup)
        if setup == "max_steps":  # a stop inside an epoch asks for the state, before the epoch's end changes it
            ours["calls"].remove(("on_save_checkpoint", 0, 5))
        assert_alike(setup, [ours], [plain])


def observe_all(setups):
    return {setup: [observe(form, setup, options=ddp) for form in ("mixin", "plain")] for setup in setups}


def test_every_stage_runs_as_in_plain_lightning_on_two_ranks():
    setups = [*SETUPS][:17]
    ranks = on_ranks(2, observe_all, setups)
    for setup in setups:
        assert_alike(setup, *([rank[setup][form] for rank in ranks] for form in (0, 1)))


@pytest.mark.parametrize(
    "hook",
    [
        "on_fit_start",
        "on_train_start",
        "on_train_epoch_start",
        "on_before_backward",
        "on_train_batch_end",
        "on_validation_batch_end",
        "on_train_epoch_end",
        "on_train_end",
        "on_test_batch_start",
    ],
)
def test_a_failure_ends_as_in_plain_lightning(hook):
    ours, plain = (observe(form, "unshuffled", hook) for form in ("mixin", "plain"))
    assert ours == plain and hook in plain["calls"][-1][0]
