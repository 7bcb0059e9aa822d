"""Averaged weights that a module or a callback swaps in for each validation."""

import torch

from tests.support.lab import L, Net


def swap(pairs):
    for live, average in pairs:
        live.data, average.data = average.data, live.data


class Averaging(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("mean_weight", self.layers[0].weight.detach().clone())

    def on_train_batch_end(self, *_):
        self.mean_weight.lerp_(self.layers[0].weight.detach(), 0.2)

    def on_validation_start(self):
        swap([(self.layers[0].weight, self.mean_weight)])

    on_validation_end = on_validation_start


class OwnAverage(L.Callback):
    def on_fit_start(self, trainer, module):
        self.average = torch.zeros_like(module.layers[0].weight)

    def on_validation_start(self, trainer, module):
        swap([(module.layers[0].weight, self.average)])

    on_validation_end = on_validation_start
