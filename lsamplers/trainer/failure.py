"""Saving after an exception: not too early, and not waiting for ranks that will never come."""

import logging
from datetime import timedelta
from typing import Any

from lsamplers import ranks

log = logging.getLogger("lightning.pytorch.lsamplers")
_PATIENCE = timedelta(seconds=5)


def _skip_saving(path: Any, *_: Any, **__: Any) -> None:
    log.warning(f"Not writing {path}: fit failed before training began, so it would replace real progress with none.")


def _skip_barrier(*_: Any, **__: Any) -> None:
    pass


def _own_decision(decision: bool, *_: Any, **__: Any) -> bool:
    return decision


def forbid_saving(trainer: Any) -> None:
    trainer.save_checkpoint = _skip_saving


def save_alone_if_need_be(trainer: Any) -> None:
    if not ranks.all_arrive(_PATIENCE):
        trainer.strategy.barrier, trainer.strategy.reduce_boolean_decision = _skip_barrier, _own_decision


def undo(trainer: Any) -> None:
    for attributes in (vars(trainer), vars(trainer.strategy)):
        for name in [
            name
            for name, value in attributes.items()
            if any(value is ours for ours in (_skip_saving, _skip_barrier, _own_decision))
        ]:
            del attributes[name]
