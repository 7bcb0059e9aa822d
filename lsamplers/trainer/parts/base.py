"""What a run asks of each thing that it saves."""

from typing import NamedTuple, TypeVar

from lsamplers.core import group
from lsamplers.core.stored import State
from lsamplers.trainer.adapter.package import Trainer
from lsamplers.trainer.adapter.patches import Patches
from lsamplers.trainer.checkpoint import RunState, SafePoint
from lsamplers.trainer.phases import Phase, Phases

T = TypeVar("T")


class Work(NamedTuple):
    """What is about to happen, and a resume would repeat: a step, or Lightning's round of some hooks."""

    phase: Phase
    hooks: tuple[str, ...] = ()
    runs_twice: bool = False  # these hooks have run before the checkpoint too, and will be rewound
    swaps_weights: bool = False  # they may put other weights in

    @property
    def is_sure_to_be_undone(self) -> bool:
        return self.runs_twice or self.phase is Phase.STOPPING


class Loaded(NamedTuple):
    state: RunState
    from_file: bool  # and not from the fit before
    as_read: State | None  # the whole checkpoint, where a hook of the user's reads it


def of_this_rank(by_rank: list[T], otherwise: T) -> T:
    return by_rank[group.process_rank() % len(by_rank)] if by_rank else otherwise


class Part:
    """One thing beside the data that a resume must bring back. It defines only the methods that it needs."""

    def __init__(self, trainer: Trainer, phases: Phases) -> None:
        self.trainer, self.phases, self.module = trainer, phases, trainer.lightning_module

    # While training

    def attach(self, patches: Patches) -> None:
        """Training begins. The patches close when it ends."""

    def reach(self, point: SafePoint) -> None:
        """The present is a safe point."""

    def keep(self, work: Work) -> None:
        """Copy what this work may change, unless an earlier copy is still held."""

    def forget(self) -> None:
        """The work is complete, so drop that copy."""

    def finish(self) -> None:
        """Training has ended well, and `save` will not be called again."""

    # Saving

    def record(self, state: RunState) -> None:
        """Set the entries that only the running Trainer can tell. They are frozen when it stops."""

    def save(self, state: RunState) -> str | None:
        """Set the entries that undo the work since the safe point, or return why that cannot be done."""
        return None

    def amend(self, checkpoint: State) -> None:
        """Turn Lightning's own entries back to the safe point."""

    # Resuming

    def load(self, loaded: Loaded) -> None:
        """Lightning has restored its own entries, and training is about to begin."""

    def rewind(self, loaded: Loaded) -> str | None:
        """Undo the start hooks, which have run a second time in this epoch, or return why that cannot be done."""
        return None
