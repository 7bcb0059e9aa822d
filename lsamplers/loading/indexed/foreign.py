"""Reading a map-style dataset in the order of a sampler that is not ours, drawn no earlier than DataLoader would."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Sampler

from lsamplers.core import group
from lsamplers.core.objects import attributes_of
from lsamplers.core.stored import State, compact
from lsamplers.loading.indexed.source import IndexedSource
from lsamplers.loading.source import Source
from lsamplers.samplers.drawing import Pass, check_of, warn_of_replay
from lsamplers.samplers.families.wrapped import WrappedSampler

S = TypeVar("S", bound="ForeignSource")
_REPLAYED_AT_ONCE = 4096


class ShuffledInside(Sampler[int]):
    """Stands where Lightning's DDP sampler would, for a SequentialSampler inside the user's batch sampler."""

    def __init__(self, sequential: Any) -> None:
        self.data_source, self.shuffles = sequential.data_source, True

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(len(self), device="cpu").tolist() if self.shuffles else range(len(self)))


class ForeignSource(IndexedSource):
    """A finished list, and an order that the ranks share out, are drawn whole. Any other is drawn batch by batch."""

    sampler: WrappedSampler
    _pass: Pass | None = None  # while an order is drawn batch by batch
    _check = 0  # that pass's, at the cursor
    _expected: tuple[int, int] | None = None  # a position up to which the saved run had drawn ahead, and its check

    def take_place(self, in_trainer: tuple[int, int] | None) -> None:
        super().take_place(in_trainer)
        self.sampler.takes_keys, self.sampler.may_draw_lazily = True, self.batches.world_size == 1

    @property
    def resumes(self) -> str:  # type: ignore[override]
        return "by position" if self.sampler.is_drawn() else "by replaying its indices"

    def length(self) -> int | None:
        unknown = self.sampler.may_draw_lazily and self.sampler.declared_length() is None
        return None if unknown else super().length()

    def announce(self, epoch: int) -> None:
        super().announce(epoch)
        self.sampler.foreign.attributes.follow_all_changes()
        if self.position.epoch < epoch and not self.position.cursor:  # a resume has yet to load its position
            return
        self.sampler.foreign.announce(self.position.epoch, self.sampler.pass_key())

    def users_objects(self) -> list[Any]:
        return [self.sampler.sampler]

    def agree_early(self, name: str) -> bool:
        return False

    def _draw(self, shared: bool) -> None:
        sampler = self.sampler
        if shared:
            sampler.draw = group.from_first(sampler.drawn())
        elif not sampler.may_draw_lazily:
            sampler.drawn()
        elif not sampler.is_drawn() and not self._is_in_pass():
            self._begin()

    def _is_in_pass(self) -> bool:
        current = self._pass
        return (
            current is not None and current.key == self.sampler.pass_key() and current.released <= self.position.cursor
        )

    def _begin(self) -> None:
        sampler, replay = self.sampler, self.sampler.pending_replay()
        with sampler.foreign.attributes.watching():
            started, is_finished = sampler.begin_pass()
        self._pass, self._check, self._expected = None, 0, None
        if is_finished:
            sampler.draw_whole(lambda: started)
            return
        sampler.foreign.attributes.follow_all_changes()
        self._pass, sampler.replay = started, None
        if replay is not None and replay.get("known") is not None:
            started.known = replay["known"].tolist()
        self._replay_to(self.position.cursor)
        if replay is not None and replay["items"] == self.position.cursor:
            self._check_replay(replay)

    def _replay_to(self, cursor: int) -> int:
        """Returns where the pass stands, which is earlier if it has ended. No sample is read."""
        current = self._pass
        assert current is not None
        while current.released < cursor:
            if not (items := current.take(current.released, min(_REPLAYED_AT_ONCE, cursor - current.released))):
                break
            current.release(current.released + len(items))
        self._check = current.check
        return current.released

    def _check_replay(self, replay: Mapping[str, Any]) -> None:
        if self._check != replay["check"] and replay.get("own") is None:
            warn_of_replay(self.sampler.sampler)
        elif replay.get("ahead"):
            self._expected = replay["items"] + replay["ahead"][0], replay["ahead"][1]
        # What the sampler has been told meanwhile. Its attributes are of no use if it had been drawn further.
        attributes = {} if replay.get("ahead") else replay["after"]["attributes"]
        self.sampler.foreign.load({"own": replay.get("own"), "attributes": attributes, "unsaved": None})

    # Reading

    def read(self) -> Iterator[Any]:
        self._draw(shared=False)
        for batch in super().read():
            if self._pass is not None and not self.sampler.is_drawn():
                self._replay_to(self.position.cursor)
            yield batch

    def _is_lazy(self) -> bool:
        return not self.sampler.is_drawn()

    def _can_be_gathered(self) -> bool:
        # A foreign order may hold negative indices, which only the dataset itself understands.
        draw = self.sampler.draw
        return not self._is_lazy() and draw is not None and draw.keys is None and draw.indices.min(initial=0) >= 0

    def _requests(self) -> Iterator[tuple[int, Any]]:
        self._draw(shared=False)
        if self._is_lazy():
            return self._lazy_requests()
        keys = self.sampler.drawn().keys
        return ((cursor, [keys[at] for at in rows] if keys else rows) for cursor, rows in super()._requests())

    def _lazy_requests(self) -> Iterator[tuple[int, Any]]:
        current, cursor, width = self._pass, self.position.cursor, self._width()
        assert current is not None
        self._replay_to(cursor)
        while items := current.take(cursor, width):
            cursor += len(items)
            if self._expected is not None and cursor >= self._expected[0]:
                (end, check), self._expected = self._expected, None
                if check_of(list(islice(current.ahead, max(0, end - current.released))), current.check) != check:
                    warn_of_replay(self.sampler.sampler)
            if len(items) < width and self.batches.drop_last:
                return
            yield cursor, items[0] if self.sampler.yields_batches else items

    def _width(self) -> int:
        return 1 if self.sampler.yields_batches else self.batch_size or 1

    def _has_batches_left(self) -> bool:
        return self._is_lazy() or super()._has_batches_left()

    def _can_be_witnessed(self) -> bool:
        # A lazy sampler may have told the dataset how to read that batch, and keys cannot be stored.
        return not self._is_lazy() and self.sampler.drawn().keys is None

    def batches_done(self) -> int:
        return -(-self.position.cursor // self._width()) if self.length() is None else super().batches_done()

    def skip(self, batches: int) -> int:
        self._draw(shared=False)
        if not self._is_lazy():
            return super().skip(batches)
        start = self.position.cursor
        self.position.move_to(self.position.epoch, self._replay_to(start + batches * self._width()))
        return -((start - self.position.cursor) // self._width())

    def indices_at(self, epoch: int, batch: int) -> list[int]:
        self._draw(shared=False)
        if epoch != self.position.epoch or self._is_lazy() or self.sampler.drawn().keys is not None:
            raise ValueError(
                f"Batch {batch} of epoch {epoch} cannot be computed: a wrapped sampler's order is kept only for its "
                f"present epoch, {self.position.epoch}, and only if that is a finished list of integers."
            )
        return super().indices_at(epoch, batch)

    def look(self) -> Iterator[Any]:
        twin = self.mark()
        twin._pass = twin.sampler.replay = None
        return IndexedSource.look(twin)

    # Saving

    bookmark = Source.bookmark  # reading changes more here than the position

    def mark(self: S) -> S:
        twin = super().mark()
        if self.position.is_lent and not self.position.is_open:
            twin.sampler.foreign_then = self.sampler.foreign.save()  # before the epoch's first hooks
        return twin

    def take_changes(self: S, live: S) -> None:
        super().take_changes(live)
        self.sampler.foreign_then = live.sampler.foreign.save()
        self.sampler.replay = self._replay() or self.sampler.replay

    def _replay(self) -> State | None:
        """How to come back to this mark, whose pass may have been drawn further since."""
        current, cursor = self._pass, self.position.cursor
        if current is None or current.key != self.sampler.pass_key() or not self._is_lazy():
            return None
        drawn = current.released + len(current.ahead)
        own = current.own_states.get(cursor) if drawn > cursor else self.sampler.foreign.own_state()
        ahead = [drawn - cursor, check_of(list(current.ahead), current.check)] if drawn > cursor else None
        known = None if current.known is None else compact(np.array(current.known))
        place = {"key": current.key, "began": current.began, "items": cursor, "check": self._check}
        return {**place, "own": own, "ahead": ahead, "known": known}

    def _describe(self) -> State:
        twin = self.mark()
        twin.sampler.replay = self.sampler.pending_replay() or self._replay()
        twin.sampler.foreign_then = self.sampler.foreign_then
        return {**IndexedSource._describe(twin), "shuffled_inside": getattr(self._inside(), "shuffles", None)}

    def _inside(self) -> ShuffledInside | None:
        return inner if type(inner := attributes_of(self.sampler.sampler).get("sampler")) is ShuffledInside else None

    def _keep_order_inside(self, state: Mapping[str, Any]) -> None:
        """A run that was stored in format 1 goes on unshuffled."""
        if (inside := self._inside()) is not None:
            inside.shuffles = state.get("shuffled_inside", False) is not False

    def _load(self, state: Mapping[str, Any]) -> None:
        if self.position.is_lent:
            self.sampler.foreign.attributes.follow_all_changes()
        self._keep_order_inside(state)
        super()._load(state)
        self._pass = None

    def _take_over(self, state: Mapping[str, Any]) -> None:
        self.sampler.outlives_reloads = self.outlives_reloads
        self._keep_order_inside(state)
        super()._take_over(state)
