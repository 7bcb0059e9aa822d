import pytest

from tests.support.lab import Crash, L, Net, Saver, assert_continues, train
from tests.support.matrix import Unhooked


class Scored(Net):
    """The score gets worse at the second check and better at all others."""

    def validation_step(self, batch, batch_idx):
        self.log("score", 9.0 if self.current_epoch == 1 else -float(self.global_step), batch_size=1)


class ScoredWithoutHook(Scored, Unhooked):
    pass


def stopper():
    return L.callbacks.EarlyStopping("score", patience=1)


def keeps_last():
    return L.callbacks.ModelCheckpoint(".", "saved", enable_version_counter=False)


@pytest.mark.parametrize("model", [Scored, ScoredWithoutHook])
@pytest.mark.parametrize("interval", [1.0, 3])
@pytest.mark.parametrize("saved_after_fit", [False, True])
def test_run_that_stopped_early_stays_stopped(model, interval, saved_after_fit, caplog):
    setup = {"model": model, "val_check_interval": interval, "max_epochs": 5}
    whole = train(callbacks=[stopper(), keeps_last()], **setup)
    assert whole.model.seen[-1][0] == 1
    if saved_after_fit:
        whole.trainer.save_checkpoint("saved.ckpt")
    for _ in range(2):
        rest = train(callbacks=[stopper()], resume="saved.ckpt", **setup)
        assert not rest.model.seen and rest.trainer.global_step == whole.trainer.global_step
        rest.trainer.save_checkpoint("saved.ckpt")
    assert "Leave that callback out to train on" in caplog.text
    assert train(resume="saved.ckpt", **setup).model.seen[-1][0] == 4


def test_stop_that_waits_for_min_epochs_survives_a_resume():
    setup = {"model": Scored, "min_epochs": 4, "max_epochs": 6}
    whole = train(callbacks=[stopper()], **setup)
    assert whole.model.seen[-1][0] == 3
    first = train(callbacks=[stopper(), Saver(20)], raises=Crash, **setup)
    assert_continues(whole, first, train(callbacks=[stopper()], resume="saved.ckpt", **setup))


def test_check_that_only_a_time_limit_brought_about_decides_nothing():
    def time_is_up(trainer):
        trainer.should_stop |= trainer.global_step == 10

    setup = {"max_epochs": 2}
    first = train(model=lambda: Scored(at={"batch_end": time_is_up}), callbacks=[stopper()], **setup)
    assert first.trainer.early_stopping_callback.wait_count == 1
    first.trainer.save_checkpoint("saved.ckpt")
    assert len(train(model=Scored, callbacks=[stopper()], resume="saved.ckpt", **setup).model.seen) == 6
