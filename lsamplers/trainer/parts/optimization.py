"""Optimizers and schedulers, as they were before a round of hooks."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from lsamplers.core.stored import State, digest
from lsamplers.core.tensors import copied, copied_to, sample_of
from lsamplers.trainer.adapter.package import shards_optimizers
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part, Work
from lsamplers.trainer.parts.model.parameters import is_worth_copying


@contextmanager
def without_empty_steps(optimizers: list[Optimizer]) -> Iterator[list[int]]:
    """To save a sharded optimizer that has no state yet, torch makes it take a step. Lists and clears those."""
    empty = [number for number, each in enumerate(optimizers) if not getattr(each, "state", True)]
    stepped: list[int] = []
    yield stepped
    stepped += [number for number in empty if optimizers[number].state]
    _clear(optimizers, stepped)


def _clear(optimizers: list[Optimizer], numbers: list[int]) -> None:
    for number, optimizer in enumerate(optimizers):
        if number in numbers:
            optimizer.state.clear()


class Optimization(Part):
    follows_steps = False
    _schedules: tuple[list[State], list[list[State]]] | None = None  # the schedulers, and each optimizer's groups
    _optimizers: list[State] | None = None
    _sample: str | None = None  # of their states, where those are not copied

    def keep(self, work: Work) -> None:
        if not work.hooks:
            return
        optimizers = self.trainer.optimizers
        if self._schedules is None:
            schedulers = [copied(config.scheduler.state_dict()) for config in self.trainer.lr_scheduler_configs]
            self._schedules = schedulers, [list(map(_settings, each.param_groups)) for each in optimizers]
        is_local = not shards_optimizers(self.trainer)
        if self._optimizers is None and is_local and work.is_sure_to_be_undone and is_worth_copying(self.trainer, work):
            self._optimizers = [copied_to("cpu", each.state_dict()) for each in optimizers]
        elif self._optimizers is None and work.is_sure_to_be_undone:
            self._sample = self._sample or self._sample_states()

    def kept_state(self, scheduler: object) -> State | None:
        pairs = zip(self.trainer.lr_scheduler_configs, self._schedules[0] if self._schedules else (), strict=False)
        return next((state for config, state in pairs if config.scheduler is scheduler), None)

    def _sample_states(self) -> str:
        states = (state for optimizer in self.trainer.optimizers for state in getattr(optimizer, "state", {}).values())
        return sample_of(value for state in states if isinstance(state, dict) for value in state.values())

    def _problem(self) -> str | None:
        is_lost = self._sample is not None and self._sample != self._sample_states()
        return (
            "a hook that a resume repeats had changed the state of an optimizer too large to copy" if is_lost else None
        )

    def save(self, state: RunState) -> str | None:
        return self._problem()

    def forget(self) -> None:
        self._schedules = self._optimizers = self._sample = None

    def finish(self) -> None:
        if self._optimizers and digest(self._optimizers) == digest(
            [each.state_dict() for each in self.trainer.optimizers]
        ):
            self._optimizers = None

    def amend(self, checkpoint: State) -> None:
        if self._optimizers:
            checkpoint["optimizer_states"] = self._optimizers
        if self._schedules is not None:
            checkpoint["lr_schedulers"][: len(self._schedules[0])] = self._schedules[0]
            self._put_groups_back([state.get("param_groups", []) for state in checkpoint.get("optimizer_states", [])])

    def load(self, loaded: Loaded) -> None:
        _clear(self.trainer.optimizers, loaded.state.unbegun_optimizers)

    def rewind(self, loaded: Loaded) -> str | None:
        for optimizer, state in zip(self.trainer.optimizers, self._optimizers or (), strict=False):
            if _sizes(optimizer.param_groups) == _sizes(state["param_groups"]):
                optimizer.load_state_dict(state)
        self.put_schedules_back()
        return self._problem()

    def put_schedules_back(self) -> None:
        if self._schedules is not None:
            for config, state in zip(self.trainer.lr_scheduler_configs, self._schedules[0], strict=False):
                config.scheduler.load_state_dict(state)
            self._put_groups_back([optimizer.param_groups for optimizer in self.trainer.optimizers])

    def _put_groups_back(self, optimizers: list[list[State]]) -> None:
        for groups, kept_groups in zip(optimizers, self._schedules[1] if self._schedules else (), strict=False):
            for group, kept in zip(groups, kept_groups, strict=False):
                group.update(kept)


def _settings(group: State) -> State:
    return {key: copied(value) for key, value in group.items() if key != "params"}


def _sizes(groups: list[State]) -> list[int]:
    return [len(group["params"]) for group in groups]
