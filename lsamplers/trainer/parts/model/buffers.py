"""The buffers from before a forward pass, which moves statistics that a replay would move again."""

from operator import getitem, is_
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors

from lsamplers.core.tensors import SMALL, checksum, equal, is_plain, restore_tensors, version
from lsamplers.trainer.adapter.package import hooked
from lsamplers.trainer.checkpoint import RunState, SafePoint, Tensors
from lsamplers.trainer.parts.base import Loaded, Part, Work
from lsamplers.trainer.phases import Phase

_FIRST_LOOKS = 4
_COUNT = torch.int64, torch.device("cpu"), 0


class _Alike:
    """Small buffers that one call copies, end to end."""

    def __init__(self, buffers: Tensors) -> None:
        self._names, self._live = list(buffers), list(buffers.values())
        self._join: Any = {0: torch.stack, 1: torch.cat}.get(self._live[0].ndim, _flatten_dense_tensors)
        self._shapes = [buffer.shape for buffer in self._live]
        self._size, self._kept = sum(buffer.numel() for buffer in self._live), torch.empty(0)

    def keep(self) -> bool:
        """Returns whether they are still of the sizes that they had."""
        try:
            joined = self._join(self._live) if len(self._live) > 1 else self._live[0].clone()
        except RuntimeError:  # one was given another number of dimensions
            return False
        self._kept = joined.detach() if joined.requires_grad else joined
        return joined.numel() == self._size

    def kept(self) -> Tensors:
        pieces = self._kept.reshape(-1).split([shape.numel() for shape in self._shapes])
        return {name: piece.view(shape) for name, piece, shape in zip(self._names, pieces, self._shapes, strict=True)}


class _Counts:
    """Integers on the host, such as BatchNorm's count of batches, which are read in half the time of a copy."""

    def __init__(self, buffers: Tensors) -> None:
        self._names, self._live = list(buffers), list(buffers.values())

    def keep(self) -> bool:
        self._kept = list(map(torch.Tensor.tolist, self._live))
        return True

    def kept(self) -> Tensors:
        values = (torch.tensor(value, dtype=torch.int64, device="cpu") for value in self._kept)
        return dict(zip(self._names, values, strict=True))


class _Large:
    """A large buffer is copied only where a checkpoint may need that, and for each step only once it is seen to change.

    Writes through `.data` leave no trace, so its checksum is taken at ever longer intervals. The host never waits for
    that: the answer arrives in `_differed` some time later.
    """

    def __init__(self, buffer: torch.Tensor, worth_a_copy: bool) -> None:
        self.live, self._stamp, self._checksum = buffer, _stamp(buffer), checksum(buffer)
        self._differed = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=buffer.is_cuda)
        self._looks, self._changes, self._has_checksum = 0, False, True
        self._kept = buffer.detach().to("cpu", copy=True) if worth_a_copy else None

    def keep(self, worth_a_copy: bool, before_hooks: bool) -> None:
        stamp, self._looks = _stamp(self.live), self._looks + 1
        is_due = before_hooks or self._looks <= _FIRST_LOOKS or self._looks.bit_count() == 1
        if not self._changes and stamp == self._stamp and is_due:
            self._differed.copy_(checksum(self.live) != self._checksum, non_blocking=not before_hooks)
        self._changes, self._stamp = self._changes or stamp != self._stamp or bool(self._differed), stamp
        self._is_certain = self._changes or is_due  # that it is now what `_kept` or `_checksum` says
        if self._changes:
            self._kept, self._has_checksum = None, before_hooks and not worth_a_copy
            self._kept = self.live.detach().clone() if worth_a_copy else None
            self._checksum = checksum(self.live) if self._has_checksum else self._checksum
        elif worth_a_copy and before_hooks and self._kept is None:
            self._kept = self.live.detach().to("cpu", copy=True)

    def as_it_was(self, now: torch.Tensor) -> torch.Tensor | None:
        """`now` if it has not changed, and None if what it was is not known."""
        if self._has_checksum and bool(checksum(now).cpu() == self._checksum.cpu()):
            return now
        is_first_change = (self._is_certain or _stamp(now) != self._stamp) and not self._differed
        return self._kept if self._changes or is_first_change else None


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), version(tensor)


