"""The last safe point of a run, and what leads back to it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from lsamplers.core.stored import State
from lsamplers.trainer.adapter import counters
from lsamplers.trainer.adapter.package import Trainer
from lsamplers.trainer.checkpoint import Owed, RunState, SafePoint
from lsamplers.trainer.data.feeds import Feeds, Marks
from lsamplers.trainer.parts import PARTS
from lsamplers.trainer.parts.averages import Averages
from lsamplers.trainer.parts.base import P, Part, Work
from lsamplers.trainer.parts.datamodule_state import DataModuleState
from lsamplers.trainer.parts.model.parameters import Parameters
from lsamplers.trainer.parts.model.unsaved_buffers import UnsavedBuffers
from lsamplers.trainer.phases import OVER, Phase, Phases


class _Calls(NamedTuple):
    """The parts' methods that do something. Each call that a step is spared counts."""

    keep: list[Callable[[Work], None]]
    reach: list[Callable[[SafePoint], None]]
    forget: list[Callable[[], None]]

    @classmethod
    def of(cls, parts: list[Part]) -> "_Calls":
        def methods(name: str) -> list[Any]:
            return [getattr(part, name) for part in parts if getattr(type(part), name) is not getattr(Part, name)]

        return cls(*map(methods, ("keep", "reach", "forget")))


class Tracker:
    def __init__(self, trainer: Trainer, phases: Phases, feeds: Feeds) -> None:
        self.trainer, self.phases, self.feeds = trainer, phases, feeds
        self.parts = [kind(trainer, phases, self.part) for kind in PARTS]
        self._by_kind: dict[type, Any] = {type(part): part for part in self.parts}
        self.point: SafePoint | None = None
        self._marks: Marks | None = None  # None between epochs, where the loaders themselves stand still
        self._recorded: RunState | None = None  # as the run stopped or ended
        self._final: RunState | None = None  # all of it, as training left things
        self._calls = self._all_calls = _Calls.of(self.parts)
        self._steps = 0  # since a round of hooks
        for part in self.parts:
            part.look_first()

    def part(self, kind: type[P]) -> P:
        part: P = self._by_kind[kind]
        return part

    def reach(self, owed: Owed, marks: Marks | None) -> None:
        """The present is a safe point."""
        self._calls, self._steps = self._all_calls, 0
        point = self._reach(owed, marks)
        self._settle_marks()
        self.keep_work(Phase.SAFE if point.inside_epoch else Phase.BETWEEN)

    def reach_by_step(self, marks: Marks) -> None:
        self._reach(Owed.VALIDATION, marks)
        self.keep_work()
        self._steps += 1
        if self._steps.bit_count() == 1:
            self._calls = _Calls.of([part for part in self.parts if part.follows_steps])

    def _reach(self, owed: Owed, marks: Marks | None) -> SafePoint:
        self.point, self._marks = counters.current_point(self.trainer, owed), marks
        for reach in self._calls.reach:
            reach(self.point)
        return self.point

    def keep_work(self, phase: Phase = Phase.SAFE) -> None:
        """What was done since the safe point is complete, and will not be repeated."""
        self.phases.enter(phase)
        self._recorded = None
        for forget in self._calls.forget:
            forget()

    def now_owes(self, owed: Owed) -> None:
        """Part of what the last step owed has been done."""
        if self.phases.now is Phase.SAFE:
            self.point = counters.current_point(self.trainer, owed)

    def begin(self, work: Work) -> None:
        """What follows will be repeated by a resume."""
        if work.hooks:
            self._calls, self._steps = self._all_calls, 0
            self._settle_marks()
            if not self.phases.past_safe_point:
                self.take_changes()
        for keep in self._calls.keep:
            keep(work)
        self.phases.enter(work.phase)

    def _settle_marks(self) -> None:
        """Before anything but reading can change the loaders."""
        for mark in (self._marks or {}).values():
            mark.source()

    def take_changes(self) -> None:
        """Add to the safe point what hooks have asked of the loaders since, which a resume will not ask for again."""
        is_open = (
            self.phases.of_training not in (Phase.STARTING, Phase.ENDING, Phase.STOPPING)
            and self.phases.now not in OVER
        )
        if self._marks and is_open:
            self._marks = self.feeds.with_changes(self._marks, skips=not self.phases.past_safe_point)

    def stop(self) -> None:
        """The run ends inside an epoch. Lightning now validates and ends it, which a resume must not count."""
        if self.phases.now is not Phase.STOPPING:
            self._recorded = self._record()
            self.begin(Work(Phase.STOPPING, ("on_train_epoch_end",)))

    def before_train_end(self) -> None:
        self.part(Averages).keep_live_weights()

    def finish(self, failed: bool) -> None:
        """Training is over. Whatever happens to the model from here on is the user's doing, and stays."""
        if self.point is not None:
            self._settle_marks()
            self.take_changes()
            self._recorded = self._recorded or self._record()  # Lightning's teardown takes with it what this asks
            self._final = None if failed else self._state()
            for part in () if failed else self.parts:
                part.finish()

    def is_untouched(self) -> bool:
        """Whether the model and the DataModule are as training left them."""
        return self.part(Parameters).is_untouched() and self.part(DataModuleState).is_untouched()

    def _record(self) -> RunState:
        assert self.point is not None
        state = RunState(self.point, ranks=self.trainer.world_size)
        for part in self.parts:
            part.record(state)
        return state

    def record_again(self) -> None:
        """After a failure, hooks that it had cut off have run."""
        self._recorded = self._recorded and self._record()

    def _state(self) -> RunState:
        state = replace(self._recorded or self._record(), stopped=self.phases.of_training is Phase.STOPPING)
        problems = [part.save(state) for part in self.parts]
        state.inexact = state.inexact or next(filter(None, problems), None)
        return state

    def state(self) -> RunState:
        """This rank's."""
        self.take_changes()
        state = self._state() if self._final is None else replace(self._final)
        if not self.part(Parameters).is_untouched():
            state.inexact = None
            state.tensors = self.part(UnsavedBuffers).changed()
        if self._marks is None:
            self.feeds.refresh(strict=False)
        self.feeds.save(state, self._marks or self.feeds.marks())
        return state

    def amend(self, checkpoint: State) -> None:
        if self.is_untouched():
            for part in self.parts:
                part.amend(checkpoint)
