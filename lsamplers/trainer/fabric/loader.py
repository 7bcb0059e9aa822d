"""A loader in a loop under Fabric."""

import warnings
from collections.abc import Iterator
from typing import Any

from lsamplers.core import cycling, group
from lsamplers.core.errors import warn_not_exact
from lsamplers.core.stored import State
from lsamplers.loading import side_by_side
from lsamplers.loading.loop import Loop
from lsamplers.loading.state import by_data_rank
from lsamplers.trainer.fabric import buckets
from lsamplers.trainer.fabric.sampler import injected_sampler

_CONTINUES = (
    "This loop goes on where the last one was left, while Fabric's own loader would start over. Call "
    "loader.set_epoch(loader.epoch + 1) to start over, or use fabric.setup_dataloaders for evaluation data."
)
_EMPTY = (
    "The checkpoint is from the last batch of epoch {}, so this loop is empty. If your loop counts it as the next "
    "epoch, that one is lost. Call loader.set_epoch(epoch) before each loop, or loop while loader.epoch < epochs."
)
_LOOK_AFTER_LOAD = (
    "the first loop after the load was left at its first batch, which counts as trained on",
    "If that was only a look, take it before fabric.load",
)


class FabricLoader:
    """Iterates like a `ResumableLoader`, and moves each batch to Fabric's device."""

    def __init__(self, fabric: Any, loop: Loop, shown: Any, move_to_device: bool) -> None:
        self._loop, self._shown, self._strategy = loop, shown, fabric.strategy
        self._move = fabric.to_device if move_to_device else lambda batch: batch
        self._is_unread = True  # since it was built or loaded
        self._left_at: tuple[int, int] | None = None  # the position, if the last loop did not end
        self._only_looked = False  # the first loop since then is at its first batch, which no checkpoint counts
        self._is_loaded = False
        self._epoch_is_agreed = True  # the user has asked for it or set it since the load
        self.device = fabric.device if move_to_device else None

    @property
    def sampler(self) -> Any:
        injected = injected_sampler(self._loop, self._advance_to)
        return self._shown.sampler if injected is None else injected

    @property
    def batches_done(self) -> int:
        return 0 if self._starts_over() else self._loop.batches_done

    def _starts_over(self) -> bool:
        """As Fabric's loader does after a look."""
        return self._only_looked and not self._is_loaded and self._left_at == self._position()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._epoch_is_agreed |= name in ("epoch", "set_epoch")
        return getattr(self._loop if hasattr(Loop, name) else self._shown, name)

    def _advance_to(self, epoch: int) -> None:
        """Fabric overrides what its sampler is told, so a count that begins anew must not undo a load."""
        self._epoch_is_agreed = True
        if epoch > self._loop.source.position.epoch:
            self.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loop)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self._loop.watched(self._batches())

    def _batches(self) -> Iterator[Any]:
        self._begin_loop()
        for batch in self._loop.rest_of_epoch():
            self._left_at = self._position()
            yield self._move(batch)
            self._only_looked = False
        self._left_at = None

    def _begin_loop(self) -> None:
        source, was_left = self._loop.source, self._left_at == self._position()
        if self._starts_over():
            self._loop.start_over()
        elif was_left and self._only_looked:
            warn_not_exact(*_LOOK_AFTER_LOAD)
        elif was_left and source.batches_done() != source.length():
            warnings.warn(_CONTINUES, stacklevel=3)
        elif not self._epoch_is_agreed:
            side_by_side.catch_up(source)
            if source.batches_done() == source.length() and not (source.rank or cycling.reader_starts_over()):
                warnings.warn(_EMPTY.format(source.position.epoch), stacklevel=3)
        self._only_looked, self._is_unread, self._epoch_is_agreed = self._is_unread, False, True

    def _position(self) -> tuple[int, int]:
        return self._loop.source.position.epoch, self._loop.source.position.cursor

    def state_of_all_ranks(self) -> State:
        if group.largest(self._is_unread) and self._starts_over():  # only some ranks have looked
            self._loop.start_over()
            self._is_unread, self._left_at = True, None
        state, self._only_looked = self._loop.shared_state(), False
        is_own = state["rank"] is not None and state["world_size"] > 1
        return {"per_rank": by_data_rank(group.gather(state))} if is_own else state

    def load_state_of_all_ranks(self, saved: Any) -> None:
        states = states_in(saved)
        own = (state for state in states[1:] if isinstance(state, dict) and state.get("rank") == self._loop.rank)
        self._loop.load_state_dict(next(own, states[0]))
        self._is_loaded, self._is_unread, self._left_at, self._epoch_is_agreed = True, True, None, False

    def load_state_dict(self, state: Any) -> None:
        """By hand, where `fabric.load` has not seen the models."""
        self.load_state_of_all_ranks(state)
        if buckets.order_matters_under(self._strategy) and had_trained_on_these_ranks(state):
            buckets.warn_of_lost_order("Pass the state, with the model and the loader in it, to fabric.load")


def states_in(saved: Any) -> list[Any]:
    """Each rank's, or the one that they share."""
    states = saved["per_rank"] if isinstance(saved, dict) and saved.keys() == {"per_rank"} else None
    return states if isinstance(states, list) and states else [saved]


def had_trained_on_these_ranks(saved: Any) -> bool:
    """On another number of them the sums differ anyway."""
    first = states_in(saved)[0]
    return bool(first and (first.get("epoch") or first["batch"]) and first["world_size"] == group.process_count())
