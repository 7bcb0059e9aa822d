import pickle
from functools import partial

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils import data

import lsamplers as ls
from lsamplers import ResumableMixin
from lsamplers.trainer.adapter import names
from tests.support.lab import (
    ALL,
    QUIET,
    Data,
    L,
    Net,
    Noisy,
    Plain,
    assert_continues,
    assert_resumes,
    interrupted,
    shuffled,
    train,
)


class MixinLast(Plain, ResumableMixin):
    def state_dict(self):
        return {"own": 1}


def test_order_of_bases_renaming_and_own_state_lose_nothing():
    assert_continues(train(), interrupted(data=MixinLast), train(resume="saved.ckpt"))
    assert set(torch.load("saved.ckpt", weights_only=True)["lsamplers"]["loaders"]) == {"train"}


def test_mixin_on_a_lightning_module_fails_at_definition():
    with pytest.raises(TypeError, match=r"goes on the LightningDataModule.*ExactResume"):
        type("Wrong", (ResumableMixin, Net), {})


def test_outside_a_fit_the_datamodule_gives_what_the_user_wrote():
    written = shuffled(Noisy(30))
    module = Data(lambda _: written)
    assert module.train_dataloader() is written and module.samplers == {}
    train(lambda: module)
    assert module.train_dataloader() is written


def test_fast_dev_run_works():
    assert len(train(fast_dev_run=2).model.seen) == 2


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


@pytest.mark.parametrize("kind", ["trainer", "loop", "evaluation loop", "combined", "fetcher", "metric", "package"])
def test_missing_private_name_names_the_tested_versions(monkeypatch, kind):
    monkeypatch.setattr(names, "ALL", list(names.ALL))
    names.Name("_renamed_upstream", kind)
    with pytest.raises(RuntimeError, match=r"_renamed_upstream.*2\.4, 2\.5 and 2\.6"):
        train()


def test_missing_method_of_a_loop_is_named_too(monkeypatch):
    monkeypatch.delattr(L.loops._EvaluationLoop, "_store_dataloader_outputs")
    with pytest.raises(RuntimeError, match="_store_dataloader_outputs"):
        train()


def test_a_split_that_setup_redoes_while_training_is_not_taken_up():
    def split_again(trainer):
        trainer.datamodule.dataset = data.Subset(Noisy(50), range(20, 50))

    assert sorted(train(model=partial(Net, at={"epoch_end": split_again})).epoch(2)) == ALL
