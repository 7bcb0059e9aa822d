from functools import partial

import pytest
import torch

from tests.support.lab import QUIET, Crash, Data, L, Net, assert_continues, shuffled, train
from tests.support.matrix import Growing, crash, decay, on_call, scheduled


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


def test_saving_after_evaluating_other_data_keeps_the_state_and_later_changes():
    first = train(Growing, max_steps=11)
    first.trainer.validate(first.model, datamodule=Data(), verbose=False)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(train(), first, train(Growing, resume="saved.ckpt"))
    first = train(Growing, max_steps=11)
    first.data.dataset.size = 77
    first.trainer.save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt", weights_only=True)["Growing"] == {"size": 77}
