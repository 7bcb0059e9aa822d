"""Loaders and samplers outside a Trainer: what they gave, and their state as a file brings it back."""

import io
import random
from itertools import islice

import numpy as np
import torch
from torch.utils import data


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Augmented(data.Dataset):
    def __init__(self, size=22):
        self.targets, self.read = [index % 3 for index in range(size)], []

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.read.append(index)
        return torch.tensor([index, torch.rand(1).item(), np.random.rand(), random.random()])


def steps(loader, count=None):
    """Each batch, with what a step would draw after it."""
    return [
        (batch.tolist(), torch.rand(1).item(), np.random.rand(), random.random()) for batch in islice(loader, count)
    ]


def indices(loader):
    return [int(index) for batch in loader for index in (batch[:, 0] if batch.ndim > 1 else batch)]
