"""Bringing the ranks' states together for a checkpoint, or making do with one rank's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import uuid4

from lsamplers.core import group
from lsamplers.core.stored import State, digest
from lsamplers.loading.state import by_data_rank
from lsamplers.trainer.checkpoint import BY_RANK, IF_DIFFERENT, RunState, SafePoint
from lsamplers.trainer.data.feeds import Feeds

_PATIENCE = 4  # seconds


class _Report(NamedTuple):
    """What only one rank knows."""

    point: SafePoint
    inexact: str | None
    loaders: dict[str, State]
    entries: dict[str, list[Any]]

    @classmethod
    def of(cls, state: RunState) -> "_Report":
        own = {name: each for name, each in state.loaders.items() if each["rank"] is not None}
        return cls(state.point, state.inexact, own, {name: getattr(state, name) for name in BY_RANK})


class Saving:
    def __init__(self, feeds: Feeds) -> None:
        self._feeds = feeds
        self._meeting = group.from_first(uuid4().hex)
        self._is_collective = False  # every rank is saving
        self._last_reports: list[Any] | None = None  # from the run's end; empty if the others did not come
        self._are_in_step = True
        self._differed = False  # the ranks, in what is mostly equal, when they last saved together

    def on_all_ranks(self, save: Callable[[], None]) -> None:
        outer, self._is_collective = self._is_collective, True
        try:
            save()
        finally:
            self._is_collective = outer

    def gather_for_good(self, state: RunState) -> None:
        """After the fit, one rank may well save alone."""
        self._last_reports = group.gather(_Report.of(state))

    def meet_after_failure(self, state: RunState | None) -> bool:
        """Returns whether every rank has failed after the same collectives, so that they can save together."""
        if self._last_reports is None:
            own = _Report.of(state) if state else None, group.collectives_begun()
            met = group.meet(self._meeting, own, _PATIENCE) or []
            self._last_reports = [report for report, _ in met]
            counts = {count for _, begun in met for count in begun.items()}
            self._are_in_step = len(counts) == len(dict(counts))  # one count for each group
        return bool(self._last_reports) and self._are_in_step

    def completed(self, state: RunState) -> RunState:
        """This rank's state, with what it needs of the others'."""
        if group.process_count() == 1 and not self._last_reports:
            return state
        own, reports = _Report.of(state), self._last_reports
        if reports is None and self._is_collective:
            reports = group.gather(own)
        if not reports or any(report is None or _place(report.point) != _place(own.point) for report in reports):
            return self._alone(replace(state, **{name: [] for name in IF_DIFFERENT}))  # type: ignore[arg-type]
        if len(reports) == 1:
            return state
        entries = {name: [each for report in reports for each in report.entries[name]] for name in BY_RANK}
        entries |= {name: [] for name in IF_DIFFERENT if len(set(map(digest, entries[name]))) == 1}
        self._differed = any(entries[name] for name in IF_DIFFERENT)
        per_rank = {name: by_data_rank([report.loaders[name] for report in reports]) for name in own.loaders}
        inexact = state.inexact or next((report.inexact for report in reports if report.inexact), None)
        return replace(state, **entries, per_rank=per_rank, inexact=inexact)  # type: ignore[arg-type]

    def _alone(self, state: RunState) -> RunState:
        problem = self._feeds.add_other_ranks(state)
        if self._differed or any(any(getattr(state, name)) for name in BY_RANK):
            problem = problem or "one rank saved alone, without the metrics and other state that each rank has"
        state.inexact = state.inexact or problem
        return state


def _place(point: SafePoint) -> tuple[int, int, bool]:
    return point.epoch, point.batch, point.inside_epoch
