"""Somebody else's state as it was, without a second copy of its large tensors where that can be spared."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lsamplers.core.stored import digest
from lsamplers.core.tensors import SMALL, checksum, equal, is_plain, mapped, trace
from lsamplers.trainer.parts.base import Work
from lsamplers.trainer.phases import Phase

MOST_VALUES = 200_000_000  # to copy to the host
_FEW_VALUES = 40_000_000  # as a run stops, for hooks that seldom change them
_WATCHED = 8  # large tensors before a step, by a few values each


class _Shared(NamedTuple):
    tensor: torch.Tensor  # an alias of our own
    mark: Any  # by which a change shows
    copy: torch.Tensor | None


class Kept:
    """Large tensors are copied only before work that is sure to be undone. Elsewhere a change to them is noticed."""

    def __init__(self, state: Any, work: Work) -> None:
        self._room = MOST_VALUES if work.runs_twice else _FEW_VALUES if work.phase is Phase.STOPPING else 0
        self._mark: Callable[[torch.Tensor], Any] = checksum if work.hooks else trace
        self._most = sys.maxsize if work.hooks else _WATCHED
        self._shared: list[_Shared] = []
        self._state = mapped(state, self._keep)

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() <= SMALL:
            return tensor.clone()
        if is_plain(tensor) and len(self._shared) < self._most:
            self._room -= tensor.numel()
            copy = tensor.to("cpu", copy=True) if self._room >= 0 else None
            self._shared.append(_Shared(tensor, self._mark(tensor), copy))
        return tensor

    def is_lost(self) -> bool:
        uncopied = [each for each in self._shared if each.copy is None]
        return any(digest(self._mark(each.tensor)) != digest(each.mark) for each in uncopied)

    def state(self) -> Any:
        for tensor, _, copy in self._shared:
            if copy is not None and not equal(tensor, copy):
                tensor.data = copy.to(tensor.device, copy=True)
        return self._state

    def settle(self) -> None:
        """Nothing more will be undone, so the copies can go."""
        self.state()
        self._shared = []


def loss_of(owner: str) -> str:
    return f"a step or hook that a resume repeats had changed the large state of {owner}"
