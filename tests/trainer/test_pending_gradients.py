import pytest
import torch

from tests.support.lab import Crash, Net, assert_continues, assert_resumes, train
from tests.support.matrix import crash, on_call, on_exception, save

pytestmark = pytest.mark.filterwarnings("error:.*not exact")


class TwoRates(Net):
    """The second optimizer accumulates three batches."""

    def __init__(self, at=None):
        super().__init__(manual=1, at=at)

    def training_step(self, batch, batch_idx):
        self.visit("step")
        self.manual_backward(self.loss(batch)[0])
        self.visit("backward")
        for optimizer in self.optimizers()[: 1 + (batch_idx % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.01) for part in (self.layers[:3], self.layers[3:])]


@pytest.mark.parametrize("validation", [0, 1.0])
def test_gradients_that_wait_for_a_later_step_are_saved(validation):
    assert_resumes((1, 2, 3, 8), model=TwoRates, limit_val_batches=validation)


def test_they_are_saved_from_inside_a_step_and_after_a_stop():
    whole = train(model=TwoRates)
    first = train(model=lambda: TwoRates({"step": on_call(2, save)}), raises=Crash)
    assert_continues(whole, first, train(model=TwoRates, resume="saved.ckpt"))
    first = train(model=TwoRates, max_steps=5)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(whole, first, train(model=TwoRates, resume="saved.ckpt"))


def test_checkpoint_is_marked_once_an_unfinished_step_has_added_to_them():
    train(model=lambda: TwoRates({"backward": on_call(2, crash)}), callbacks=on_exception()["callbacks"], raises=Crash)
    assert "gradients" in torch.load("saved.ckpt")["lsamplers"]["inexact"]
