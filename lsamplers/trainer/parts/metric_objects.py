"""The states of torchmetrics objects, logged or computed by hand. Each rank has its own."""

from copy import copy
from typing import Any

import torch

from lsamplers.core.objects import walk
from lsamplers.core.stored import State
from lsamplers.core.tensors import copied_to
from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import is_a
from lsamplers.trainer.checkpoint import Owed, RunState
from lsamplers.trainer.parts.base import DATA, LateLoaded, Work, shares_of_this_rank

_COUNT = names.metric_updates.path
_KINDS = ("Metric", "MetricCollection", "MetricTracker")
_UNREGISTERED = {"Running": ("_num_vals_seen",), "MinMaxMetric": ("min_val", "max_val")}  # these count no updates
_NOT_SEARCHED = DATA | set(_KINDS)


class MetricObjects(LateLoaded[list[dict[str, State]]]):
    _holds_copies = _hooks_ran = False

    def attach(self, patches: object) -> None:
        self._kept: dict[str, State] = {}
        self._search()

    def _search(self) -> None:
        held = ((name, slot) for name, owner in self.owners() for slot in walk(owner, _NOT_SEARCHED, leaves=False))
        roots = {"model": self.module} | {name + at.path: at.value for name, at in held if is_a(at.value, *_KINDS)}
        seen: set[torch.nn.Module] = set()
        layers = {path: layer for name, root in roots.items() for path, layer in root.named_modules(seen, name)}
        self._metrics = {path: layer for path, layer in layers.items() if is_a(layer, "Metric")}
        self._unregistered = {path: _unregistered(metric) for path, metric in self._metrics.items()}
        trackers: dict[str, Any] = {path: layer for path, layer in layers.items() if is_a(layer, "MetricTracker")}
        self._trackers = {path: (each, each.n_steps) for path, each in trackers.items()}
        self._collections: list[Any] = [layer for layer in layers.values() if is_a(layer, "MetricCollection")]

    def _states(self, reusable: dict[str, State]) -> dict[str, State]:
        if any(each.n_steps != steps for each, steps in self._trackers.values()):
            self._search()
        for collection in self._collections:
            collection.values(copy_state=False)  # it updates one of each group, and shares that one's states on demand
        states: dict[str, State] = {path: {"n_steps": steps} for path, (_, steps) in self._trackers.items()}
        for path, metric in self._metrics.items():
            if (count := names.metric_updates(metric)) > 1 and reusable.get(path, {}).get(_COUNT) == count:
                states[path] = reusable[path]
            elif count or self._unregistered[path]:
                states[path] = _copy(metric, self._unregistered[path])
        return states

    @property
    def follows_steps(self) -> bool:
        return bool(self._metrics)

    def keep(self, work: Work) -> None:
        if work.hooks:
            self._search()
            self._hooks_ran = True
        super().keep(work)
        if not self._holds_copies and self._metrics:
            self._kept = self._states({} if work.hooks else self._kept)
            self._holds_copies = True

    def forget(self) -> None:
        if self._hooks_ran:  # they may have made metrics, or by a reset brought a count back to what it was
            self._search()
            self._kept = {}
        self._holds_copies = self._hooks_ran = False

    def record(self, state: RunState) -> None:
        state.metric_objects = [copied_to("cpu", self._kept if self._holds_copies else self._states({}))]
        # Lightning resets the logged ones only after the checkpoints at the end of a validation or an epoch.
        validation = names.evaluation_results(self.trainer.fit_loop.epoch_loop.val_loop)
        due = [] if self._holds_copies else [each for each in validation.values() if not each.has_reset]
        due += names.results(self.trainer).values() if state.point.owed is Owed.EPOCH_PLATEAU else ()
        logged = {id(each.value) for each in due if not each.is_tensor}
        state.owed_resets = [path for path, metric in self._metrics.items() if id(metric) in logged]

    def _select(self, state: RunState) -> list[dict[str, State]]:
        self._owed_resets = state.owed_resets
        return shares_of_this_rank(state, state.metric_objects)

    def _put(self, saved: list[dict[str, State]]) -> None:
        self._search()
        for path in self._trackers.keys() & saved[0].keys():
            _set_steps(self._trackers[path][0], saved[0][path]["n_steps"])
            self._search()
        # Outer ones come first, because a wrapper's reset reaches what it wraps.
        for path, metric in self._metrics.items():
            shares = [copied_to(metric.device, share[path]) for share in saved if path in share]
            if shares and shares[0].keys() == {_COUNT, *names.metric_defaults(metric), *self._unregistered[path]}:
                metric.reset()
                for name, value in shares[0].items():
                    setattr(metric, name, value)
                merges = hasattr(metric, "merge_state") and not (metric.full_state_update or self._unregistered[path])
                for share in shares[1:] if merges else ():
                    metric.merge_state(share)
        for path in self._metrics.keys() & self._owed_resets:
            self._metrics[path].reset()


def _unregistered(metric: Any) -> list[str]:
    return [name for kind, held in _UNREGISTERED.items() if is_a(metric, kind) for name in held if name in vars(metric)]


def _set_steps(tracker: Any, steps: int) -> None:
    while tracker.n_steps < steps:
        tracker.increment()
    while tracker.n_steps > steps:  # a start hook that runs again has added one
        tracker._modules.popitem()


def _copy(metric: Any, unregistered: list[str]) -> State:
    states = {name: getattr(metric, name) for name in (*names.metric_defaults(metric), *unregistered, _COUNT)}
    return {
        name: each.detach().clone() if isinstance(each, torch.Tensor) else copy(each) for name, each in states.items()
    }
