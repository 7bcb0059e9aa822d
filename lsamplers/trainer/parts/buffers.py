"""The buffers from before a forward pass, which moves statistics that a replay would move again."""

from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors

from lsamplers.core.tensors import SMALL, checksum, equal, is_plain, restore_tensors, version
from lsamplers.trainer.adapter.package import saves_on_exception
from lsamplers.trainer.checkpoint import RunState, SafePoint, Tensors
from lsamplers.trainer.parts.base import Loaded, Part, Work
from lsamplers.trainer.phases import Phase


class _Alike:
    """Small buffers that one call copies, end to end."""

    def __init__(self, buffers: Tensors) -> None:
        self._names, self._live = list(buffers), list(buffers.values())
        self._join: Any = {0: torch.stack, 1: torch.cat}.get(self._live[0].ndim, _flatten_dense_tensors)
        self._shapes = [buffer.shape for buffer in self._live]
        self._size, self._kept = sum(buffer.numel() for buffer in self._live), torch.empty(0)

    def keep(self) -> bool:
        """Returns whether they are still of the sizes that they had."""
        self._kept = self._join(self._live) if len(self._live) > 1 else self._live[0].clone()
        return self._kept.numel() == self._size

    def kept(self) -> Tensors:
        pieces = self._kept.reshape(-1).split([shape.numel() for shape in self._shapes])
        return {name: piece.view(shape) for name, piece, shape in zip(self._names, pieces, self._shapes, strict=True)}


@dataclass
class _Large:
    """A large buffer is copied only once it has been seen to change, and where a checkpoint may need that.

    Writes through `.data` leave no trace, so its checksum is taken at ever longer intervals. The host never waits for
    that: the answer arrives in `differed` some time later.
    """

    live: torch.Tensor
    stamp: tuple[int, int]
    checksum: torch.Tensor
    differed: torch.Tensor
    looks: int = 0
    changes: bool = False
    kept: torch.Tensor | None = None

    @classmethod
    def of(cls, buffer: torch.Tensor) -> "_Large":
        flag = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=buffer.is_cuda)
        return cls(buffer, _stamp(buffer), checksum(buffer), flag)

    def keep(self, worth_a_copy: bool) -> None:
        stamp, self.looks = _stamp(self.live), self.looks + 1
        if not self.changes and stamp == self.stamp and (self.looks <= 4 or self.looks.bit_count() == 1):
            self.differed.copy_(checksum(self.live) != self.checksum, non_blocking=True)
        self.changes, self.stamp = self.changes or stamp != self.stamp or bool(self.differed), stamp
        self.kept = None
        if self.changes and worth_a_copy:
            self.kept = self.live.clone()

    def may_have_changed(self, live: torch.Tensor, is_stepping: bool) -> bool:
        if self.changes:
            return is_stepping or _stamp(live) != self.stamp
        return bool(checksum(live).cpu() != self.checksum.cpu())


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), version(tensor)


class Buffers(Part):
    _holds_copies = False

    def attach(self, patches: object) -> None:
        self._large: dict[str, _Large] = {}
        self._saves_on_exception = saves_on_exception(self.trainer)
        self._find()

    def _find(self) -> None:
        places = [
            (f"{path}.{name}".lstrip("."), owner._buffers, name)
            for path, owner in self.module.named_modules()
            for name in owner._buffers
            if name not in owner._non_persistent_buffers_set
        ]
        self._names, self._keys = [place[0] for place in places], [place[2] for place in places]
        self._tables = [place[1] for place in places]
        self._sort()

    def _live(self) -> Tensors:
        buffers = zip(self._names, map(dict.get, self._tables, self._keys), strict=True)
        return {name: buffer for name, buffer in buffers if is_plain(buffer)}

    def _sort(self) -> None:
        self._seen = list(map(dict.get, self._tables, self._keys))
        kinds: dict[object, Tensors] = {}
        large = {}
        for name, buffer in self._live().items():
            if buffer.numel() <= SMALL:
                kinds.setdefault((buffer.dtype, buffer.device, min(buffer.ndim, 2)), {})[name] = buffer
            else:
                large[name] = self._large.get(name) or _Large.of(buffer)
                large[name].live = buffer
        self._small, self._large = list(map(_Alike, kinds.values())), large

    def keep(self, work: Work) -> None:
        if self._holds_copies:
            return
        if work.phase is Phase.STARTING:
            self._find()
        self._holds_copies = True
        if not self._names:
            return
        if not all(map(is_, map(dict.get, self._tables, self._keys), self._seen)):
            self._sort()
        with torch.no_grad():
            if not all([alike.keep() for alike in self._small]):  # noqa: C419 (each must be called)
                self._sort()
                for alike in self._small:
                    alike.keep()
            accumulates = self.trainer.accumulate_grad_batches > 1 or not self.module.automatic_optimization
            for large in self._large.values():
                if work.runs_twice:
                    large.kept = large.live.to("cpu", copy=True)
                else:
                    large.keep(bool(work.hooks) or self._saves_on_exception or accumulates)

    def reach(self, point: SafePoint) -> None:
        if self.phases.now is Phase.STARTING:
            self._find()  # its hooks may have added some

    def forget(self) -> None:
        self._holds_copies = False

    def _changed(self) -> Tensors:
        kept = {name: large.kept for name, large in self._large.items() if large.kept is not None}
        for alike in self._small:
            kept |= alike.kept()
        live = self._live().items()
        return {
            name: kept[name].to("cpu", copy=True) for name, now in live if name in kept and not equal(now, kept[name])
        }

    def save(self, state: RunState) -> str | None:
        if not self._holds_copies:
            return None
        state.tensors = state.tensors | self._changed()
        live, is_stepping = self._live(), self.phases.of_training is Phase.STEPPING
        for name, large in self._large.items():
            if large.kept is None and name in live and large.may_have_changed(live[name], is_stepping):
                return f"the large buffer {name} had changed in a step or hook that was not finished"
        return None

    def rewind(self, loaded: Loaded) -> None:
        restore_tensors(self.module, self._changed())
