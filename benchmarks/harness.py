"""Timing ours beside a peer in one process, and the peak memory of each in a process of its own."""

import multiprocessing
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

Work = Callable[[], object]
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Side:
    work: Work
    units: int = 1  # what the time is divided by, so that a slow peer may do less


@dataclass(frozen=True)
class Case:
    name: str
    ours: Side
    peer_name: str = ""
    peer: Side | None = None
    target: float | None = None  # the least ratio that is good enough
    seconds: float = 1.5  # to repeat for


@dataclass(frozen=True)
class Result:
    case: Case
    times: list[float]
    peaks: list[float]

    @property
    def ratio(self) -> float | None:
        return self.times[1] / self.times[0] if self.case.peer else None

    @property
    def missed(self) -> bool:
        return bool(self.case.target and self.ratio < self.case.target)

    def row(self) -> str:
        case = self.case
        ours, *peer = (
            f"{duration(seconds)}, {peak:,.0f} MB" for seconds, peak in zip(self.times, self.peaks, strict=True)
        )
        ratio = (
            "" if self.ratio is None else f"{self.ratio:,.{2 if self.ratio < 2 else 1 if self.ratio < 100 else 0}f}x"
        )
        target = f"{case.target:,g}x{', missed' if self.missed else ''}" if case.target else ""
        return f"| {case.name} | {ours} | {': '.join([case.peer_name, *peer]) if peer else ''} | {ratio} | {target} |"


def drain(items: Iterable[object]) -> None:
    deque(items, maxlen=0)


def duration(seconds: float) -> str:
    scale, unit = next((each for each in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if seconds >= each[0]), (1e-9, "ns"))
    return f"{seconds / scale:.3g} {unit}" if seconds / scale < 999 else f"{seconds / scale:,.0f} {unit}"


def _in_child(function: Work) -> object:
    receiver, sender = _FORK.Pipe(duplex=False)
    child = _FORK.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    result = receiver.recv()
    child.join()
    return result


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _peak(work: Work) -> float:
    Path("/proc/self/clear_refs").write_text("5")
    before = _megabytes("VmRSS") - _megabytes("RssFile")
    work()
    return max(0, _megabytes("VmHWM") - _megabytes("RssFile") - before)  # library code paged in does not count


def _best_times(sides: list[Side], seconds: float) -> list[float]:
    """The sides take turns, so that a slow moment of the machine hits both."""
    best, began, rounds = [float("inf")] * len(sides), time.perf_counter(), 0
    while rounds < 3 or time.perf_counter() - began < seconds:
        for number, side in enumerate(sides):
            start = time.perf_counter()
            side.work()
            best[number] = min(best[number], (time.perf_counter() - start) / side.units)
        rounds += 1
    return best


def measure(case: Case) -> Result:
    sides = [side for side in (case.ours, case.peer) if side]
    peaks = [_in_child(lambda side=side: _peak(side.work)) for side in sides]
    return Result(case, _in_child(lambda: _best_times(sides, case.seconds)), peaks)
