"""Any other sampler or batch sampler, made resumable by storing its epoch."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from lsamplers.core.errors import MAX_SIZE, RESTART, StateMismatchError, length_of
from lsamplers.core.permutation import Indices
from lsamplers.core.stored import State, compact
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import DatasetView, as_array
from lsamplers.samplers.drawing import Foreign, Pass, check_of, warn_of_replay
from lsamplers.samplers.families.wrapped_format_1 import upgraded
from lsamplers.samplers.order import Items

_LONGEST_EPOCH = 200_000_000


@dataclass(frozen=True)
class Draw:
    """A whole epoch."""

    key: int
    indices: Indices
    cuts: Indices | None  # where each batch starts, and the last one ends
    keys: list[Any] | None = None  # what the indices stand for, where the sampler yields no integers
    replay: State | None = None  # how to draw those again

    def __len__(self) -> int:
        return len(self.indices) if self.cuts is None else len(self.cuts) - 1


class WrappedSampler(ResumableSampler):
    """Draws each epoch of `sampler` once, under seeded global generators, and keeps it in the state.

    That makes the rest of the epoch exact whatever the order came from, at a few bytes per index. Later epochs are
    exact if they follow from the global generators, `set_epoch`, and the plain data that drawing changes.
    """

    def __init__(self, sampler: Iterable[Any], *, seed: int | None = None) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, str | Iterator):
            raise ValueError(
                f"sampler must give its indices anew for every epoch, but is a {type(sampler).__name__}. "
                "Pass a sampler or a list."
            )
        self.sampler, self.foreign = sampler, Foreign(sampler)
        self.takes_keys = self.may_draw_lazily = self.outlives_reloads = False  # a loader says so
        self.draw: Draw | None = None
        self.replay: State | None = None  # how to draw this epoch again, and the checksum of its first items
        self.foreign_then: State | None = None  # for a copy that stands still
        self._batched: bool | None = None
        super().__init__(seed=seed)

    @property
    def yields_batches(self) -> bool:  # type: ignore[override]
        if self._batched is None:
            self.drawn()
        return bool(self._batched)

    def expect_batches(self, batched: bool) -> None:
        """Say what the sampler yields, which spares drawing an epoch to find out."""
        if self._batched is None:
            self._batched = batched

    @property
    def batch_size(self) -> int | None:
        return getattr(self.sampler, "batch_size", None) if self._batched else None

    def settings(self) -> State:
        own = getattr(self.sampler, "batch_size", None)
        return {"sampler": type(self.sampler).__name__, "batch_size": own if isinstance(own, int) else None}

    def __len__(self) -> int:
        # An order may depend on the model, so it is not drawn early just to be counted.
        if self.is_drawn() or ((declared := self.declared_length()) is None and not self.may_draw_lazily):
            return len(self.drawn())
        return MAX_SIZE if declared is None else max(declared, self.cursor)

    def meet_dataset(self, dataset: DatasetView, changed: bool) -> None:
        if changed and not self.cursor:
            self.draw = None

    def reset(self, new_size: int | Sized | None = None, **columns: Any) -> None:
        if new_size is not None and new_size != (self.size if self._dataset is None else len(self._dataset)):
            raise ValueError(
                f"new_size is {new_size}, but a wrapped sampler chooses its own samples. Change it instead."
            )
        super().reset(None, **columns)

    def indices_per_position(self) -> int:
        self.drawn()  # the order is about to be read, and its length may be other than was declared
        return super().indices_per_position()

    def order(self, epoch: int, positions: Indices) -> Items:
        if epoch != self.epoch:
            raise ValueError(f"A wrapped sampler's order is known for its present epoch {self.epoch}, not for {epoch}.")
        draw = self.drawn()
        if draw.cuts is None:
            return draw.indices[positions]
        return [
            draw.indices[start:end] for start, end in zip(draw.cuts[positions], draw.cuts[positions + 1], strict=True)
        ]

    # Saving

    def order_check(self) -> None:
        return None

    def extra_state(self) -> State:
        draw = self.draw if self.is_drawn() else None
        stored = draw if draw is not None and draw.keys is None else None
        return {
            "indices": None if stored is None else compact(stored.indices),
            "cuts": None if stored is None or stored.cuts is None else compact(stored.cuts),
            "replay": self.pending_replay() if draw is None else draw.replay,
            "foreign": self.foreign_then or self.foreign.save(),
        }

    def load_extra_state(self, extra: State) -> None:
        self.draw, self.replay, self._to_restore = None, None, extra["foreign"]
        if (replay := extra.get("replay")) is not None:
            self.replay, self._to_restore = {"after": extra["foreign"], **replay}, replay["began"]
        if extra["indices"] is not None:
            indices, cuts = (None if t is None else t.cpu().long().numpy() for t in (extra["indices"], extra["cuts"]))
            assert indices is not None
            if self._batched not in (None, cuts is not None):
                raise StateMismatchError(
                    f"Only one of the saved and the present sampler yields batches. Restore it, {RESTART}"
                )
            self.draw, self._batched = Draw(self.pass_key(), indices.copy(), cuts), cuts is not None

    def carry_on(self, extra: State) -> None:
        self.draw, self.replay, self._to_restore = None, None, extra["foreign"]

    def commit(self, restarted: bool) -> None:
        # The wrapped sampler is shared with the trial copy, so it is only touched once the state is known to fit.
        if (saved := vars(self).pop("_to_restore", None)) is not None:
            saved = upgraded(saved, self.sampler)
            # After a restart it may have been built anew on purpose, so only its declared state is carried over.
            self.foreign.load(
                {**saved, "attributes": {}, "unsaved": None} if restarted and not self.outlives_reloads else saved
            )

    # Drawing

    def pass_key(self) -> int:
        return self.key(self.epoch, "draw")

    def is_drawn(self) -> bool:
        return self.draw is not None and self.draw.key == self.pass_key()

    def pending_replay(self) -> State | None:
        return self.replay if self.replay is not None and self.replay["key"] == self.pass_key() else None

    def declared_length(self) -> int | None:
        with suppress(OverflowError):
            declared = length_of(self.sampler)
            return declared if declared is None or declared < MAX_SIZE else None
        return None

    def begin_pass(self) -> tuple[Pass, bool]:
        """From where a loaded state's pass began, if it must be replayed. Also whether it is a finished list."""
        started = self.foreign.begin(self.epoch, self.pass_key())
        if (replay := self.pending_replay()) is not None:
            self.foreign.load(replay["began"])
        return started, started.start(replayable=self.takes_keys)

    def drawn(self) -> Draw:
        if self.draw is None or not self.is_drawn():
            self.draw_whole(lambda: self.begin_pass()[0])
        assert self.draw is not None
        return self.draw

    def draw_whole(self, begin: Callable[[], Pass]) -> None:
        replay = self.pending_replay()
        with self.foreign.attributes.watching():
            started = begin()
            # A sampler that saves its own position comes back at its end, and first gives the empty rest of that epoch.
            items = self._drain(started) or self._drain(started := self.begin_pass()[0])
        if replay is not None and replay.get("known") is not None:
            items[: len(replay["known"])] = replay["known"].tolist()
        if replay is not None and check_of(items[: replay["items"]]) != replay["check"]:
            warn_of_replay(self.sampler)
        if replay is not None and replay["items"] == len(items):
            self.foreign.load(replay["after"])  # with what hooks had changed since the draw
        self.draw, self.replay = self._as_draw(items, started), None
        self._batched = self.draw.cuts is not None

    def _drain(self, started: Pass) -> list[Any]:
        declared = self.declared_length()
        if declared is not None and declared > _LONGEST_EPOCH:
            raise self._endless(_LONGEST_EPOCH)
        items = started.draw(1)
        width = max(1, length_of(items[0]) or 1) if items else 1
        size = self.size if self.size is not None and self.size < MAX_SIZE else 0
        most = 2 * declared + 1000 if declared is not None else (10 * size + 1_000_000) // width
        items += started.draw(most)
        if len(items) > most:
            raise self._endless(most)
        return items

    def _as_draw(self, items: list[Any], started: Pass) -> Draw:
        batched = bool(items) and length_of(items[0]) is not None if self._batched is None else self._batched
        items = [each if hasattr(each, "__len__") else list(each) for each in items] if batched else items
        cuts = np.cumsum([0, *map(len, items)], dtype=np.int64) if batched else None
        count = len(items) if cuts is None else int(cuts[-1])
        if (indices := _as_indices(items, batched, count)) is not None:
            return Draw(started.key, indices, cuts)
        if not self.takes_keys:
            raise ValueError(
                f"{type(self.sampler).__name__} must yield integers or lists of them, but gave {items[0]!r:.60}. "
                "Give it to a loader unwrapped, which takes keys of any type."
            )
        replay = {"key": started.key, "began": started.began, "items": len(items), "check": check_of(items)}
        keys = [key for batch in items for key in batch] if batched else items
        return Draw(started.key, np.arange(count), cuts, keys, replay)

    def _endless(self, most: int) -> ValueError:
        return ValueError(
            f"{type(self.sampler).__name__} seems endless: its epoch has more than {most:,} items, so it cannot be "
            "drawn whole to be stored or shared out. Give it an end and a true __len__, or let it split by rank itself."
        )


def _as_indices(items: list[Any], batched: bool, count: int) -> Indices | None:
    """None unless there are exactly that many integers."""
    with suppress(ValueError, TypeError):  # keys of many shapes
        parts = [as_array(batch) for batch in items if len(batch)] if batched else [as_array(items)]
        if not count or all(part.ndim == 1 and part.dtype.kind in "iu" for part in parts):
            return np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64, casting="unsafe")
    return None
