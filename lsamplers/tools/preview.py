"""What a config would do to data of a given shape, without the data."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from lsamplers.config.building import build_from_config
from lsamplers.core.errors import whole_number
from lsamplers.core.permutation import Indices
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.batch import BatchSampler
from lsamplers.samplers.columns import Array
from lsamplers.samplers.families.mixture import MixtureSampler
from lsamplers.samplers.families.packing import PackingSampler
from lsamplers.samplers.families.shard import ShardSampler
from lsamplers.samplers.families.stream import StreamSampler
from lsamplers.tools.column_files import read_column_file
from lsamplers.trainer.datamodule import ResumableDataModule

_MOST_INDICES = 20_000_000


class _StandIn(Dataset[int]):
    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size


class _StandInStream(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(())


class Shape(NamedTuple):
    """What the command line says of the data."""

    size: int | None
    sizes: list[int] | None
    files: dict[str, Path]  # by the sampler's argument
    column: str | None


class _Preview(ResumableDataModule):
    """Makes up its dataset once the config has said which columns it must have."""

    def __init__(self, shape: Shape, **options: Any) -> None:
        sampler = options.get("sampler")
        names = {} if sampler is None else sampler._inputs.names
        self.columns = {
            argument: read_column_file(argument, path, shape.column, names.get(argument))
            for argument, path in shape.files.items()
        }
        is_stream = isinstance(sampler, StreamSampler)
        super().__init__(_StandInStream() if is_stream else self._stand_in(shape, sampler, names), **options)

    def _stand_in(self, shape: Shape, sampler: Any, names: Mapping[str, str]) -> Any:
        size, sizes, columns = shape.size, shape.sizes, self.columns
        known = size or next(map(len, columns.values()), None) or sum(sizes or ()) or getattr(sampler, "size", None)
        if not known:
            raise ValueError("The dataset's size is unknown. Pass --size, --sizes, --labels, --lengths or --weights.")
        dataset: Any = ConcatDataset([_StandIn(part) for part in sizes]) if sizes else _StandIn(known)
        if known != len(dataset) and size:
            raise ValueError(f"--size is {size:,}, but --sizes add up to {len(dataset):,}. Leave --size out.")
        if "weights" in columns and "weights" not in names:
            raise ValueError("The sampler reads no weights from the dataset. Leave --weights out.")
        for argument, name in names.items():
            if (values := sizes if argument == "sizes" else columns.get(argument)) is None:
                raise ValueError(f"The sampler needs {argument}. Pass --{argument}.")
            vars(dataset)[name] = values
        for argument, values in columns.items():
            if len(values) != len(dataset):
                raise ValueError(f"--{argument} has {len(values):,} values, but the size is {len(dataset):,}.")
        return dataset


def preview(config: Path, overrides: Sequence[str], shape: Shape, world_size: int) -> str:
    whole_number("--world-size", world_size, low=1)
    if shape.size is not None:
        whole_number("--size", shape.size, low=1)
    data = build_from_config(_Preview, config, overrides, {"shape": shape})
    loader, columns = data._training_loader(), data.columns
    lines = {"sampler": repr(loader.sampler), "steps per epoch": ""}
    if (plan := loader.batches) is None:
        lines["steps per epoch"] = f"{len(loader):,}"
        return _table(lines)
    steps, by_rank = _batches(plan, world_size)
    lines["steps per epoch"] = f"{steps:,} on each of {world_size} rank(s)"
    if not steps:
        return _table(lines)
    if len(by_rank[0]) < steps:
        lines["measured on"] = f"the first {len(by_rank[0]):,} steps"
    batches = [batch for rank in by_rank for batch in rank]
    drawn, total = np.concatenate(batches), len(loader.dataset)
    distinct = len(np.unique(drawn))
    lines["coverage"] = f"{distinct / total:.1%} ({distinct:,} of {total:,} samples)"
    lines["repeats"] = f"{len(drawn) - distinct:,} of {len(drawn):,} draws"
    if "labels" in columns:
        counts, held = (
            np.bincount(columns["labels"][drawn], minlength=columns["labels"].max() + 1),
            np.bincount(columns["labels"]),
        )
        lines["class balance"] = (
            f"{counts.min():,} to {counts.max():,} draws per class (the data has {held.min():,} to {held.max():,})"
        )
    if isinstance(plan.sampler, MixtureSampler):
        lines |= _mixture_lines(plan.sampler, drawn)
    if isinstance(plan.sampler, ShardSampler):
        lines |= _shard_lines(plan.sampler, by_rank)
    if isinstance(plan.sampler, PackingSampler):
        tokens, cap = plan.sampler.columns["lengths"][drawn].sum(), plan.sampler.max_tokens
        lines["packs"] = f"{tokens / cap / len(batches):.2%} full, with {len(drawn) / len(batches):.1f} samples each"
    elif "lengths" in columns:
        lines |= _padding_lines(columns["lengths"], by_rank)
    for number, batch in enumerate(by_rank[0][:3]):
        lines[f"batch {number}"] = " ".join(map(str, batch[:16])) + (
            f" ... ({len(batch)} in all)" if len(batch) > 16 else ""
        )
    if not plan.sampler.seed_is_explicit:
        lines["note"] = "no seed is set, so training will see other batches than these"
    return _table(lines)


def _parts_of(sampler: ResumableSampler, indices: Indices) -> Indices:
    return np.searchsorted(sampler.columns["sizes"].cumsum(), indices, side="right")


def _mixture_lines(sampler: MixtureSampler, drawn: Indices) -> dict[str, str]:
    sources = len(sampler.columns["sizes"])

    def shares(amounts: Any) -> str:
        named = zip(sampler.names or [""] * sources, np.divide(amounts, sum(amounts)), strict=True)
        return ", ".join(f"{name} {share:.2%}".lstrip() for name, share in named)

    stages = {
        f"stage {number}": f"{shares(weights)} from sample {start:,}, in epoch {start // len(sampler):,}"
        for number, (start, weights) in enumerate(sampler.schedule.items(), start=1)
    }
    return {"sources": shares(np.bincount(_parts_of(sampler, drawn), minlength=sources)), **stages}


def _shard_lines(sampler: ShardSampler, by_rank: list[list[Indices]]) -> dict[str, str]:
    read = [np.unique(_parts_of(sampler, np.concatenate(rank))) for rank in by_rank]
    readers = sum(map(len, read)) / len(np.unique(np.concatenate(read)))
    steps = islice(zip(*by_rank, strict=True), 1000)
    mixed = np.mean([len(np.unique(_parts_of(sampler, np.concatenate(step)))) for step in steps])
    return {"shards": f"{mixed:.1f} of {len(sampler.columns['sizes']):,} in a step, each read by {readers:.2f} rank(s)"}


def _padding_lines(lengths: Array, by_rank: list[list[Indices]]) -> dict[str, str]:
    padded = np.array([[len(batch) * lengths[batch].max() for batch in rank] for rank in by_rank])  # (ranks, steps)
    real, total = sum(lengths[np.concatenate(rank)].sum() for rank in by_rank), padded.sum() or 1
    lines = {"padding": f"{1 - real / total:.1%} of the padded total"}
    if len(by_rank) > 1:
        lines["slowest rank"] = f"{padded.max(axis=0).sum() * len(by_rank) / total:.2f} times the mean padded tokens"
    return lines


def _batches(plan: BatchSampler, world_size: int) -> tuple[int, list[list[Indices]]]:
    by_rank: list[list[Indices]] = []
    for rank in range(world_size):
        plan.place(rank, world_size)
        batches: list[Indices] = []
        most = max(3, min(500_000, _MOST_INDICES // plan.indices_per_position()) // world_size)
        for block, _, _ in plan.blocks_from(0):
            batches += list(block)
            if len(batches) >= most:
                break
        by_rank.append(batches[:most])
    return len(plan), by_rank


def _table(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:<16} {value}" for name, value in lines.items())
