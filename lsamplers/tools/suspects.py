"""The plain attributes of the user's objects, to name those that a resume did not bring back."""

import re
from types import SimpleNamespace
from typing import Any

from lsamplers.core.objects import SCALARS, attributes_of, walk
from lsamplers.core.stamps import stamp
from lsamplers.loading.structure import map_loaders
from lsamplers.trainer.adapter.package import is_a, is_ours, lightning_module

_NOT_ENTERED = frozenset({"Optimizer", "ResumableSampler", "ResumableLoader", "Metric", "Part", "Feeds"})
_OTHER = "other contents"
Snapshot = dict[str, dict[str, tuple[str, str]]]  # by side and path: a stamp, and what to show


def _own(thing: object, *bases: object) -> SimpleNamespace:
    """Without what Lightning or torch keep in it."""
    theirs = {name for base in bases for name in vars(base)} - {"_modules"} | {"state", "param_groups", "_opt_called"}
    held = attributes_of(thing).items()
    return SimpleNamespace(**{name: each for name, each in held if name not in theirs and "lsamplers" not in name})


def _values(roots: dict[str, object]) -> dict[str, tuple[str, str]]:
    found, plain = {}, set()
    for name, root in roots.items():
        for slot in walk(root, _NOT_ENTERED):
            value = slot.value
            is_brief = isinstance(value, SCALARS) or type(value).__module__ == "itertools"
            stamped = re.sub(" at 0x.*", "", repr(value)) if is_brief else stamp(value)
            if stamped is not None and name + slot.parent not in plain:
                path = re.sub(r"\._modules\[(\w+)\]", r".\1", name + slot.path)
                found[path] = stamped, f"{stamped:.40}" if is_brief else _OTHER
            if stamped is not None or name + slot.parent in plain:
                plain.add(name + slot.path)
    return found


def snapshot(trainer: Any) -> Snapshot:
    lightning = lightning_module(trainer)
    data: dict[str, object] = {}

    def look(name: str, loader: Any) -> None:
        data.update({f"{name}.{part}": getattr(loader, part, None) for part in ("dataset", "collate_fn")})

    map_loaders(look, trainer.train_dataloader, "train")
    users = (each for each in trainer.callbacks if not is_ours(each) and not is_a(each, "Checkpoint", "Recording"))
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    model: dict[str, object] = {
        "model": _own(trainer.lightning_module, lightning.LightningModule()),
        **{type(each).__name__: _own(each) for each in (*users, *trainer.optimizers, *schedulers)},
    }
    shared = _values({"datamodule": _own(trainer.datamodule, lightning.LightningDataModule())})
    return {"data": _values(data), "model": _values(model), "datamodule": shared}


def differing(then: Snapshot, now: Snapshot, in_data: bool) -> list[str]:
    """Numbers come first, because a list that differs is most often a log."""
    for side in ("data" if in_data else "model", "datamodule"):
        old, new = then[side], now[side]
        shown = {
            path: [values.get(path, ("", "not set"))[1] for values in (old, new)]
            for path in old | new
            if old.get(path) != new.get(path)
        }
        named = [
            path if _OTHER in shown[path] else f"{path} ({shown[path][1]} instead of {shown[path][0]})"
            for path in sorted(shown, key=lambda path: _OTHER in shown[path])
        ]
        if named:
            return named
    return []
