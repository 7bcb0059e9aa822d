"""What a sampler's author defines and may use: an order that is a pure function of its position."""

import inspect
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import Sampler

from lsamplers.core.errors import whole_number
from lsamplers.core.permutation import Indices, derive_key
from lsamplers.core.seeds import read_seed
from lsamplers.core.stored import State
from lsamplers.samplers.columns import Array, Column, DatasetView
from lsamplers.samplers.inputs import Inputs, Reset, read_columns
from lsamplers.samplers.position import Position
from lsamplers.samplers.settings import Settings


class Ragged(Sequence[Indices]):
    """Batches of unequal size in one array. Slicing lists out of it is much faster than making an array for each."""

    def __init__(self, items: Indices, starts: Indices, sizes: Indices) -> None:
        ends = sizes.cumsum()
        self._flat: Indices = items[(starts + sizes - ends).repeat(sizes) + np.arange(sizes.sum())]
        self._cuts = [0, *ends.tolist()]

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at := range(len(self))[at], range):
            return [self[each] for each in at]
        return self._flat[self._cuts[at] : self._cuts[at + 1]]

    def __iter__(self) -> Iterator[Indices]:
        return (self._flat[start:end] for start, end in pairwise(self._cuts))

    def ravel(self) -> Indices:
        return self._flat

    def tolist(self) -> list[list[int]]:
        flat = self._flat.tolist()
        return [flat[start:end] for start, end in pairwise(self._cuts)]


Items = Indices | list[Indices] | Ragged

BLOCK = 16384  # indices computed at once: enough to hide NumPy's cost per call, and few enough for the CPU's cache

_recent_keys = lru_cache(maxsize=64)(derive_key)


def read_size(name: str, size: int | Sized | None) -> int | None:
    if isinstance(size, Sized) and not isinstance(size, str) and getattr(size, "shape", None) != ():
        return len(size)
    return None if size is None else whole_number(name, size)


def as_lists(block: Items) -> list[Any]:
    return [batch.tolist() for batch in block] if isinstance(block, list) else block.tolist()


class Order(Sampler[Any]):
    """Says which index stands at each position of each epoch. `moves` and `state` do the rest, from outside."""

    algorithm: int = 1
    """Raised whenever the same seed starts to give another order."""
    older_algorithms: ClassVar[tuple[int, ...]] = ()
    """Those that `prepare` and `order` still know. A state of one sets `algorithm` for the rest of its run."""
    column_kinds: ClassVar[Mapping[str, Column]] = {}
    """The arrays that the constructor and `reset` take."""
    yields_batches = False
    """Whether a position holds a whole batch."""

    def __init__(self, size: int | Sized | None = None, *, seed: int | None = None, **columns: Any) -> None:
        self.seed_is_explicit = seed is not None
        self._seed = torch.initial_seed() if seed is None else read_seed(seed)
        self._position, self._plain_settings = Position(), Settings()
        self._dataset: DatasetView | None = None
        self.ordered_since = 0  # earlier epochs had other inputs
        names = {argument: name for argument, name in columns.items() if isinstance(name, str)}
        arrays = read_columns(self, {argument: a for argument, a in columns.items() if argument not in names})
        self._use(Inputs(self.column_kinds, read_size("size", size), arrays, names))
        self._built_size: int | None = self._size

    # What every subclass defines

    def order(self, epoch: int, positions: Indices) -> Items:
        """The indices at these positions of an epoch. It must depend on `self.key(...)` for all randomness."""
        raise NotImplementedError(f"{type(self).__name__} must define order(self, epoch, positions).")

    def epoch_length(self) -> int:
        return self._known_size()

    # What it may use

    def key(self, *parts: int | str) -> int:
        return _recent_keys(self._seed, *parts)

    @property
    def size(self) -> int | None:
        return self._size

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def cursor(self) -> int:
        """How many positions of this epoch are used up, over all ranks."""
        return self._position.cursor

    def __len__(self) -> int:
        self._known_size()
        return self.epoch_length()

    # For an order that has columns

    def prepare(self) -> None:
        """Check `self.columns` and build tables from them. Assign new attributes; never change arrays in place."""

    def size_of(self, columns: Mapping[str, Array]) -> int | None:
        """The dataset size that these columns describe."""
        return len(next(iter(columns.values()))) if columns else None

    def meet_dataset(self, dataset: DatasetView, changed: bool) -> None:
        """Called between epochs with a loader's dataset. It may raise."""

    def check_reset(self, asked: Reset) -> None:
        """Called where `reset` is. It may raise."""

    # For an order that cares how it is shared out

    def meet_ranks(self, world_size: int) -> None:
        """Called with the number of ranks. An epoch that has begun must keep its order."""

    def arrange_steps(self, positions: Indices, cursor: int, step: int) -> Indices:
        """What one rank of several gets in place of `positions`, if each step is reordered before it is cut.

        There is a row for each run of `step` positions from `cursor` on. Those past its end are padding, and stay.
        """
        return positions

    # For an order that makes batches

    def positions_per_batch(self, batch_size: int | None) -> int | None:
        """How many positions make up a batch that must stay whole, or None if batches may be cut anywhere."""
        own = getattr(self, "batch_size", None)
        if self.yields_batches and batch_size not in (None, own):
            raise ValueError(
                f"batch_size is {batch_size}, but {type(self).__name__} makes its own batches "
                f"(batch_size={own}). Leave batch_size out."
            )
        return 1 if self.yields_batches else None

    def indices_per_position(self) -> int:
        return (getattr(self, "batch_size", None) or 32) if self.yields_batches else 1

    # For an order that depends on more than its constructor's arguments

    def settings(self) -> State:
        own, names = vars(self), _setting_names(type(self).__init__)
        return self._plain_settings.of(
            {name: own[name] for name in names if name in own and name not in self.column_kinds}
        )

    def order_check(self) -> Any:
        """A few indices that show on load whether the same order comes out."""
        length = self.epoch_length()
        items = self.order(0, np.array([length * n // 8 for n in range(8)], np.int64)) if length else None
        return list(items) if isinstance(items, Ragged) else items

    def extra_state(self) -> State:
        """Whatever else the order depends on."""
        return {}

    def other_history(self, extra: State) -> tuple[str, Any, Any] | None:
        """What makes a saved `extra_state()` that of another order, if anything: (its name, saved, present)."""
        return None

    def load_extra_state(self, extra: State) -> None:
        """Called on a trial copy, so it may raise."""

    def carry_on(self, extra: State) -> None:
        """Take over from `extra_state()` what outlives a change of inputs."""

    def leave_early(self) -> None:
        """Called when an epoch is left before its end, with the cursor still in it."""

    def commit(self, restarted: bool) -> None:
        """Called once a trial copy has passed, and has become this sampler."""

    # Its inputs

    def _use(self, inputs: Inputs) -> None:
        columns = inputs.columns()
        self._inputs: Inputs = inputs
        self.columns: dict[str, Array] = columns or {}
        self._digests: dict[str, tuple[str, str]] = {}
        self._size: int | None = None if columns is None else inputs.checked_size(self.size_of(columns), columns)
        if self._size is not None:
            self.prepare()

    def _known_size(self) -> int:
        if self._size is None:
            lacking = " and ".join(self._inputs.names) or "size"
            raise ValueError(
                f"{type(self).__name__} does not know its {lacking} yet. Pass the value itself, or give the sampler "
                "to a ResumableLoader, which reads it from the dataset."
            )
        return self._size


@cache
def _setting_names(constructor: Any) -> list[str]:
    return sorted(inspect.signature(constructor).parameters.keys() - {"size", "seed"})
