"""Where a sampler or a stream stands, and the one queue of changes that wait there."""

from operator import length_hint
from typing import Any, NamedTuple

from lsamplers.samplers.inputs import Reset


class Changes(NamedTuple):
    """What was asked for inside an open epoch."""

    reset: Reset | None = None  # for the next epoch
    batch_size: int | None = None  # likewise
    skip: int = 0  # batches, before the next one


class ReadAhead:
    """Items that are handed out at C speed. The cursor is derived from how many are left, not counted per item."""

    def __init__(self, reader: object, items: list[Any], start: int, stride: int) -> None:
        self.reader, self.items, self.iterator = reader, items, iter(items)
        self._end, self._stride = start + stride * len(items), stride

    def cursor(self) -> int:
        return self._end - self._stride * length_hint(self.iterator)


class Position:
    """An epoch and a cursor. Whoever borrows it is the only one to move it, and opens and closes its epochs."""

    def __init__(self, epoch: int = 0, cursor: int = 0, changes: Changes = Changes()) -> None:  # noqa: B008
        self.epoch, self._cursor, self.changes = epoch, cursor, changes
        self.is_lent = self.is_open = False
        self.ahead: ReadAhead | None = None

    @property
    def cursor(self) -> int:
        return self._cursor if self.ahead is None else self.ahead.cursor()

    @property
    def has_begun(self) -> bool:
        """Whether it is too late to change this epoch."""
        return self.is_open or self.cursor > 0

    def move_to(self, epoch: int, cursor: int) -> None:
        if self.ahead is not None:
            self.ahead.items.clear()  # running iterators then look at the position again
            self.ahead = None
        self.epoch, self._cursor = epoch, cursor

    def queue(self, **changes: Any) -> None:
        self.changes = self.changes._replace(**changes)

    def copy(self) -> "Position":
        """The same place and queue, lent to nobody."""
        twin = Position(self.epoch, self.cursor, self.changes)
        twin.is_open = self.is_open
        return twin
