"""Buffers that training changes and Lightning does not save: non-persistent ones, and those that differ by rank."""

import torch

from lsamplers.core import group
from lsamplers.core.stored import digest
from lsamplers.core.tensors import checksum, copied_to, is_plain, restore_tensors
from lsamplers.trainer.checkpoint import RunState, SafePoint, Tensors
from lsamplers.trainer.parts.base import Loaded, Part, of_this_rank
from lsamplers.trainer.phases import Phase


class UnsavedBuffers(Part):
    follows_steps = False

    def look_first(self) -> None:
        self._wrapper = self.trainer.strategy.model
        # From rank 0, before each forward pass. Under manual optimization, only before a process's first.
        is_broadcast = getattr(self._wrapper, "broadcast_buffers", False) and self.module.automatic_optimization
        self._by_rank = group.process_count() > 1 and not is_broadcast
        self._apart: set[str] = set()  # those that are broadcast, and that a validation has left different
        self._first = {name: (buffer.shape, checksum(buffer)) for name, buffer in self._live(self._by_rank).items()}

    def _live(self, with_persistent: bool) -> Tensors:
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, owner in self.module.named_modules()
            for name, buffer in owner._buffers.items()
            if is_plain(buffer) and (with_persistent or name in owner._non_persistent_buffers_set)
        }

    def _has_changed(self, name: str, buffer: torch.Tensor) -> bool:
        shape, bits = self._first.get(name, (None, torch.zeros(())))
        return shape != buffer.shape or bool(checksum(buffer).cpu() != bits.cpu())

    def changed(self) -> Tensors:
        live = self._live(self._by_rank).items()
        return {name: each.detach().to("cpu", copy=True) for name, each in live if self._has_changed(name, each)}

    def after_validation(self) -> None:
        """After a pass without gradients DDP leaves out a broadcast, so the next step runs on each rank's own."""
        if group.process_count() > 1 and not self._by_rank and (live := self._live(True)):
            sums = torch.stack([checksum(each).to(self.module.device) for each in live.values()]).tolist()
            differ = len(set(group.gather(digest(sums)))) > 1  # seldom, and then it is worth sending them all
            first, *others = group.gather(dict(zip(live, sums, strict=True))) if differ else [{}]
            self._apart = {name for name in first if any(theirs.get(name) != first[name] for theirs in others)}

    def reach(self, point: SafePoint) -> None:
        if self.phases.now is Phase.STEPPING:
            self._apart = set()

    def save(self, state: RunState) -> None:
        # `Buffers` has turned back those that moved since the safe point.
        changed = {name: state.tensors.get(name, buffer) for name, buffer in self.changed().items()}
        apart = copied_to("cpu", {name: each for name, each in self._live(True).items() if name in self._apart})
        own = changed if self._by_rank else {name: state.tensors.get(name, each) for name, each in apart.items()}
        state.own_buffers = [own] if self._by_rank or own else []
        state.tensors = {name: tensor for name, tensor in (state.tensors | changed).items() if name not in own}

    def load(self, loaded: Loaded) -> None:
        if loaded.from_file and any(loaded.state.own_buffers):
            restore_tensors(self.module, own := of_this_rank(loaded.state.own_buffers, {}))
            self._apart = set(own) if group.process_count() > 1 else set()
            if hasattr(self._wrapper, "broadcast_buffers"):
                vars(self._wrapper)["require_forward_param_sync"] = False
