"""What a step spares Lightning must not show."""

import pytest

from tests.support.lab import QUIET, Data, L, Net, Plain, train


def moved_by(data):
    """Whose transfer hook got each batch, while both come and go."""
    calls = []

    def hook_of(owner):
        return lambda batch, _: calls.append((owner, model.global_step)) or batch

    def change(trainer):
        if trainer.global_step == 1:
            model.on_before_batch_transfer = hook_of("model")
        elif trainer.global_step == 3:
            trainer.datamodule.on_before_batch_transfer = hook_of("data")
        elif trainer.global_step == 5:
            del trainer.datamodule.on_before_batch_transfer

    model = Net(at={"batch_end": change})
    train(data, lambda: model, max_steps=7, limit_val_batches=0)
    return calls


@pytest.mark.filterwarnings("ignore:You have overridden")
def test_a_transfer_hook_that_is_replaced_while_training_counts_at_once():
    expected = [("model", 1), ("model", 2), ("data", 3), ("data", 4), ("model", 5), ("model", 6)]
    assert moved_by(Data) == moved_by(Plain) == expected


def test_a_profiler_of_the_users_sees_every_step():
    started = []
    Subclass = type("Subclass", (L.profilers.PassThroughProfiler,), {"start": lambda _, name: started.append(name)})
    patched = L.profilers.PassThroughProfiler()
    patched.start = started.append
    for profiler in (Subclass(), patched):
        train(profiler=profiler, max_steps=3)
    assert started.count("run_training_batch") == 6


def test_the_default_profiler_works_as_ever_and_is_left_as_it_was():
    seen = []

    def use(trainer):
        with trainer.profiler.profile("block") as name, trainer.profiler.profile(action_name="block"):
            seen.append((name, trainer.profiler.profile("call")(abs)(-1)))
        with pytest.raises(KeyError), trainer.profiler.profile("block"):
            raise KeyError

    ours, plain = (train(data, lambda: Net(at={"step": use}), max_steps=1).trainer for data in (Data, Plain))
    assert seen == [("block", 1)] * 2
    assert vars(ours.profiler).keys() == vars(plain.profiler).keys()
    assert type(ours._data_connector._datahook_selector) is type(plain._data_connector._datahook_selector)


def test_a_training_step_that_is_replaced_while_training_gets_its_own_arguments():
    def change(trainer):
        if trainer.global_step == 2:
            model.training_step = lambda batch: Net.training_step(model, batch, None)

    model = Net(at={"batch_end": change})
    assert train(model=lambda: model, max_steps=4).trainer.global_step == 4


def test_a_loop_of_the_users_still_builds_the_steps_arguments():
    class Numbered(Net):
        def training_step(self, batch, batch_idx, number):
            numbers.append(number)
            return super().training_step(batch, batch_idx)

    class Loop(L.loops._TrainingEpochLoop):
        def _build_kwargs(self, kwargs, batch, batch_idx):
            return {**super()._build_kwargs(kwargs, batch, batch_idx), "number": 10 * batch_idx}

    numbers, trainer = [], L.Trainer(enable_checkpointing=False, **QUIET)
    trainer.fit_loop.epoch_loop = Loop(trainer, max_steps=3)
    trainer.fit(Numbered(), datamodule=Data())
    assert numbers == [0, 10, 20]
