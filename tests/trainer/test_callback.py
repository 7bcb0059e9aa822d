"""`ExactResume`, for projects without a DataModule. It is also in the resume matrix."""

import contextlib
import importlib
import sys
from pathlib import Path

import pytest

from lsamplers import ExactResume, StateMismatchError
from tests.support.lab import QUIET, Crash, L, Net, Noisy, Saver, assert_continues, interrupted, shuffled, train

OPTIONS = {"max_epochs": 2, **QUIET}


def fit(callback, size=30, resume=None, others=()):
    L.seed_everything(int(bool(resume)), verbose=False)
    model, trainer = Net(), L.Trainer(callbacks=[*others, callback], **OPTIONS, enable_checkpointing=bool(others))
    with contextlib.suppress(Crash):
        trainer.fit(model, shuffled(Noisy(size)), shuffled(Noisy(8)), ckpt_path=resume)
    return model


def test_loaders_passed_to_fit_resume():
    whole, first = fit(ExactResume()), fit(ExactResume(), others=[Saver(11)])
    rest = fit(callback := ExactResume(), resume="saved.ckpt")
    assert first.seen + rest.seen == whole.seen and len(rest.seen) == 5
    assert rest.layers[0].weight.equal(whole.layers[0].weight) and callback.samplers["train"].size == 30


def test_it_has_the_mixins_options():
    fit(ExactResume(), others=[Saver(3)])
    with pytest.raises(StateMismatchError, match="30"):
        fit(ExactResume(), 40, "saved.ckpt")
    with pytest.warns(UserWarning, match="30"):
        assert len(fit(ExactResume(on_mismatch="restart"), 40, "saved.ckpt").seen) == 20
    with pytest.raises(ValueError, match="on_mismatch"):
        ExactResume(on_mismatch="ignore")


def test_a_checkpoint_moves_between_the_callback_and_the_mixin():
    assert_continues(train(), interrupted(form="callback"), train(resume="saved.ckpt"))


def test_beside_the_mixin_it_changes_nothing():
    assert train(callbacks=[ExactResume(), ExactResume()]).events == train().events


class WithLoader(Net):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return shuffled(Noisy(30))

    def val_dataloader(self):
        return shuffled(Noisy(8))


def test_it_works_from_the_yaml_of_lightning_cli(monkeypatch):
    Path("run.yaml").write_text(
        "seed_everything: 0\n"
        "trainer:\n"
        "  callbacks:\n"
        "    - class_path: lsamplers.ExactResume\n"
        "      init_args: {exact_eval: true, unmanaged_loaders: []}\n"
    )
    monkeypatch.setattr(sys, "argv", ["train"])

    def run(*arguments, **defaults):
        cli = importlib.import_module(f"{L.__name__}.cli").LightningCLI
        options = {"trainer_defaults": OPTIONS | defaults, "save_config_callback": None}
        return cli(WithLoader, args=["fit", "--config", "run.yaml", *arguments], **options)

    whole, first = run(), run("--trainer.max_steps=11")
    first.trainer.save_checkpoint("saved.ckpt")
    rest = run("--ckpt_path=saved.ckpt", "--seed_everything=1", enable_checkpointing=False)
    assert rest.trainer.callbacks[0].exact_eval and first.model.seen + rest.model.seen == whole.model.seen
