"""Saving after an exception: not too early, and not waiting for ranks that will never come."""

import logging
from typing import Any

from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer, shards_optimizers, shards_parameters
from lsamplers.trainer.adapter.patches import Patches

log = logging.getLogger("lightning.pytorch.lsamplers")
TOO_EARLY = "no training had begun in this process, so it would replace real progress with none"
NO_STEP_YET = "there has been no step yet, and a sharded optimizer that is saved before its first may not load"


def close_after_teardown(trainer: Trainer, patches: Patches) -> None:
    """After an exception no hook follows the `on_exception` hooks, which may save."""
    teardown = names.teardown(trainer)

    def closing() -> None:
        with patches:
            teardown()

    patches.replace(*names.teardown.place(trainer), closing)


def is_too_early_for_shards(trainer: Trainer) -> bool:
    return shards_parameters(trainer) and not trainer.global_step


def report_unwritten(path: object, reason: str) -> None:
    log.warning(f"Not writing {path}: {reason}.")


def forbid_saving(trainer: Trainer, patches: Patches, reason: str) -> None:
    def skip(filepath: Any, *_: Any, **__: Any) -> None:
        report_unwritten(filepath, reason)

    patches.replace(trainer, "save_checkpoint", skip)
    _leave_out_collectives(trainer, patches)


def go_on_alone(trainer: Trainer, patches: Patches) -> None:
    if shards_parameters(trainer) or shards_optimizers(trainer):
        reason = "a sharded model or optimizer is saved by all ranks together, and they did not fail together"
        forbid_saving(trainer, patches, reason)
    else:
        _leave_out_collectives(trainer, patches)


def _leave_out_collectives(trainer: Trainer, patches: Patches) -> None:
    """Those that Lightning's callbacks use around a save."""
    patches.replace(trainer.strategy, "barrier", lambda *_, **__: None)
    for name in ("reduce_boolean_decision", "broadcast"):
        patches.replace(trainer.strategy, name, lambda own, *_, **__: own)


def explain_end_without_steps() -> None:
    log.error(
        "lsamplers: this run resumed after the epoch's last batch, so on_train_epoch_end follows no "
        "training_step here. If it reduces a list that the steps fill, let it pass over an empty one."
    )
