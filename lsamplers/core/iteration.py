"""Reading the user's iterators as a DataLoader does."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import TypeVar

T = TypeVar("T")


def by_next_alone(iterator: Iterator[T]) -> Iterator[T]:
    """An iterator may start over when `iter` is called on it, as `islice` does, or when it is read past its end."""
    return chain(map(next, repeat(iterator)))
