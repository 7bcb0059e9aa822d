from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import lsamplers as ls
from tests.support.lab import ALL, QUIET, Data, L, Net, Noisy, assert_resumes, shuffled, train
from tests.support.matrix import on_call, plateau, scheduled


def test_validation_with_a_sampler_of_ours_is_whole_after_the_sanity_check():
    class Validating(Data):
        def val_dataloader(self):
            self.val = Noisy(20)
            return DataLoader(self.val, 4, sampler=ls.SequentialSampler())

    assert train(Validating, max_epochs=1).data.val.read == [*range(8), *range(20)]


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


@pytest.mark.parametrize("hook", ["batch_end", "epoch_end"])
def test_another_trainer_may_validate_with_the_same_datamodule_meanwhile(hook):
    def validate(trainer):
        L.Trainer(**QUIET).validate(Net(), datamodule=trainer.datamodule, verbose=False)

    assert train(model=partial(Net, at={hook: on_call(2, validate)})).model.seen == train().model.seen


def test_the_best_checkpoint_exists_when_the_modules_validation_hook_runs():
    class Copying(Net):
        def on_validation_end(self):
            assert self.trainer.sanity_checking or Path(self.trainer.checkpoint_callback.best_model_path).is_file()

    assert train(model=Copying, callbacks=[L.callbacks.ModelCheckpoint(".", save_on_train_epoch_end=False)]).saved_after


@pytest.mark.parametrize("exact_eval", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_random_validation_is_replayed(exact_eval, options):
    class RandomValidation(Data):
        def val_dataloader(self):
            return shuffled(Noisy(12), **options)

    model = scheduled(plateau, monitor="val_loss")
    assert_resumes((11,), data=partial(RandomValidation, exact_eval=exact_eval), model=model, limit_val_batches=2)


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
