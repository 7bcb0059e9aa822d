"""What `self.log(on_epoch=True)` has gathered in this epoch."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lsamplers.core import group
from lsamplers.core.stored import State
from lsamplers.core.tensors import copied_to
from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.patches import Patches
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part, Work, shares_of_this_rank


class _Sum(NamedTuple):
    """Lightning's own sum, or a torchmetrics object's states."""

    options: Any
    states: State

    def saved(self) -> State:
        options = meta = self.options
        if not isinstance(meta, dict):
            options = {
                name: getattr(meta, name) for name in ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch")
            }
            options |= {"metric_attribute": meta.metric_attribute}
            options |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": bool(meta.sync.should)}
            options |= {"rank_zero_only": meta.sync.rank_zero_only, "sync_dist_group": group.ranks_of(meta.sync.group)}
        return {"options": options, "states": copied_to("cpu", self.states)}

    def put_into(self, metric: Any, device: torch.device) -> None:
        for name, value in copied_to(device, self.states).items():
            setattr(metric, name, value)


class _Preloader:
    """Puts a saved sum into its metric when that is next logged, which is when Lightning creates it."""

    def __init__(self, results: Any, waiting: dict[str, _Sum]) -> None:
        self.results, self.waiting = results, waiting

    def __call__(self, key: str, value: Any, batch_size: int) -> None:
        if (saved := self.waiting.pop(key, None)) is not None and saved.options["metric_attribute"] is None:
            saved.put_into(self.results[key], value.device)
        type(self.results).update_metrics(self.results, key, value, batch_size)


def _added_up(state: RunState) -> dict[str, State]:
    """This rank's share. One without any gets empty sums, so that every rank reduces the same values."""
    shares, added = shares_of_this_rank(state, state.sums), {}
    for key, saved in (shares or state.sums)[0].items():
        extreme = {"max": torch.maximum, "min": torch.minimum}.get(saved["options"]["reduce_fx"])
        states = saved["states"] if shares or extreme else {name: 0 * value for name, value in saved["states"].items()}
        for share in (share[key]["states"] for share in shares[1:] if key in share):
            states = {name: (extreme or operator.add)(value, share[name]) for name, value in states.items()}
        added[key] = {**saved, "states": states}
    return added


class Sums(Part):
    def attach(self, patches: Patches) -> None:
        self._results = names.results(self.trainer)
        self._at_point: dict[str, _Sum] = {}
        self._waiting: dict[str, _Sum] = {}  # loaded, and not yet logged again
        self._preloading = patches.enter_context(Patches())

    def keep(self, work: Work) -> None:
        if not self.phases.past_safe_point:  # as late as this, because `on_train_batch_end` logs too
            self._at_point = self._now()

    def _now(self) -> dict[str, _Sum]:
        return dict(self._live()) | self._waiting if self._results or self._waiting else {}

    def _live(self) -> Iterator[tuple[str, _Sum]]:
        for key, metric in self._results.items():
            if (metric.meta.on_epoch or not metric.is_tensor) and not metric.has_reset:  # an object is due a reset
                # Lightning replaces its tensors and never changes them. A torchmetrics object is a part of its own.
                own = names.metric_defaults(metric) if metric.is_tensor else ()
                yield key, _Sum(metric.meta, {name: getattr(metric, name) for name in own})

    def record(self, state: RunState) -> None:
        sums = self._at_point if self.phases.past_safe_point else self._now()
        state.sums = [{key: each.saved() for key, each in sums.items()} if state.point.inside_epoch else {}]

    def rewind(self, loaded: Loaded) -> None:
        if batches := loaded.state.point.batch:  # or Lightning would clear a hook's sums, as in an epoch's first
            names.is_first_batch.set(self.trainer, batches == 1)
        if not loaded.state.sums:
            return
        self._results.reset()  # what on_train_epoch_start has just logged is in the saved sums too
        modules = dict(self.module.named_modules())
        for key, saved in _added_up(loaded.state).items():
            if (attribute := saved["options"]["metric_attribute"]) is None or attribute in modules:
                self._waiting[key] = _Sum(**saved)
            if attribute in modules:
                self._waiting[key].put_into(modules[attribute], modules[attribute].device)
        self._preloading.replace(self._results, "update_metrics", _Preloader(self._results, self._waiting))

    @contextmanager
    def all_logged(self) -> Iterator[None]:
        """For an epoch's end, create the metrics that were not logged again after a resume."""
        self._preloading.close()
        results, strategy, waiting, self._waiting = self._results, self.trainer.strategy, self._waiting, {}
        for key, saved in waiting.items():
            attribute, nothing = saved.options["metric_attribute"], torch.zeros((), device=strategy.root_device)
            results.pop(key, None)
            value: Any = nothing if attribute is None else self.module.get_submodule(attribute)
            options = saved.options | {"sync_dist_group": group.of_ranks(saved.options.get("sync_dist_group"))}
            results.log(value=value, batch_size=1, sync_dist_fn=strategy.reduce, **options)
            if attribute is None:
                saved.put_into(results[key], strategy.root_device)
        yield
        for key in waiting:
            del results[key]
