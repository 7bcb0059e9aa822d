"""The two callbacks that stand around the user's, and tell the run where Lightning is."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from lsamplers.trainer import hparams, internals

if TYPE_CHECKING:
    from lsamplers.trainer.run import Run


class _Forwarder:
    def __init__(self, run: Run) -> None:
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        ours, base = type(self).__bases__
        return _blank, (ours, base), vars(self)


class First(_Forwarder):
    """Comes before all others, so that a checkpoint written by any of them knows the latest safe point."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        hparams.allow_configs(pl_module, self.run.datamodule)
        if stage == "fit" and self.run.is_attached():
            self.run.prepare_fit()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and self.run.is_attached():
            self.run.receive_checkpoint(checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        hparams.drop_samplers(checkpoint)
        if self.run.is_attached():
            self.run.write_checkpoint(checkpoint)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self.run.is_training():
            self.run.open_epoch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *arguments: Any) -> None:
        if self.run.is_training():
            self.run.batch_ended(arguments)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self.run.is_training():
            self.run.validation_started()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.run.is_training():
            self.run.before_validation_batch(batch_idx, dataloader_idx)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.run.is_training():
            self.run.validation_ended()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if trainer.state.fn == "fit" and self.run.is_attached():
            self.run.failed()


class Last(_Forwarder):
    """Comes after all others while training. The LightningModule's hook is next."""

    def on_train_batch_end(self, *_: Any) -> None:
        self.run.module_hook.is_next()

    def on_validation_end(self, *_: Any) -> None:
        self.run.module_hook.is_next()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.run.module_hook.follow("on_train_epoch_end", self.run.epoch_hooks_ran)


@cache
def _class(ours: type, base: type) -> type:
    return type(f"Resumable{ours.__name__}", (ours, base), {"__module__": __name__})


def _blank(ours: type, base: type) -> Any:
    return object.__new__(_class(ours, base))


def make(ours: type, run: Run) -> Any:
    """A callback for whichever of the two Lightning packages the Trainer comes from."""
    return _class(ours, internals.lightning_module(run.trainer).Callback)(run)


def without_ours(callbacks: list[Any]) -> list[Any]:
    return [callback for callback in callbacks if not isinstance(callback, _Forwarder)]
