"""The two callbacks that stand around the user's, and tell the run where Lightning is."""

from functools import cache
from typing import Any

from lsamplers.trainer import hparams, internals


class _Ours:
    def __reduce__(self) -> tuple[Any, ...]:
        return _make, type(self).__bases__


class First(_Ours):
    """Comes before all others, so that a checkpoint written by any of them knows the latest safe point."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        hparams.allow_configs(pl_module, trainer.datamodule)
        if stage == "fit" and (run := internals.fit_run(trainer)):
            run.prepare_fit()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if run := internals.fit_run(trainer):
            run.optimizers_built()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and (run := internals.fit_run(trainer)):
            run.receive_checkpoint(checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        hparams.drop_samplers(checkpoint, trainer.datamodule)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if run := internals.training_run(trainer):
            run.open_epoch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *arguments: Any) -> None:
        if run := internals.training_run(trainer):
            run.batch_ended(arguments)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if run := internals.training_run(trainer):
            run.validations.started()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if run := internals.training_run(trainer):
            run.validations.before_batch(batch_idx, dataloader_idx)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if run := internals.training_run(trainer):
            run.validations.ended()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if run := internals.training_run(trainer):
            run.tracker.keep_unaveraged()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if trainer.state.fn == "fit" and (run := internals.fit_run(trainer)):
            run.failed()


class Last(_Ours):
    """Comes after all others while training. The LightningModule's hook is next."""

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if run := internals.training_run(trainer):
            run.module_hook.is_next()

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        if run := internals.training_run(trainer):
            run.module_hook.follow("on_train_epoch_end", run.epoch_hooks_ran)


@cache
def _class(ours: type, base: type) -> type:
    return type(f"Resumable{ours.__name__}", (ours, base), {"__module__": __name__})


def _make(ours: type, base: type) -> Any:
    return _class(ours, base)()


def make(ours: type, trainer: Any) -> Any:
    """A callback for whichever of the two Lightning packages the Trainer comes from."""
    return _make(ours, internals.lightning_module(trainer).Callback)


def put_first(trainer: Any) -> None:
    if not is_watched(trainer):
        trainer.callbacks = [make(First, trainer), *trainer.callbacks]


def is_watched(trainer: Any) -> bool:
    """False while the Tuner has put the callbacks away."""
    return any(isinstance(callback, First) for callback in trainer.callbacks)
