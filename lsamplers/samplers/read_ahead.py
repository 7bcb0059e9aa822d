"""Handing out a block of items at C speed, while the cursor stays exact."""

from operator import length_hint
from typing import Any


class ReadAhead:
    """Items computed before they are asked for. The cursor is derived from how many are left, not counted per item."""

    def __init__(self, reader: object, items: list[Any], start: int, stride: int) -> None:
        self.reader = reader
        self.items = items
        self.iterator = iter(items)
        self._end = start + stride * len(items)
        self._stride = stride

    def cursor(self) -> int:
        return self._end - self._stride * length_hint(self.iterator)

    def withdraw(self) -> None:
        """Take back what has not been handed out, so that running iterators look at the sampler again."""
        self.items.clear()
