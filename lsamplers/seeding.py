"""Seeding the global generators of torch, NumPy and `random`."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from lsamplers.permutation import derive_key


def seed_host(for_torch: int, for_numpy: int, for_python: int) -> None:
    """Seed the three CPU generators. `torch.manual_seed` would take twenty times as long."""
    torch.default_generator.manual_seed(for_torch)
    # All three are Mersenne Twisters, so the same bits would give torch and NumPy the same stream.
    np.random.seed(for_numpy >> 32)
    random.seed(for_python)


def seed_fetch(key: int) -> None:
    seed_host(key, key, key)


def seed_step(key: int) -> None:
    """Seed the accelerator too."""
    seed_host(key, key, key)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(key)
    elif torch.xpu.is_initialized():
        torch.xpu.manual_seed(key)
    elif sys.platform == "darwin":
        torch.mps.manual_seed(key)


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed the CPU generators for a block, and put them back afterwards."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    seed_fetch(key)
    try:
        yield
    finally:
        torch.set_rng_state(before[0])
        np.random.set_state(before[1])
        random.setstate(before[2])


def own_seed(seeds: Sequence[int], rank: int) -> int:
    """This rank's seed, from those that a run's ranks began with: one if they all shared it, else one each."""
    return seeds[rank % len(seeds)] if len(seeds) == 1 or rank < len(seeds) else derive_key(*seeds, rank)


def distinct_seeds(seeds: list[int]) -> list[int]:
    return seeds if len(set(seeds)) > 1 else seeds[:1]
