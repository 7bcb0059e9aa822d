"""Where a sampler's size and columns come from: its constructor, its dataset, or `reset`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from lsamplers.samplers.columns import Array, Column, Source, as_array
from lsamplers.stored import State


@dataclass(frozen=True)
class Change:
    """What `reset` was given. It is part of the state, because a resumed process may never compute it again."""

    size: int | None = None
    columns: Mapping[str, Array] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.size is not None or bool(self.columns)

    def state(self) -> State:
        return {"size": self.size, "columns": {slot: torch.tensor(array) for slot, array in self.columns.items()}}

    @classmethod
    def from_state(cls, state: State) -> "Change":
        return cls(state["size"], {slot: tensor.cpu().numpy().copy() for slot, tensor in state["columns"].items()})


@dataclass(frozen=True)
class Inputs:
    kinds: Mapping[str, Column]  # by argument name
    size: int | None  # from the constructor
    arrays: Mapping[str, Array]  # from the constructor, by slot
    names: Mapping[str, str]  # of dataset columns, by argument name
    dataset_size: int | None = None
    from_dataset: Mapping[str, Array] = field(default_factory=dict)  # as the dataset holds them, by argument name
    given: Change = Change()

    def per_sample(self, slot: str) -> bool:
        return any(kind.slot == slot and kind.per_sample for kind in self.kinds.values())

    def following(self, source: Source) -> "Inputs":
        """These inputs with the dataset as it is now. A new length ends what `reset` selected."""
        size, given = self.size, self.given
        if self.dataset_size not in (None, len(source)):
            reread = {self.kinds[argument].slot for argument in self.names}
            size = None if size == self.dataset_size else size  # a smaller one was a choice, and stays
            given = Change(None, {slot: a for slot, a in given.columns.items() if slot not in reread})
        read = {argument: as_array(source.column(name)) for argument, name in self.names.items()}
        return replace(self, size=size, given=given, dataset_size=len(source), from_dataset=read)

    def changed(self, change: Change) -> "Inputs":
        resized = change.size is not None or any(map(self.per_sample, change.columns))
        size = change.size if resized else self.given.size
        return replace(self, given=Change(size, {**self.given.columns, **change.columns}))

    def asked_size(self) -> int | None:
        return next((size for size in (self.given.size, self.size, self.dataset_size) if size is not None), None)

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
