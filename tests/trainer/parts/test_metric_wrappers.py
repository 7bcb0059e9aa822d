"""torchmetrics' wrappers keep some of their state outside what they register."""

from functools import partial

import pytest
import torchmetrics

from tests.support.crashes import CRASH_WARNINGS
from tests.support.lab import Crash, L, Net, assert_continues, assert_resumes, train
from tests.support.matrix import crash, on_call

# A tracker's copy that is made in the sanity check stays in eval mode.
pytestmark = [CRASH_WARNINGS, pytest.mark.filterwarnings("ignore:Found 1 module")]


class Wrapping(Net):
    """Each value ends up in a buffer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.running, self.extremes = torchmetrics.RunningMean(5), torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
        self.of_epochs, self.of_validations = (
            torchmetrics.MetricTracker(torchmetrics.MeanMetric(), True) for _ in "ab"
        )

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.of_epochs.increment()

    def on_validation_epoch_start(self):
        self.of_validations.increment()

    def loss(self, batch):
        loss, indices = super().loss(batch)
        for metric in (self.running, self.of_epochs) if self.training else (self.of_validations, self.extremes):
            metric.update(loss.detach())
        return loss, indices

    def on_train_batch_end(self, *_):
        self.average += self.running.compute()

    def on_validation_epoch_end(self):
        extremes = self.extremes.compute()
        self.extremes.reset()
        self.average += extremes["min"] + extremes["max"] + self.of_validations.compute_all().sum()

    def on_train_epoch_end(self):
        self.average += self.of_epochs.compute_all().sum()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_windows_extremes_and_trackers_come_back(accumulation):
    assert_resumes((3, 8, 11, 19), model=Wrapping, accumulate_grad_batches=accumulation)


@pytest.mark.parametrize(("place", "call"), [("validation", 6), ("epoch_start", 2), ("step", 11)])
def test_what_a_resume_repeats_is_tracked_once(place, call):
    saver = L.callbacks.OnExceptionCheckpoint(".", "saved")
    first = train(model=partial(Wrapping, at={place: on_call(call, crash)}), callbacks=[saver], raises=Crash)
    assert_continues(train(model=Wrapping), first, train(model=Wrapping, resume="saved.ckpt"))


class MakesOneForEachEpoch(Net):
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.of_epoch = torchmetrics.MeanMetric()

    def on_train_batch_end(self, outputs, *_):
        self.of_epoch.update(outputs["loss"])
        self.average += self.of_epoch.compute()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_metric_that_a_start_hook_makes_comes_back(accumulation):
    assert_resumes(model=MakesOneForEachEpoch, accumulate_grad_batches=accumulation)
