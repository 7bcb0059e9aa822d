"""Any other sampler or batch sampler, made resumable by storing its epoch."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from lsamplers.core.errors import RESTART, StateMismatchError, length_of
from lsamplers.core.permutation import Indices
from lsamplers.core.seeds import seeded
from lsamplers.core.stored import State
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import DatasetView, as_array
from lsamplers.samplers.families.foreign_state import ForeignState
from lsamplers.samplers.order import Items

_LONGEST_EPOCH = 200_000_000
_UNMANAGED = "or name the loader in unmanaged_loaders"


@dataclass(frozen=True)
class _Draw:
    seed: int
    epoch: int
    indices: Indices
    cuts: Indices | None  # where each batch starts, and the last one ends

    def __len__(self) -> int:
        return len(self.indices) if self.cuts is None else len(self.cuts) - 1


class WrappedSampler(ResumableSampler):
    """Draws each epoch of `sampler` once, under seeded global generators, and keeps it in the state.

    That makes the rest of the epoch exact whatever the order came from, at a few bytes per index. Later epochs are
    exact if they follow from the global generators, `set_epoch`, and what `ForeignState` saves.
    """

    def __init__(self, sampler: Iterable[Any], *, seed: int | None = None) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, str | dict | Iterator):
            raise ValueError(
                f"sampler must give its indices anew for every epoch, but is a {type(sampler).__name__}. "
                f"Pass a sampler or a list, {_UNMANAGED}."
            )
        self.sampler, self._foreign = sampler, ForeignState(sampler)
        self._draw: _Draw | None = None
        self._batched: bool | None = None
        super().__init__(seed=seed)

    @property
    def yields_batches(self) -> bool:  # type: ignore[override]
        if self._batched is None:
            self._drawn()
        return bool(self._batched)

    def expect_batches(self, batched: bool) -> None:
        """Say what the sampler yields, which spares drawing an epoch to find out."""
        if self._batched is None:
            self._batched = batched

    @property
    def batch_size(self) -> int | None:
        return getattr(self.sampler, "batch_size", None) if self._batched else None

    def settings(self) -> State:
        return {"sampler": type(self.sampler).__name__, "batch_size": getattr(self.sampler, "batch_size", None)}

    def __len__(self) -> int:
        # An order may depend on the model, so it is not drawn early just to be counted.
        if not self._is_drawn() and (declared := self._declared_length()) is not None:
            return declared
        return len(self._draw or self._drawn())

    def meet_dataset(self, dataset: DatasetView, changed: bool) -> None:
        if changed and not self.cursor:
            self._draw = None

    def reset(self, new_size: int | Sized | None = None, **columns: Any) -> None:
        if new_size is not None and new_size != (self.size if self._dataset is None else len(self._dataset)):
            raise ValueError(
                f"new_size is {new_size}, but a wrapped sampler chooses its own samples. Reset it instead."
            )
        super().reset(None, **columns)

    def share_draw(self, share: Callable[[_Draw], _Draw]) -> None:
        """Draw this epoch, and let the ranks settle on one of their draws."""
        self._draw = share(self._drawn())

    def indices_per_position(self) -> int:
        self._drawn()  # the order is about to be read, and its length may be other than was declared
        return super().indices_per_position()

    def order(self, epoch: int, positions: Indices) -> Items:
        if epoch != self.epoch:
            raise ValueError(f"A wrapped sampler's order is known for its present epoch {self.epoch}, not for {epoch}.")
        draw = self._drawn()
        if draw.cuts is None:
            return draw.indices[positions]
        return [
            draw.indices[start:end] for start, end in zip(draw.cuts[positions], draw.cuts[positions + 1], strict=True)
        ]

    def order_check(self) -> None:
        return None

    def extra_state(self) -> State:
        extra: State = {"indices": None, "cuts": None, "foreign": self._foreign.save()}
        if self._draw is not None and self._is_drawn():
            extra["indices"] = _compact(self._draw.indices)
            extra["cuts"] = None if self._draw.cuts is None else _compact(self._draw.cuts)
        return extra

    def load_extra_state(self, extra: State) -> None:
        self._draw = None
        if extra["indices"] is not None:
            indices, cuts = (None if t is None else t.cpu().long().numpy() for t in (extra["indices"], extra["cuts"]))
            assert indices is not None
            if self._batched not in (None, cuts is not None):
                raise StateMismatchError(
                    f"Only one of the saved and the present sampler yields batches. Restore it, {RESTART}"
                )
            self._draw, self._batched = _Draw(self.seed, self.epoch, indices.copy(), cuts), cuts is not None
        self._to_restore = extra

    def carry_on(self, extra: State) -> None:
        self._draw = None
        self._to_restore = extra

    def commit(self, restarted: bool) -> None:
        # The wrapped sampler is shared with the trial copy, so it is only touched once the state is known to fit.
        if (extra := vars(self).pop("_to_restore", None)) is not None:
            # After a restart it may have been built anew on purpose, so only its declared state is carried over.
            self._foreign.load({**extra["foreign"], "drawn": None} if restarted else extra["foreign"])

    def _is_drawn(self) -> bool:
        return self._draw is not None and (self._draw.seed, self._draw.epoch) == (self.seed, self.epoch)

    def _declared_length(self) -> int | None:
        try:
            declared = length_of(self.sampler)
        except OverflowError:
            declared = _LONGEST_EPOCH + 1
        if declared is not None and declared > _LONGEST_EPOCH:
            raise self._endless(_LONGEST_EPOCH)
        return declared

    def _drawn(self) -> _Draw:
        if self._draw is None or not self._is_drawn():
            # A sampler that saves its own position comes back at its end, and first gives the empty rest of that epoch.
            self._draw = self._as_draw(self._epoch_items() or self._epoch_items())
            self._batched = self._draw.cuts is not None
        return self._draw

    def _epoch_items(self) -> list[Any]:
        with seeded(self.key(self.epoch, "draw")):
            for part in (self.sampler, getattr(self.sampler, "sampler", None)):
                if part is not None and hasattr(part, "set_epoch"):
                    part.set_epoch(self.epoch)
            with self._foreign.watching():
                return self._drain()

    def _drain(self) -> list[Any]:
        declared, iterator = self._declared_length(), iter(self.sampler)
        items = list(islice(iterator, 1))
        width = max(1, length_of(items[0]) or 1) if items else 1
        most = 2 * declared + 1000 if declared is not None else (10 * (self.size or 0) + 1_000_000) // width
        items += islice(iterator, most)
        if len(items) > most:
            raise self._endless(most)
        return items

    def _as_draw(self, items: list[Any]) -> _Draw:
        batched = length_of(items[0]) is not None if items else bool(self._batched)
        cuts = np.cumsum([0, *map(len, items)], dtype=np.int64) if batched else None
        filled = [as_array(batch) for batch in items if len(batch)] if batched else []
        indices = np.concatenate(filled, axis=None) if filled else as_array(items)
        wrong_shape = self._batched not in (None, batched) or (cuts is not None and cuts[-1] != len(indices))
        if items and (wrong_shape or indices.dtype.kind not in "iu" or isinstance(items[0], str)):
            expected = "lists of integers" if self._batched else "integers"
            raise ValueError(
                f"{type(self.sampler).__name__} must yield {expected}, but gave {items[0]!r:.60}. "
                f"Index the dataset by integer, {_UNMANAGED}."
            )
        return _Draw(self.seed, self.epoch, indices.astype(np.int64), cuts)

    def _endless(self, most: int) -> ValueError:
        return ValueError(
            f"{type(self.sampler).__name__} seems endless: its epoch has more than {most:,} items, so it cannot be "
            f"stored. Give it an end and a true __len__, use RandomSampler(epoch_size=...), {_UNMANAGED}."
        )


def _compact(numbers: Indices) -> torch.Tensor:
    extent = int(np.abs(numbers).max(initial=0))
    return torch.from_numpy(numbers.astype(np.int16 if extent < 2**15 else np.int32 if extent < 2**31 else np.int64))
