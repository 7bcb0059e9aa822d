"""What every sampler offers its user: one cursor over an order."""

from collections.abc import Iterator, Mapping, Sized
from itertools import chain, islice
from operator import length_hint
from typing import Any, TypeVar

import numpy as np

from lsamplers.core.errors import MAX_SIZE, whole_number
from lsamplers.core.permutation import Indices
from lsamplers.core.stored import State
from lsamplers.samplers import moves
from lsamplers.samplers import state as saving
from lsamplers.samplers.inputs import Reset, read_columns
from lsamplers.samplers.order import BLOCK, Items, Order, as_lists, read_size
from lsamplers.samplers.position import ReadAhead

S = TypeVar("S", bound="ResumableSampler")


class ResumableSampler(Order):
    """A sampler that can stop anywhere and continue in constant time.

    A subclass implements `order`, and `epoch_length` if an epoch is not `size` long. Constructor arguments that it
    keeps as attributes of the same name are its settings, which a loaded state must match.
    """

    @property
    def root(self) -> "ResumableSampler":
        """The sampler that holds the order and the cursor."""
        return self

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
        root, parts, cursor = self.root, [np.empty(0, np.int64)], 0
        while len(block := root._block(cursor, BLOCK)[0]):
            parts += block if isinstance(block, list) else [block.ravel()]
            cursor += len(block)
        return np.concatenate(parts)

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless already in it."""
        if whole_number("epoch", epoch) != self.epoch and not self._position.is_lent:
            self._position.move_to(int(epoch), 0)

    def reset(self, new_size: int | Sized | None = None, **columns: Any) -> None:
        """Move to the start of the next epoch (an untouched one is kept), with a new size or new arrays.

        Inside a Trainer's epoch, that epoch is finished first.
        """
        moves.reset(self.root, Reset(read_size("new_size", new_size), read_columns(self.root, columns)))

    def state_dict(self) -> State:
        return saving.describe(self.root)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. If it does not fit, raise `StateMismatchError` and change nothing."""
        moves.become(self.root, saving.restored(self.root, state))

    def __repr__(self) -> str:
        settings = {"size": self.size, **self.root.settings(), "seed": self.seed}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"

    def __copy__(self: S) -> S:
        return moves.trial_copy(self)

    def __getstate__(self) -> State:
        twin = self.__copy__()
        twin._position.is_open = False
        return {**vars(twin), "_dataset": None}  # a pickled sampler never drags a dataset along

    def _block(self, cursor: int, indices: int) -> tuple[Items, int]:
        """Items from `cursor` on, with about that many indices in all, and how far each one moves the cursor."""
        most = max(1, indices // self.indices_per_position())
        if self.yields_batches:
            most = min(most, 512)  # more lists alive at once would wake the garbage collector
        stop = min(len(self), cursor + most)
        return self.order(self.epoch, np.arange(cursor, stop, dtype=np.int64)) if cursor < stop else [], 1

    def _blocks(self) -> Iterator[Iterator[Any]]:
        reader, epoch = self, self.epoch
        if self._position.is_lent:  # somebody beside the borrower is looking
            reader = self.__copy__()
            reader._position.move_to(epoch, 0)
        while reader.epoch == epoch:
            if block := reader._current_block():
                yield block
            else:
                moves.finish_epoch(reader.root)

    def _current_block(self) -> Iterator[Any] | None:
        position = self._position
        ahead = position.ahead
        if ahead is not None and ahead.reader is self and length_hint(ahead.iterator):
            return ahead.iterator
        position.move_to(position.epoch, position.cursor)
        block, stride = self._block(position.cursor, BLOCK)
        if not len(block):
            return None
        position.ahead = ReadAhead(self, as_lists(block), position.cursor, stride)
        return position.ahead.iterator
