"""Turning a plain DataLoader into a ResumableLoader that draws from the same samples in the same manner."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from lsamplers.core.errors import length_of
from lsamplers.loading.loader import ResumableLoader
from lsamplers.loading.workers import FETCH_OPTIONS
from lsamplers.samplers.base import ResumableSampler


@dataclass(frozen=True)
class Surroundings:
    """What the Trainer would have done to a DataLoader."""

    rank: int = 0
    world_size: int = 1
    injects_sampler: bool = False
    overfitting: bool = False


def loader_arguments(loader: Any) -> dict[str, Any]:
    """The arguments that build an equal loader. Raises `ValueError` if there are none."""
    if not isinstance(loader, data.DataLoader):
        raise ValueError(f"It is a {type(loader).__name__}, not a DataLoader, so its position cannot be known.")
    for method in ("__iter__", "_get_iterator", "_index_sampler"):
        if getattr(type(loader), method) is not getattr(data.DataLoader, method):
            raise ValueError(f"{type(loader).__name__} has its own {method}, which would be lost.")
    if type(loader).__len__ is not data.DataLoader.__len__ and length_of(loader) != _plain_length(loader):
        raise ValueError(f"{type(loader).__name__} has its own __len__, which would be lost.")
    arguments = {name: getattr(loader, name) for name in (*FETCH_OPTIONS, "dataset", "generator")}
    arguments["in_order"] = getattr(loader, "in_order", True)
    batches = loader.batch_sampler
    if isinstance(loader.dataset, data.IterableDataset):
        return {**arguments, "batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if batches is None:
        return {**arguments, "sampler": loader.sampler, "batch_size": None}
    if type(batches) is not data.BatchSampler:
        return {**arguments, "batch_sampler": batches}
    return {**arguments, "sampler": batches.sampler, "batch_size": batches.batch_size, "drop_last": batches.drop_last}


def _plain_length(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return data.DataLoader.__len__(loader)
    return None


def given_sampler(arguments: dict[str, Any]) -> Any:
    return arguments.get("sampler", arguments.get("batch_sampler"))


def splits_itself(sampler: Any, around: Surroundings) -> bool:
    """Whether Lightning would have left this sampler alone, so that the user must have split the data."""
    return not (
        around.injects_sampler or isinstance(sampler, ResumableSampler) or type(sampler) is data.DistributedSampler
    )


def adopt(loader: Any, around: Surroundings, **options: Any) -> ResumableLoader:
    arguments = loader_arguments(loader)
    sampler = given_sampler(arguments)
    # The sampler that Lightning injects for training shuffles whatever the loader said, with one seed for all loaders.
    injected = around.injects_sampler and not around.overfitting and type(sampler) is data.SequentialSampler
    if around.overfitting:
        arguments = unshuffled(arguments)
    elif injected:
        arguments["sampler"] = data.RandomSampler(sampler.data_source)
    adopted = ResumableLoader(**arguments, **options)
    adopted.adopted_from = None if type(loader) is data.DataLoader else loader
    adopted.source.shuffled_by_lightning = injected
    adopted.source.splits_itself |= splits_itself(sampler, around)
    return adopted


def unshuffled(arguments: dict[str, Any]) -> dict[str, Any]:
    """For `overfit_batches`, which needs the same batches in every epoch."""
    if isinstance(arguments["dataset"], data.IterableDataset):
        return arguments
    kept = {name: value for name, value in arguments.items() if name not in ("sampler", "batch_sampler")}
    if (batches := arguments.get("batch_sampler")) is not None:
        kept["batch_size"] = getattr(batches, "batch_size", None)
    if batches is not None and kept["batch_size"] is None:
        raise ValueError("overfit_batches needs unshuffled batches, but the batch sampler has no batch_size.")
    return kept
