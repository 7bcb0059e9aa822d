"""The rules by which seeds are chosen, and the seeding of the global generators of torch, NumPy and `random`."""

import os
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand

from lsamplers.core import group
from lsamplers.core.errors import whole_number
from lsamplers.core.permutation import derive_key

HostStates = tuple[Any, Any, Any]


def read_seed(seed: int) -> int:
    return whole_number("seed", seed, high=2**64 - 1)


def seed_host(for_torch: int, for_numpy: int, for_python: int) -> None:
    """Seed the three CPU generators. `torch.manual_seed` would take twenty times as long."""
    torch.default_generator.manual_seed(for_torch)
    # All three are Mersenne Twisters, so the same bits would give torch and NumPy the same stream.
    np.random.seed(for_numpy >> 32)
    random.seed(for_python)


def seed_accelerator(key: int) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(key)
    elif torch.xpu.is_initialized():
        torch.xpu.manual_seed(key)
    elif sys.platform == "darwin":
        torch.mps.manual_seed(key)


def seed_globals(key: int) -> None:
    seed_host(key, key, key)
    seed_accelerator(key)


def _host_states() -> HostStates:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_host_states(states: HostStates) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


class HostRandomness:
    """Seeds the CPU generators for a block, and puts them back afterwards. The next block goes on from the last."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._own: HostStates | None = None

    def __enter__(self) -> None:
        self._outside = _host_states()
        if self._own is None:
            seed_host(self._key, self._key, self._key)
        else:
            _set_host_states(self._own)

    def __exit__(self, *_: object) -> None:
        self._own = _host_states()
        _set_host_states(self._outside)


class Carried:
    """The CPU generators as a reader left them, which may have seeded them itself. Seed them anew after each block.

    If it `is_alone`, nothing else in the process draws from them, which spares that and the copies.
    """

    def __init__(self, is_alone: bool = False) -> None:
        self.is_alone = is_alone
        self._numpy = np.random.MT19937(0)  # swapped in, which is 300 times as fast as copying its state
        self._others: tuple[Any, Any] | None = None

    def __enter__(self) -> None:
        self._outside = mtrand.get_bit_generator()
        mtrand.set_bit_generator(self._numpy)
        if self._others is not None:
            torch.set_rng_state(self._others[0])
            random.setstate(self._others[1])

    def __exit__(self, *_: object) -> None:
        self._others = None if self.is_alone else self._others_now()
        mtrand.set_bit_generator(self._outside)

    def _others_now(self) -> tuple[Any, Any]:
        return torch.get_rng_state(), random.getstate()

    def states(self) -> Any:
        return self._others or self._others_now(), self._numpy.state

    def load(self, states: Any) -> None:
        (of_torch, of_python), self._numpy.state = states
        self._others = of_torch.cpu(), of_python


def of_worker() -> tuple[int, ...]:
    """One draw from each generator: those that two workers or ranks share stay shared, and the others stay apart."""
    from_torch = int(torch.randint(2**62, (), device="cpu"))
    return from_torch, int(np.random.randint(2**62, dtype=np.int64)), random.getrandbits(62)


def for_pass(seeds: tuple[int, ...], number: int) -> tuple[int, ...]:
    return tuple(derive_key(seed, number) for seed in seeds)


def seed_chunk(seeds: tuple[int, ...], number: int, keeps_initial_seed: bool = True) -> None:
    """Before a stream gives the items of a batch, or as -1 before its pass."""
    keys = [derive_key(seed, number) for seed in seeds]
    # Workers agree on a shuffle through `torch.initial_seed()`, which is the first eight bytes of the state.
    initial = torch.get_rng_state()[:8] if keeps_initial_seed and torch.utils.data.get_worker_info() else None
    seed_host(*keys)
    seed_accelerator(keys[0])
    if initial is not None:
        torch.set_rng_state(torch.cat([initial, torch.get_rng_state()[8:]]))


def are_the_whole_group(world_size: int) -> bool:
    """Whether that many ranks can agree on a seed."""
    return world_size == group.process_count() > 1


def lack_a_group(world_size: int) -> bool:
    return world_size > group.process_count()


def without_group() -> int:
    """For ranks that cannot ask each other: `seed_everything`'s or else 0, as Lightning gives a DistributedSampler."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def of_all_ranks(seed: int, rank: int | None = None) -> list[int]:
    """One seed if the ranks share it, else one for each. Several processes may have one `rank`."""
    by_rank = dict(group.gather((group.process_rank() if rank is None else rank, seed)))
    seeds = [by_rank[each] for each in sorted(by_rank)]
    return seeds if len(set(seeds)) > 1 else seeds[:1]


def of_rank(seeds: Sequence[int], rank: int) -> int:
    """This rank's, from what `of_all_ranks` gave, perhaps on fewer ranks."""
    return seeds[rank % len(seeds)] if len(seeds) == 1 or rank < len(seeds) else derive_key(*seeds, rank)


@dataclass
class RunSeeds:
    """The global seeds of a run's ranks, from which those of its loaders and steps are derived."""

    data: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)

    def settle_data(self) -> None:
        self.data = self.data or of_all_ranks(torch.initial_seed())

    def settle_steps(self) -> bool:
        """Later than the data's, because users give each rank its own seed as late as `on_train_start`.

        Returns whether they did, so that data of each rank's own has to be seeded again.
        """
        if self.steps:
            return False
        self.steps = of_all_ranks(torch.initial_seed())
        return len(self.steps) > len(self.data)

    def seed_step(self, *place: int | str) -> None:
        if self.steps:
            own = self.steps[0] if len(self.steps) == 1 else of_rank(self.steps, group.process_rank())
            seed_globals(derive_key(own, *place))

    def for_loader(self, purpose: str, name: str, per_rank: bool) -> int:
        """Each loader has seeds of its own, so that two datasets of one size are not paired."""
        ranks = self.steps if per_rank and len(self.steps) > len(self.data) else self.data
        return derive_key(of_rank(ranks, group.process_rank() if per_rank else 0), purpose, name)

    def for_evaluation(self) -> int:
        self.settle_data()
        return derive_key(self.data[0], "evaluation")


def from_generator(generator: torch.Generator, earlier: Sequence[object], per_rank: bool) -> int:
    """Equal generators pair two loaders, as in torch. One that an `earlier` loader has too does not."""
    seed = derive_key(generator.initial_seed(), sum(each is generator for each in earlier))
    return seed if per_rank else group.from_first(seed)