class Buffers(Part):
    _holds_copies = False

    def attach(self, patches: object) -> None:
        self._large: dict[str, _Large] = {}
        self._find()

    def _find(self) -> None:
        owners = list(self.module.named_modules())
        places = [
            (f"{path}.{name}".lstrip("."), each._buffers, name)
            for path, each in owners
            for name in each._buffers.keys()  # noqa: SIM118 (TorchScript's table is no dict)
        ]
        self._names, self._keys = [place[0] for place in places], [place[2] for place in places]
        self._tables = [place[1] for place in places]
        self._sort()

    def _now(self) -> list[Any]:
        places = zip(self._tables, self._keys, strict=True)
        return [table[key] if key in table else None for table, key in places]  # noqa: SIM401 (TorchScript again)

    def _are_the_same(self) -> bool:
        try:
            return all(map(is_, map(getitem, self._tables, self._keys), self._seen))
        except KeyError:  # one was deleted
            self._find()
            return True

    def _live(self) -> Tensors:
        buffers = zip(self._names, self._now(), strict=True)
        return {name: buffer for name, buffer in buffers if is_plain(buffer)}

    def _sort(self) -> None:
        self._seen = self._now()
        kinds: dict[object, Tensors] = {}
        large = {}
        for name, buffer in self._live().items():
            if buffer.numel() <= SMALL:
                kinds.setdefault((buffer.dtype, buffer.device, min(buffer.ndim, 2)), {})[name] = buffer
            else:
                large[name] = self._large.get(name) or _Large(buffer, self.expects_checkpoint())
                large[name].live = buffer
        self._small = [_Counts(each) if kind == _COUNT else _Alike(each) for kind, each in kinds.items()]
        self._large = large

    @property
    def follows_steps(self) -> bool:
        return bool(self._names)

    def reach(self, point: SafePoint) -> None:
        if self.phases.now in (Phase.RESUMING, Phase.STARTING):
            self._find()  # a load or the start hooks may have added some

    def keep(self, work: Work) -> None:
        if self._holds_copies:
            return
        self._holds_copies = True
        if work.phase is Phase.STARTING:
            self._find()
        if not self._names:
            return
        if not self._are_the_same():
            self._sort()
        if not all([alike.keep() for alike in self._small]):  # noqa: C419 (each must be called)
            self._sort()
            for alike in self._small:
                alike.keep()
        for large in self._large.values():
            is_rewound = work.runs_twice and bool(hooked(self.trainer, work.hooks))
            large.keep(is_rewound or self.expects_checkpoint(), bool(work.hooks))

    def forget(self) -> None:
        self._holds_copies = False

    def _changed(self) -> tuple[Tensors, list[str]]:
        """As they were, and the names of those of which that is not known."""
        live = self._live()
        kept: dict[str, Any] = {name: each.as_it_was(live[name]) for name, each in self._large.items() if name in live}
        for alike in self._small:
            kept |= alike.kept()
        known = {name: each for name, each in kept.items() if each is not None and name in live}
        changed = (name for name, each in known.items() if each is not live[name] and not equal(live[name], each))
        return {name: known[name].to("cpu", copy=True) for name in changed}, [
            name for name in kept if kept[name] is None
        ]

    def save(self, state: RunState) -> str | None:
        changed, lost = self._changed() if self._holds_copies else ({}, [])
        state.tensors = state.tensors | changed
        return f"the large buffer {lost[0]} had changed in a step or hook that was not finished" if lost else None

    def rewind(self, loaded: Loaded) -> None:
        restore_tensors(self.module, self._changed()[0])
