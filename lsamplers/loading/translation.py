"""Our equivalent of a torch sampler."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from lsamplers.core.errors import MAX_SIZE, length_of
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import Array, as_array
from lsamplers.samplers.families.basic import RandomSampler, SequentialSampler
from lsamplers.samplers.families.subset import SubsetSampler
from lsamplers.samplers.families.weighted import WeightedSampler
from lsamplers.samplers.families.wrapped import WrappedSampler


@dataclass(frozen=True)
class Watch:
    """An array on a torch sampler that its owner may go on changing, unaware that we sample in its place."""

    original: Any
    name: str
    seen: Array

    def look(self) -> "Watch":
        return Watch(self.original, self.name, np.array(as_array(getattr(self.original, self.name))))

    def showing(self, values: Array) -> "Watch":
        """Put what a checkpoint brought back into the torch sampler, where its owner expects it."""
        if not np.array_equal(self.look().seen, values):
            held = getattr(self.original, self.name)
            setattr(
                self.original, self.name, torch.tensor(values) if isinstance(held, torch.Tensor) else values.tolist()
            )
        return self.look()


_COUNTING = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def translate(sampler: Any, dataset: Any, batched: bool) -> ResumableSampler:
    """A sampler of ours that draws from the same samples in the same manner. Subclasses get wrapped."""
    if isinstance(sampler, ResumableSampler):
        found: ResumableSampler | None = sampler
    else:
        found = _EQUIVALENTS.get(type(sampler), lambda *_: None)(sampler, dataset)
    ours = WrappedSampler(sampler) if found is None else found
    if isinstance(ours, WrappedSampler):
        ours.expect_batches(batched)
    return ours


def watch_for(sampler: Any, ours: ResumableSampler) -> Watch | None:
    if sampler is ours or not ours.column_kinds:
        return None
    return Watch(sampler, "weights" if isinstance(ours, WeightedSampler) else "indices", np.empty(0)).look()


def splits_by_rank(sampler: Any) -> bool:
    """Whether a foreign sampler, or the one inside it, already gives each rank its own share."""
    return any(
        isinstance(part, data.DistributedSampler)
        or (hasattr(part, "rank") and (getattr(part, "num_replicas", 0) or getattr(part, "world_size", 0) or 0) > 1)
        for part in (sampler, getattr(sampler, "sampler", None))
    )


def weighted_epoch_size(sampler: Any) -> int | None:
    """None where an epoch has one draw per weight, so that it grows with them."""
    everything = len(sampler.weights) if sampler.replacement else int(np.count_nonzero(as_array(sampler.weights)))
    return None if sampler.num_samples == everything else sampler.num_samples


def settings_of(sampler: Any) -> dict[str, Any]:
    """Those that our equivalent of torch's RandomSampler or WeightedRandomSampler has."""
    size = weighted_epoch_size(sampler) if hasattr(sampler, "weights") else sampler._num_samples
    return {"replacement": sampler.replacement, "epoch_size": size}


def counted_by(sampler: Any, dataset: Any) -> Any:
    """What a torch sampler takes its size from, if that is not the dataset."""
    if length_of(dataset) is None and type(sampler) not in _COUNTING:
        return (
            range(getattr(sampler, "size", None) or MAX_SIZE)
            if isinstance(sampler, ResumableSampler)
            else range(MAX_SIZE)
        )
    source = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
    return source if type(sampler) in _EQUIVALENTS and source is not dataset else None


def _random(sampler: Any, dataset: Any) -> ResumableSampler:
    return RandomSampler(**settings_of(sampler))


def _distributed(sampler: Any, dataset: Any) -> ResumableSampler:
    return RandomSampler(seed=sampler.seed % 2**64) if sampler.shuffle else SequentialSampler()


def _weighted(sampler: Any, dataset: Any) -> ResumableSampler | None:
    if len(sampler.weights) != length_of(dataset):
        return None
    return WeightedSampler(sampler.weights, **settings_of(sampler))


def _subset(sampler: Any, dataset: Any) -> ResumableSampler | None:
    with suppress(ValueError):  # keys of another type
        return SubsetSampler(sampler.indices)
    return None


_EQUIVALENTS: dict[type, Callable[[Any, Any], ResumableSampler | None]] = {
    data.SequentialSampler: lambda sampler, dataset: SequentialSampler(),
    data.RandomSampler: _random,
    data.DistributedSampler: _distributed,
    data.WeightedRandomSampler: _weighted,
    data.SubsetRandomSampler: _subset,
}
