"""Telling how a loop of the user's own goes from one pass to the next."""

import dis
import gc
import inspect
import itertools
import traceback
from collections.abc import Iterator
from typing import Any

from lsamplers.core.errors import warn_not_exact

_FRAMES = 4  # from here up to the code that asked for the loader's iterator


def reader_starts_over() -> bool:
    """Whether the code that is asking for a batch catches the end of a pass, or is a generator that never returns."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    code = next(each.f_code for each in frames if not each.f_globals.get("__name__", "").startswith("lsamplers."))
    returns = any(each.opname in ("RETURN_VALUE", "RETURN_CONST") for each in dis.get_instructions(code))
    return "StopIteration" in code.co_names or (bool(code.co_flags & inspect.CO_GENERATOR) and not returns)


def noticed(batches: Iterator[Any]) -> Iterator[Any]:
    """`itertools.cycle` keeps the batches of its first pass and repeats those, which after a load are only the rest.

    Finding who holds an iterator takes a pass over the heap, so only callers that name `cycle` pay for it.
    """
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), _FRAMES)
    return _Watched(batches) if any("cycle" in frame.f_code.co_names for frame, _ in frames) else batches


class _Watched(Iterator[Any]):
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self._has_looked = batches, False

    def __next__(self) -> Any:
        if not self._has_looked:
            self._has_looked = True
            if any(isinstance(holder, itertools.cycle) for holder in gc.get_referrers(self)):
                warn_not_exact(
                    "itertools.cycle will repeat only the batches that are left of this epoch",
                    "Use a generator that runs `while True: yield from loader`",
                )
        return next(self._batches)
