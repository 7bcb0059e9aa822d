"""Private generators of every kind, and data that draws from one."""

import random

import numpy as np
import torch

from tests.support.lab import Noisy

KINDS = {
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "numpy": np.random.default_rng,
    "legacy": np.random.RandomState,
    "python": random.Random,
}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand(1, generator=generator, dtype=torch.float64).item()
    return float(generator.random())


class Jitter:
    def __init__(self, kind="numpy", seed=0):
        self.generator = KINDS[kind](seed)

    def __call__(self):
        return draw(self.generator)


class LazyJitter:
    """As Hugging Face's collators do, it makes its generator in the first call, from the worker's number."""

    def __init__(self, kind="numpy", seed=0):
        self.kind, self.seed, self.generator = kind, seed, None

    def __call__(self):
        if self.generator is None:
            self.generator = KINDS[self.kind](self.seed + getattr(torch.utils.data.get_worker_info(), "id", 0))
        return draw(self.generator)


class Transformed(Noisy):
    def __init__(self, *transforms, size=30):
        super().__init__(size, noise=False)
        self.transforms = transforms

    def __getitem__(self, index):
        sample, drawn = super().__getitem__(index), [transform() for transform in self.transforms]
        return {**sample, "x": sample["x"] + sum(drawn) / len(drawn), "drawn": torch.tensor(drawn, dtype=torch.float64)}
