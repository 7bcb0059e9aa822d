"""What a config would do to data of a given shape, without the data."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from lsamplers.config.building import build_from_config
from lsamplers.core.errors import whole_number
from lsamplers.core.permutation import Indices
from lsamplers.samplers.batch import BatchSampler
from lsamplers.samplers.columns import PARTS, Array, read_amounts, read_labels
from lsamplers.samplers.families.mixture import MixtureSampler
from lsamplers.samplers.families.stream import StreamSampler
from lsamplers.trainer.datamodule import ResumableDataModule

_MOST_INDICES = 20_000_000
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


class _StandIn(Dataset[int]):
    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size


class _StandInStream(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(())


class _Preview(ResumableDataModule):
    """Makes up its dataset once the config has said which columns it must have."""

    def __init__(self, size: int | None, sizes: list[int] | None, columns: dict[str, Array], **options: Any) -> None:
        sampler = options.get("sampler")
        dataset: Any = _StandInStream()
        if not isinstance(sampler, StreamSampler):
            known = (
                size
                or next(map(len, columns.values()), None)
                or (sizes and sum(sizes))
                or getattr(sampler, "size", None)
            )
            if not known:
                raise ValueError(
                    "The dataset's size is unknown. Pass --size, --sizes, --labels, --lengths or --weights."
                )
            dataset = ConcatDataset([_StandIn(part) for part in sizes]) if sizes else _StandIn(known)
            if known != len(dataset) and size:
                raise ValueError(f"--size is {size:,}, but --sizes add up to {len(dataset):,}. Leave --size out.")
            names = {} if sampler is None else sampler._inputs.names
            if "weights" in columns and "weights" not in names:
                raise ValueError("The sampler reads no weights from the dataset. Leave --weights out.")
            for argument, name in names.items():
                if not (sizes if name == PARTS else argument in columns):
                    raise ValueError(f"The sampler needs {argument}. Pass --{argument}.")
                vars(dataset)[name] = columns.get(argument)
            for argument, values in columns.items():
                if len(values) != len(dataset):
                    raise ValueError(f"--{argument} has {len(values):,} values, but the size is {len(dataset):,}.")
        super().__init__(dataset, **options)


def read_column_file(name: str, path: Path) -> Array:
    """One value a line, or a .npy file."""
    values: Any
    if path.suffix == ".npy":
        values = np.load(path)
    else:
        values = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    try:
        if name == "labels":
            return read_labels(name, _typed_labels(values) if isinstance(values, list) else values)
        return read_amounts(name, np.array(values, np.float64))
    except ValueError as error:
        raise ValueError(f"{path} must hold one value a line, with no header: {error}") from None


def _typed_labels(lines: list[str]) -> list[Any]:
    """Numbers must sort as they do in the dataset, or the preview would show other batches."""
    if lines and _NUMBER.fullmatch(lines[-1]) and all(map(_NUMBER.fullmatch, lines[1:])):
        return [int(line) if line.lstrip("+-").isdigit() else float(line) for line in lines]
    if len(lines) > 1 and all(re.match(r"\d+[,;\t]", line) for line in lines[1:]):
        raise ValueError(f"{lines[1]!r} has several columns.")
    return lines


def preview(
    config: Path,
    overrides: Sequence[str],
    size: int | None,
    sizes: list[int] | None,
    columns: dict[str, Array],
    world_size: int,
) -> str:
    whole_number("--world-size", world_size, low=1)
    given = {"size": size if size is None else whole_number("--size", size, low=1), "sizes": sizes, "columns": columns}
    loader = build_from_config(_Preview, config, overrides, given)._training_loader()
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
        ends = plan.sampler.columns["sizes"].cumsum()
        shares = np.bincount(np.searchsorted(ends, drawn, side="right"), minlength=len(ends)) / len(drawn)
        lines["sources"] = ", ".join(f"{share:.2%}" for share in shares)
    if "lengths" in columns:
        padded = sum(len(batch) * columns["lengths"][batch].max() for batch in batches)
        lines["padding"] = f"{1 - columns['lengths'][drawn].sum() / (padded or 1):.1%} of the padded total"
    for number, batch in enumerate(by_rank[0][:3]):
        lines[f"batch {number}"] = " ".join(map(str, batch[:16])) + (
            f" ... ({len(batch)} in all)" if len(batch) > 16 else ""
        )
    if not plan.sampler.seed_is_explicit:
        lines["note"] = "no seed is set, so training will see other batches than these"
    return _table(lines)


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
