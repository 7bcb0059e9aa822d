"""Where a sampler's size and columns come from: its constructor, its dataset, or `reset`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lsamplers.core.stored import State
from lsamplers.samplers.columns import Array, Column, DatasetView, as_array


@dataclass(frozen=True)
class Reset:
    """What `reset` was given. It is part of the state, because a resumed process may never compute it again."""

    size: int | None = None
    columns: Mapping[str, Array] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.size is not None or bool(self.columns)

    def state(self) -> State:
        return {"size": self.size, "columns": {slot: torch.tensor(array) for slot, array in self.columns.items()}}

    @classmethod
    def from_state(cls, state: State) -> "Reset":
        return cls(state["size"], {slot: tensor.cpu().numpy().copy() for slot, tensor in state["columns"].items()})


@dataclass(frozen=True)
class Inputs:
    kinds: Mapping[str, Column]  # by argument name
    size: int | None  # from the constructor
    arrays: Mapping[str, Array]  # from the constructor, by slot
    names: Mapping[str, str]  # of dataset columns, by argument name
    dataset_size: int | None = None
    from_dataset: Mapping[str, Array] = field(default_factory=dict)  # as the dataset holds them, by argument name
    given: Reset = Reset()

    def per_sample(self, slot: str) -> bool:
        return any(kind.slot == slot and kind.per_sample for kind in self.kinds.values())

    def following(self, dataset: DatasetView) -> "Inputs":
        """These inputs with the dataset as it is now. A new length ends what `reset` selected."""
        size, given = self.size, self.given
        if self.dataset_size not in (None, len(dataset)):
            reread = {self.kinds[argument].slot for argument in self.names}
            size = None if size == self.dataset_size else size  # a smaller one was a choice, and stays
            given = Reset(None, {slot: a for slot, a in given.columns.items() if slot not in reread})
        read = {
            argument: as_array(dataset.column(name, self.kinds[argument].per_sample))
            for argument, name in self.names.items()
        }
        return replace(self, size=size, given=given, dataset_size=len(dataset), from_dataset=read)

    def changed(self, reset: Reset) -> "Inputs":
        resized = reset.size is not None or any(map(self.per_sample, reset.columns))
        size = reset.size if resized else self.given.size
        return replace(self, given=Reset(size, {**self.given.columns, **reset.columns}))

    def checked_size(self, described: int | None, columns: Mapping[str, Array]) -> int | None:
        """The size in force, where the columns describe that many samples."""
        asked = next((size for size in (self.given.size, self.size, self.dataset_size) if size is not None), None)
        if None not in (asked, described) and asked != described:
            slot = next(iter(columns))
            raise ValueError(
                f"The {slot} describe {described:,} samples, but there are {asked:,}. Give {slot} for exactly those "
                f"samples; a new size needs new arrays, through reset({slot}=...)."
            )
        size = asked if described is None else described
        if size is not None and self.dataset_size is not None and size > self.dataset_size:
            raise ValueError(
                f"The sampler's size is {size:,}, but the dataset has only {self.dataset_size:,} samples. "
                "Grow the dataset first, or choose a size within it."
            )
        return size

    def columns(self) -> dict[str, Array] | None:
        """The columns in force, or None while one of them still waits for a dataset."""
        columns = {**self.arrays, **self.given.columns}
        for argument in self.names:
            slot, read, per_sample = self.kinds[argument]
            if slot not in columns:
                if argument not in self.from_dataset:
                    return None
                values = self.from_dataset[argument]
                columns[slot] = read(argument, values[: self.given.size] if per_sample else values)
        return columns


def read_columns(sampler: Any, columns: Mapping[str, Any]) -> dict[str, Array]:
    """A sampler's arguments as arrays, by slot."""
    kinds: Mapping[str, Column] = sampler.column_kinds
    if unknown := columns.keys() - kinds.keys():
        raise TypeError(f"{type(sampler).__name__} takes no {', '.join(sorted(unknown))}.")
    if named := next((name for name, values in columns.items() if isinstance(values, str)), None):
        raise ValueError(f"{named} is {columns[named]!r}, but reset takes the values themselves, not a name.")
    given = {name: values for name, values in columns.items() if values is not None}
    if len({kinds[name].slot for name in given}) < len(given):
        raise ValueError(f"{' and '.join(given)} set the same thing. Give only one of them.")
    return {kinds[name].slot: kinds[name].read(name, values) for name, values in given.items()}
