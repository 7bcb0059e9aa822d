import itertools
import time
from functools import partial
from types import SimpleNamespace

import pytest
from torch.utils.data import default_collate

from lsamplers.testing import assert_exact_resume
from tests.support.lab import Data, L, Net, Noisy, Plain, shuffled


class PrivateNoise(Noisy):
    """From a state that no search can find."""

    def __init__(self, start):
        super().__init__(30)
        self.counter = itertools.count(time.perf_counter_ns() % 10**6 if start is None else start)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return {**sample, "x": sample["x"] + next(self.counter) % 1009 / 1009}


pytestmark = pytest.mark.filterwarnings("ignore:.*not exact", "ignore:.*not resumable")


def as_object(samples):
    return SimpleNamespace(**default_collate(samples))


class TakesObjects(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(vars(batch), batch_idx)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


class Forgetful(Net):
    steps = 0

    def loss(self, batch):
        self.steps += self.training
        loss, indices = super().loss(batch)
        return loss / (1 + self.steps), indices


def test_an_exact_setup_passes_and_leaves_nothing_behind(tmp_path):
    assert_exact_resume(Net, Data, accumulate_grad_batches=3, callbacks=[L.callbacks.EarlyStopping("val_loss")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (
            Net,
            partial(Data, lambda _: shuffled(PrivateNoise(0))),
            r"after 4 batches.*batch contents, at training in epoch 0, batch 4.*state of its own",
        ),
        (Net, partial(Data, lambda _: shuffled(PrivateNoise(None))), "before any interruption.*contents.*second run"),
        (TakesObjects, partial(Data, lambda _: shuffled(PrivateNoise(0), collate_fn=as_object)), "batch contents"),
        (Forgetful, Data, r"weights, at training in epoch 0, batch 4 \(global step 5.*plain attribute"),
        (type("Warm", (Net,), {"temperature": 1}), Plain, "lacks ResumableMixin"),
        (Net, partial(Data, replay_rng=False), "replay_rng is off"),
        (Net, partial(Data, unmanaged_loaders=["train"]), "unmanaged_loaders"),
    ],
)
def test_the_first_difference_is_reported_with_its_likely_cause(model, data, message):
    with pytest.raises(AssertionError, match=message):
        assert_exact_resume(model, data)


@pytest.mark.parametrize("model", [Net(), lambda: Noisy(4)])
def test_what_makes_no_model_is_refused(model):
    with pytest.raises(ValueError, match="make_model must be a function that returns a new LightningModule"):
        assert_exact_resume(model, Data)
