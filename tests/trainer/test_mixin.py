import pickle
from functools import partial

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils import data

import lsamplers as ls
from lsamplers import ResumableLoader, ResumableMixin
from lsamplers.trainer import internals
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
    train,
)


class MixinLast(Plain, ResumableMixin):
    def state_dict(self):
        return {"own": 1}


def test_order_of_bases_renaming_and_own_state_lose_nothing():
    assert_continues(train(), interrupted(data=MixinLast), train(resume="saved.ckpt"))
    assert set(torch.load("saved.ckpt", weights_only=True)["lsamplers"]["loaders"]) == {"train"}


def test_mixin_on_a_lightning_module_fails_at_definition():
    with pytest.raises(TypeError, match="goes on the LightningDataModule"):
        type("Wrong", (ResumableMixin, Net), {})


def test_outside_a_trainer_the_datamodule_gives_a_resumable_loader():
    module = Data()
    loader = module.train_dataloader()
    assert isinstance(loader, ResumableLoader) and module.samplers == {"train": loader.sampler}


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


def test_missing_private_name_names_the_tested_versions(monkeypatch):
    monkeypatch.setitem(internals._NEEDED, "fit_loop.", "_renamed_upstream")
    with pytest.raises(RuntimeError, match=r"_renamed_upstream.*2\.4, 2\.5 and 2\.6"):
        train()


def test_a_split_that_setup_redoes_while_training_is_not_taken_up():
    def split_again(trainer):
        trainer.datamodule.dataset = data.Subset(Noisy(50), range(20, 50))

    assert sorted(train(model=partial(Net, at={"epoch_end": split_again})).epoch(2)) == ALL
