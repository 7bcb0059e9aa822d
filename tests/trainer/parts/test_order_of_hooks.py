"""A callback that saves finds the others' hooks in the order that plain Lightning runs them."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support.lab import Crash, Data, L, Net, Plain, Saver, assert_continues, train

ModelCheckpoint = L.callbacks.ModelCheckpoint


@contextmanager
def other_weights(module):
    bias, live = module.layers[-1].bias, module.layers[-1].bias.detach().clone()
    bias.data.fill_(7)
    yield
    bias.data.copy_(live)


class ExportsOtherWeights(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        with other_weights(trainer.lightning_module):
            super()._save_checkpoint(trainer, filepath)


@pytest.mark.parametrize(
    ("when", "weights_only"), [({}, True), ({}, False), ({"every_n_train_steps": 4}, True)], ids=str
)
def test_weights_that_are_swapped_in_for_one_file_reach_no_other(when, weights_only):
    exporter = ExportsOtherWeights("run", "export", save_weights_only=weights_only, **when)
    exported = train(callbacks=[exporter, ModelCheckpoint("run", "latest", **when)], max_epochs=1)
    assert torch.load("run/export.ckpt")["state_dict"]["layers.5.bias"] == 7
    saved = torch.load("run/latest.ckpt")["state_dict"]
    assert all(torch.equal(saved[name], value) for name, value in exported.model.named_parameters())
    assert exported.model.average == train(max_epochs=1).model.average


@pytest.mark.parametrize("data", [Plain, Data])
def test_files_are_written_in_the_order_of_their_callbacks(data):
    written = []

    class Noting(L.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, **_):
            written.append(Path(path).stem)

    savers = [ModelCheckpoint("run", "best", monitor="val_loss"), ModelCheckpoint("run", "latest", save_last=True)]
    train(data, callbacks=savers, plugins=Noting(), max_epochs=1)
    assert written == ["best", "latest", "last"]


def test_a_score_that_is_logged_after_a_save_reaches_the_model_checkpoint_behind():
    class Scoring(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step % 4 == 0:
                trainer.save_checkpoint("scored.ckpt")
                module.log("score", abs(trainer.global_step - 8.0))

    best = ModelCheckpoint("run", "{step}", monitor="score", every_n_train_steps=4)
    train(callbacks=[Scoring(), best], max_epochs=2)
    assert Path(best.best_model_path).name == "step=8.ckpt"


class SavesAfterValidating(L.Callback):
    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")


class Uploads(L.Callback):
    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            shutil.copy(f"{trainer.global_step}.ckpt", "uploaded.ckpt")
            module.average += 1


class WithoutHook(Net):
    on_validation_end = L.LightningModule.on_validation_end


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 3}], ids=str)
def test_a_callback_finds_the_file_that_the_one_before_has_saved_and_misses_no_validation(options):
    def run(*more, **others):
        return train(model=WithoutHook, callbacks=[SavesAfterValidating(), Uploads(), *more], **options, **others)

    whole, first = run(), run(Saver(10, "later.ckpt"), raises=Crash)
    first.saved_after.pop()
    assert_continues(whole, first, run(resume="uploaded.ckpt"))
