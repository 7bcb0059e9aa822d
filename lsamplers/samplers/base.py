"""The base class: one cursor over an order that is a pure function of its position."""

import inspect
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain, islice
from operator import length_hint
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch.utils.data import Sampler

from lsamplers.errors import MAX_SIZE, whole_number
from lsamplers.permutation import Indices, derive_key
from lsamplers.samplers import state as saving
from lsamplers.samplers.columns import Array, Column, Source
from lsamplers.samplers.inputs import Change, Inputs
from lsamplers.samplers.read_ahead import ReadAhead
from lsamplers.stored import State

S = TypeVar("S", bound="ResumableSampler")
Items = Indices | list[Indices]

BLOCK = 16384  # indices computed at once: enough to hide NumPy's cost per call, and few enough for the CPU's cache


_recent_keys = lru_cache(maxsize=64)(derive_key)


def read_size(name: str, size: int | Sized | None) -> int | None:
    if isinstance(size, Sized) and not isinstance(size, str) and getattr(size, "shape", None) != ():
        return len(size)
    return None if size is None else whole_number(name, size)


def read_seed(seed: int) -> int:
    return whole_number("seed", seed, high=2**64 - 1)


class ResumableSampler(Sampler[Any]):
    """A sampler that can stop anywhere and continue in constant time.

    A subclass implements `order`, and `epoch_length` if an epoch is not `size` long. Constructor arguments that it
    keeps as attributes of the same name are its settings, which a loaded state must match.
    """

    algorithm: ClassVar[int] = 1
    """Raised whenever the same seed starts to give another order."""
    column_kinds: ClassVar[Mapping[str, Column]] = {}
    """The arrays that the constructor and `reset` take."""
    yields_batches = False
    """Whether a position holds a whole batch."""

    def __init__(self, size: int | Sized | None = None, *, seed: int | None = None, **columns: Any) -> None:
        self.seed_is_explicit = seed is not None
        self._seed = torch.initial_seed() if seed is None else read_seed(seed)
        self._epoch = self._cursor = 0
        self._ahead: ReadAhead | None = None
        self._source: Source | None = None
        self._pending: Change | None = None
        self._inputs: Inputs
        self._size: int | None = None
        self.columns: dict[str, Array] = {}
        self.ordered_since = 0  # earlier epochs had other inputs
        self.managed = False  # a Trainer moves this sampler, and nobody else
        self.held = False  # inside a Trainer's epoch, where a reset has to wait
        names = {argument: name for argument, name in columns.items() if isinstance(name, str)}
        arrays = self._read_columns({argument: a for argument, a in columns.items() if argument not in names})
        self._use(Inputs(self.column_kinds, read_size("size", size), arrays, names))
        self._built_size: int | None = self._size

    # What a subclass defines

    def order(self, epoch: int, positions: Indices) -> Items:
        """The indices at these positions of an epoch. It must depend on `self.key(...)` for all randomness."""
        raise NotImplementedError(f"{type(self).__name__} must define order(self, epoch, positions).")

    def epoch_length(self) -> int:
        return self._known_size()

    def prepare(self) -> None:
        """Check `self.columns` and build tables from them. Assign new attributes; never change arrays in place."""

    def key(self, *parts: int | str) -> int:
        return _recent_keys(self._seed, *parts)

    def settings(self) -> State:
        found = {name: vars(self)[name] for name in _setting_names(type(self).__init__) if name in vars(self)}
        return {name: value for name, value in found.items() if value is None or type(value) in (bool, int, float, str)}

    def positions_per_batch(self, batch_size: int | None) -> int | None:
        """How many positions make up a batch that must stay whole, or None if batches may be cut anywhere."""
        own = getattr(self, "batch_size", None)
        if self.yields_batches and batch_size not in (None, own):
            raise ValueError(
                f"batch_size is {batch_size}, but {type(self).__name__} makes its own batches "
                f"(batch_size={own}). Leave batch_size out."
            )
        return 1 if self.yields_batches else None

    def size_of(self, columns: Mapping[str, Array]) -> int | None:
        """The dataset size that these columns describe."""
        return len(next(iter(columns.values()))) if columns else None

    def extra_state(self) -> State:
        """Whatever else the order depends on."""
        return {}

    def load_extra_state(self, extra: State) -> None:
        """Called on a trial copy, so it may raise."""

    def carry_on(self, extra: State) -> None:
        """Take over from `extra_state()` what outlives a change of inputs."""

    def leave_early(self) -> None:
        """Called when an epoch is left before its end, with the cursor still in it."""

    def order_check(self) -> Any:
        """A few indices that show on load whether the same order comes out."""
        length = self.epoch_length()
        return self.order(0, np.array([length * n // 8 for n in range(8)], np.int64)) if length else None

    # Where it stands

    @property
    def size(self) -> int | None:
        return self._size

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def cursor(self) -> int:
        """How many positions of this epoch are used up, over all ranks."""
        return self._cursor if self._ahead is None else self._ahead.cursor()

    @property
    def root(self) -> "ResumableSampler":
        """The sampler that holds the order and the cursor."""
        return self

    def __len__(self) -> int:
        self._known_size()
        return self.epoch_length()

    def __repr__(self) -> str:
        settings = {"size": self.size, **self.root.settings(), "seed": self.seed}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"

    # Reading

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._blocks())

    def next(self, n: int) -> Any:
        """Up to `n` items, or None once the epoch is used up."""
        if type(n) is not int or not 1 <= n <= MAX_SIZE:
            n = whole_number("n", n, low=1)
        items: list[Any] = []
        while len(items) < n and (block := self._current_block()):
            items += islice(block, n - len(items))
        return items or None

    def permutation(self) -> Indices:
        """This epoch's whole order, over all ranks."""
        root = self.root
        root.begin_epoch()
        length = len(root)
        step = max(1, BLOCK // root.indices_per_position())
        starts = range(0, length, step)
        blocks = [root.order(root.epoch, np.arange(at, min(at + step, length), dtype=np.int64)) for at in starts]
        parts = [part for block in blocks for part in (block if isinstance(block, list) else [block.ravel()])]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def begin_epoch(self, on_all_ranks: bool = False) -> None:
        """Called before an epoch is read, for the rare order that has to be drawn."""

    def indices_per_position(self) -> int:
        return (getattr(self, "batch_size", None) or 32) if self.yields_batches else 1

    def block(self, cursor: int, indices: int) -> tuple[Items, int]:
        """Items from `cursor` on, with about that many indices in all, and how far each one moves the cursor."""
        stop = min(len(self), cursor + max(1, indices // self.indices_per_position()))
        return self.order(self._epoch, np.arange(cursor, stop, dtype=np.int64)) if cursor < stop else [], 1

    def _blocks(self) -> Iterator[Iterator[Any]]:
        reader, epoch = self, self.epoch
        if self.root.managed:  # somebody beside the Trainer is looking
            reader = self.detached()
            reader.root.move_to(epoch, 0)
        while reader.epoch == epoch:
            if block := reader._current_block():
                yield block
            else:
                reader.root.finish_epoch()

    def _current_block(self) -> Iterator[Any] | None:
        root = self.root
        ahead = root._ahead
        if ahead is not None and ahead.reader is self and length_hint(ahead.iterator):
            return ahead.iterator
        root.move_to(root._epoch, root.cursor)
        root.begin_epoch()
        block, stride = self.block(root._cursor, BLOCK)
        if not len(block):
            return None
        root._ahead = ReadAhead(self, as_lists(block), root._cursor, stride)
        return root._ahead.iterator

    # Moving

    def move_to(self, epoch: int, cursor: int) -> None:
        """Stand at a position, unchecked. For loaders."""
        if self._ahead is not None:
            self._ahead.withdraw()
            self._ahead = None
        self._epoch, self._cursor = epoch, cursor

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless already in it."""
        root = self.root
        if whole_number("epoch", epoch) != root._epoch and not root.managed:
            root.move_to(int(epoch), 0)

    def finish_epoch(self) -> None:
        """Move to the start of the next epoch, with any reset that was waiting for it."""
        if self._pending is None:
            if 0 < self.cursor < len(self):
                self.leave_early()
            self.move_to(self._epoch + 1, 0)
        else:
            self.become(self._changed(self._pending, self._epoch + 1))

    def reset(self, new_size: int | Sized | None = None, **columns: Any) -> None:
        """Move to the start of the next epoch (an untouched one is kept), with a new size or new arrays.

        Inside a Trainer's epoch, that epoch is finished first.
        """
        root = self.root
        change = Change(read_size("new_size", new_size), root._read_columns(columns))
        if root._pending is not None:
            change = replace(root._inputs, given=root._pending).changed(change).given
        changed = root._changed(change, root._epoch + (root.held or root.cursor > 0))
        if root.held:
            root._pending = change
        else:
            root.become(changed)

    def attach(self, source: Source, reread: bool = False) -> None:
        """Take the size and any named columns from a dataset. For loaders, between epochs."""
        resized = self._inputs.dataset_size != len(source)
        self._source = source
        if resized or reread:
            changed = self._with(self._inputs.following(source), self._epoch)
            changed._cursor = self.cursor
            self.become(changed)

    def attach_for_loading(self, source: Source) -> None:
        """Like `attach`, for a sampler whose arrays only fit the dataset once a state has brought newer ones."""
        self._source, self._inputs, self._size = source, self._inputs.following(source), None

    def suggest_seed(self, seed: int) -> None:
        """Use this seed unless the user chose one."""
        if not self.seed_is_explicit and seed != self._seed:
            self.move_to(self._epoch, self.cursor)
            self._seed = seed

    # Saving

    def state_dict(self) -> State:
        return saving.describe(self.root)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. If it does not fit, raise `StateMismatchError` and change nothing."""
        self.root.become(saving.restored(self.root, state))

    def restart_from(self, state: Mapping[str, Any], keep_reset: bool = False) -> None:
        """Begin the epoch of a state that does not fit afresh, on the present data."""
        self.become(saving.restarted(self, state, keep_reset))

    def waiting_reset(self) -> Change | None:
        return self._pending

    def defer_reset(self, change: Change | None) -> None:
        self._pending = change

    def detached(self: S) -> S:
        """A copy that moves on its own. Arrays are shared."""
        twin = self._trial()
        twin.managed = twin.held = False
        return twin

    def __getstate__(self) -> State:
        # Without the source, so that a pickled sampler never drags a dataset along.
        return {**vars(self.detached()), "_source": None}

    # Changes are made on a trial copy, so that a failure leaves the sampler as it was.

    def _trial(self: S) -> S:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cursor=self.cursor, _ahead=None)
        return twin

    def become(self, other: "ResumableSampler") -> None:
        self.move_to(other._epoch, other._cursor)
        vars(self).update(vars(other), managed=self.managed, held=self.held)

    def _changed(self, change: Change, epoch: int) -> "ResumableSampler":
        inputs = self._inputs
        if self._source is not None and len(self._source) != inputs.dataset_size:
            inputs = inputs.following(self._source)
        changed = self._with(inputs.changed(change) if change else inputs, epoch)
        changed._pending = None
        return changed

    def _with(self, inputs: Inputs, epoch: int) -> "ResumableSampler":
        changed = self._trial()
        if epoch > self._epoch and 0 < self.cursor < len(self):
            changed.leave_early()
        changed._epoch, changed._cursor = epoch, 0
        if inputs is not self._inputs:
            changed._use(inputs)
            if self._size is not None and not changed._has_inputs_of(self):
                changed.ordered_since = epoch
                changed.carry_on(self.extra_state())
        return changed

    def _has_inputs_of(self, other: "ResumableSampler") -> bool:
        return (self._size, self.columns.keys()) == (other._size, other.columns.keys()) and all(
            np.array_equal(array, other.columns[slot]) for slot, array in self.columns.items()
        )

    def _read_columns(self, columns: Mapping[str, Any]) -> dict[str, Array]:
        if unknown := columns.keys() - self.column_kinds.keys():
            raise TypeError(f"{type(self).__name__} takes no {', '.join(sorted(unknown))}.")
        if named := next((name for name, values in columns.items() if isinstance(values, str)), None):
            raise ValueError(f"{named} is {columns[named]!r}, but reset takes the values themselves, not a name.")
        kinds = self.column_kinds
        given = {name: values for name, values in columns.items() if values is not None}
        if len({kinds[name].slot for name in given}) < len(given):
            raise ValueError(f"{' and '.join(given)} set the same thing. Give only one of them.")
        return {kinds[name].slot: kinds[name].read(name, values) for name, values in given.items()}

    def _use(self, inputs: Inputs) -> None:
        columns = inputs.columns()
        self._inputs, self.columns, self._size = inputs, columns or {}, None
        self._digests: dict[int, tuple[str, str]] = {}
        if columns is None:
            return
        asked, described = inputs.asked_size(), self.size_of(columns)
        if None not in (asked, described) and asked != described:
            slot = next(iter(columns))
            raise ValueError(
                f"The {slot} describe {described:,} samples, but there are {asked:,}. Give {slot} for exactly those "
                f"samples; a new size needs new arrays, through reset({slot}=...)."
            )
        self._size = asked if described is None else described
        if inputs.dataset_size is not None and self._known_size() > inputs.dataset_size:
            raise ValueError(
                f"The sampler's size is {self._size:,}, but the dataset has only {inputs.dataset_size:,} samples. "
                "Grow the dataset first, or choose a size within it."
            )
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


def as_lists(block: Items) -> list[Any]:
    return [batch.tolist() for batch in block] if isinstance(block, list) else block.tolist()
