"""Lightning's counters and clocks, and the work of its loops that a resume may still owe."""

import time
from typing import Any

from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer
from lsamplers.trainer.adapter.patches import Patches, lightnings_class
from lsamplers.trainer.checkpoint import Owed, SafePoint


def current_point(trainer: Trainer, owed: Owed) -> SafePoint:
    batches, fetcher, inside = names.batch_progress(trainer), names.fetcher(trainer), owed is not Owed.EPOCH_START
    done = batches.current.ready if inside else 0
    fetched = fetcher.fetched if done and hasattr(fetcher, "iterator_wrapper") else done
    steps = batches.total.ready, names.logger_step(trainer), trainer.global_step
    return SafePoint._make((owed, trainer.current_epoch, done, fetched, *steps, inside and batches.is_last_batch))


def nearest_point(trainer: Trainer) -> SafePoint:
    """The nearest thing to a safe point that a checkpoint without our state gives."""
    epochs: Any = names.epoch_progress(trainer).current
    batches: Any = names.batch_progress(trainer)
    done = batches.current.processed if epochs.started > epochs.processed else 0
    logger_step = names.logger_step(trainer) + (batches.total.processed > batches.total.completed)
    owed = Owed.NEXT_BATCH if done else Owed.EPOCH_START
    last = bool(done) and batches.is_last_batch and batches.current.ready == done
    return SafePoint(
        owed, epochs.processed, done, done, batches.total.processed, logger_step, trainer.global_step, last
    )


def _set_all(tracker: object, value: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), value))


def move_to(trainer: Trainer, point: SafePoint) -> None:
    _set_all(names.epoch_progress(trainer).total, point.epoch)
    _set_all(names.epoch_progress(trainer).current, point.epoch)
    _set_all(names.batch_progress(trainer).total, point.total_batches)
    names.logger_step.set(trainer, point.logger_step)
    set_batch(trainer, point.batch, point.was_last_batch)


def set_batch(trainer: Trainer, batch: int, was_last: bool) -> None:
    _set_all(names.batch_progress(trainer).current, batch)
    names.batch_progress(trainer).is_last_batch = was_last


def batches_done(trainer: Trainer) -> int:
    return names.batch_progress(trainer).current.ready


def batches_processed(trainer: Trainer) -> int:
    """In the whole run, counting one whose `on_train_batch_end` is under way."""
    total: Any = names.batch_progress(trainer).total
    return int(total.processed)


def ended_with_batch_left_out(trainer: Trainer) -> bool:
    batches = names.batch_progress(trainer)
    return batches.is_last_batch and batches.current.ready > batches.current.completed


def pretend_epoch(trainer: Trainer, epoch: int, patches: Patches) -> None:
    patches.replace(names.epoch_progress(trainer).current, "completed", epoch)


def skip_sanity_check(trainer: Trainer) -> None:
    """As Lightning does on any resume but a finished run's. Its forward passes may change the model."""
    names.restarting.set(trainer.fit_loop.epoch_loop.val_loop, True)


def forget_restart(trainer: Trainer) -> None:
    """Keep Lightning out of its own restart branches."""
    inner = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, inner, inner.val_loop, inner.automatic_optimization, inner.manual_optimization):
        for flag in (names.restarting, names.loaded_from_state, names.resuming):
            flag.set(loop, False)


def is_stopping(trainer: Trainer) -> bool:
    reached = trainer.max_steps != -1 and trainer.global_step >= trainer.max_steps
    return reached or bool(trainer.should_stop and names.can_stop_early(trainer))


def update_epoch_schedulers(trainer: Trainer, plateau: bool) -> None:
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=plateau)


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Whether this step is followed by a validation, other than the one that Lightning adds when it stops."""
    loop, name = names.should_validate.place(trainer)
    with Patches() as patches:
        patches.replace(trainer, "should_stop", False)
        return bool(getattr(lightnings_class(loop), name)(loop, names.fetcher(trainer)))


def seconds_since_validation(trainer: Trainer) -> float | None:
    """None unless validation goes by time."""
    last = None if names.validation_seconds(trainer) is None else names.last_validation_time(trainer)
    return None if last is None else time.monotonic() - last


def validation_is_due_by_time(trainer: Trainer) -> bool:
    interval = names.validation_seconds(trainer)
    return interval is not None and (seconds_since_validation(trainer) or 0) >= interval


def set_seconds_since_validation(trainer: Trainer, seconds: float) -> None:
    names.last_validation_time.set(trainer, time.monotonic() - seconds)
