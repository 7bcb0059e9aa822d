"""What the ranks tell each other while they train: a few numbers for each batch, which nobody waits for."""

from collections.abc import Callable
from typing import NamedTuple

from lsamplers.core import group

FINISHED = 2**62


class Beat(NamedTuple):
    """What holds on any rank."""

    signals: list[int]  # how many of each kind have come
    holds_signals: bool = False  # they must wait
    validation_due: bool = False  # by the clock
    stage: int = 0  # of the rank that is furthest behind, in a loop whose length may differ by rank
    ran_out: tuple[bool, ...] = ()  # for each loader: whether a stream has no further batch


class Heartbeat:
    """At most one exchange is under way. Every rank must send equally often, and reads a beat when it needs it."""

    def __init__(self, signals: list[int]) -> None:
        self.is_shared = group.process_count() > 1
        self.ran_out: Callable[[], list[bool]] = list
        self._signals = signals  # counted by the handlers
        self._exchange: group.Exchange | None = None
        self._beat = Beat([0] * len(signals))

    def send(self, holds_signals: bool = False, validation_due: bool = False, stage: int = 0) -> None:
        if self.is_shared:
            self.read()
            self._exchange = group.Exchange([holds_signals, validation_due, -stage, *self._signals, *self.ran_out()])
        else:
            self._beat = Beat(self._signals, holds_signals, validation_due, stage)

    def read(self) -> Beat:
        """The last one that was sent. In a single process its signals are the present ones."""
        if self._exchange is not None:
            (holds, due, stage, *rest), self._exchange = self._exchange.result(), None
            kinds = len(self._signals)
            self._beat = Beat(rest[:kinds], bool(holds), bool(due), -stage, tuple(map(bool, rest[kinds:])))
        return self._beat if self.is_shared else self._beat._replace(signals=self._signals)
