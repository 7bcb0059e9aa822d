"""A recent batch of indexed data, which a resume fetches again to notice state that nothing has saved."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch

from lsamplers.core.contents import Digest, digest_of, glimpse
from lsamplers.core.errors import warn_not_exact
from lsamplers.core.objects import OWNERS, class_names, walk
from lsamplers.core.stamps import stamp
from lsamplers.core.stored import State, digest

_FILLABLE = "?"


class Witness(NamedTuple):
    epoch: int
    indices: Any
    key: int  # that the fetch was seeded with
    contents: Any

    def saved(self) -> State:
        return {
            "epoch": self.epoch,
            "indices": self.indices.tolist() if isinstance(self.indices, np.ndarray) else copy(self.indices),
            "key": self.key,
            "digest": digest_of(self.contents),
        }

    @classmethod
    def loaded(cls, saved: Mapping[str, Any] | None) -> "Witness | None":
        return saved and cls(saved["epoch"], saved["indices"], saved["key"], Digest(saved["digest"]))  # type: ignore[return-value]

    def compare(self, batch: Any) -> None:
        if digest_of(glimpse(batch)) != digest_of(self.contents):
            warn_not_exact(
                f"a batch that was read again (indices {self.indices!s:.60}) is not what was trained on. Either other "
                "data lies behind those indices, a hook changes the data inside the epoch, or the dataset, a transform "
                "or collate_fn keeps state of its own",
                "Restore the data, or let that object draw from a generator or define lsamplers_seed(seed)",
            )


def outside_settings(root: object) -> dict[str, str] | None:
    """What a hook may set between epochs, in brief. None if the data can look at the run by itself."""
    settings = {}
    for slot in walk(root):
        names = class_names(value := slot.value)
        if (
            names & OWNERS
            or names & {"SynchronizedBase", "_CData", "BaseProxy"}
            or (type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu and value.is_shared())
        ):
            return None
        mark = _FILLABLE * _may_be_filled(value)
        settings[slot.path] = mark + (stamp(value, 8, 1) or type(value).__name__)
    return settings


def _may_be_filled(value: object) -> bool:
    has_gaps = type(value) is list and (not value or any(item is None for item in value[-64:] + value[:64]))
    return value is None or isinstance(value, dict | set) or has_gaps


def without_caches(settings: dict[str, str]) -> dict[str, str]:
    """Reading fills those, also a validation's reading. What they already hold is listed on its own."""
    return {path: digest(value) for path, value in settings.items() if not value.startswith(_FILLABLE)}
