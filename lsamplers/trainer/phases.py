"""Where a run is, and where it may go from there."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto


class Phase(Enum):
    ATTACHED = auto()
    TRIAL = auto()  # the Tuner is training, or putting back what it found
    RESUMING = auto()
    BETWEEN = auto()  # epochs
    STARTING = auto()  # an epoch's first hooks
    SAFE = auto()
    STEPPING = auto()
    VALIDATING = auto()
    ENDING = auto()  # an epoch's last hooks
    STOPPING = auto()  # inside an epoch, whose end Lightning is acting out
    ENDED = auto()
    FAILED = auto()

    __hash__ = object.__hash__  # Enum's own is slow, and these are looked up in every step


OVER = {Phase.ENDED, Phase.FAILED}
REPEATED = {Phase.STARTING, Phase.STEPPING, Phase.VALIDATING, Phase.ENDING, Phase.STOPPING}  # by a resume
# Beside these, any phase may lead to a trial and back, and to the end of the run.
TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.ATTACHED: {Phase.RESUMING, Phase.BETWEEN},
    Phase.RESUMING: {Phase.BETWEEN, Phase.STARTING},
    Phase.BETWEEN: {Phase.STARTING},
    Phase.STARTING: {Phase.SAFE},
    Phase.SAFE: {Phase.STEPPING, Phase.VALIDATING, Phase.ENDING, Phase.STOPPING},
    Phase.STEPPING: {Phase.SAFE, Phase.VALIDATING, Phase.ENDING, Phase.STOPPING},
    Phase.VALIDATING: {Phase.SAFE, Phase.STEPPING},
    Phase.ENDING: {Phase.BETWEEN},
    Phase.STOPPING: {Phase.STEPPING, Phase.ENDING, Phase.BETWEEN},  # if a hook takes the stop back
}


class Phases:
    def __init__(self) -> None:
        self.now = Phase.ATTACHED
        self.of_training = Phase.ATTACHED  # the same, but it stays as it was during a trial and after the end

    def enter(self, phase: Phase) -> None:
        if phase in OVER:
            self.now = phase
        elif phase is self.now or phase in TRANSITIONS.get(self.now, ()):
            self.now = self.of_training = phase
        else:
            raise RuntimeError(f"lsamplers cannot follow Lightning from the phase {self.now.name} to {phase.name}.")

    @contextmanager
    def trial(self) -> Iterator[None]:
        left, self.now = self.now, Phase.TRIAL
        try:
            yield
        finally:
            self.now = left

    @property
    def past_safe_point(self) -> bool:
        """Whether the model may have changed since the last safe point, in a way that a resume repeats."""
        return self.of_training in REPEATED
