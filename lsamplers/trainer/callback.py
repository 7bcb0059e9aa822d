"""The callback that attaches a run to a Trainer, and tells it where Lightning is."""

from collections.abc import Collection
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule

from lsamplers.core.stored import State
from lsamplers.trainer import failure, hparams
from lsamplers.trainer.adapter import loops, names
from lsamplers.trainer.adapter.package import AnyCallback, Trainer
from lsamplers.trainer.adapter.patches import Patches
from lsamplers.trainer.data import building
from lsamplers.trainer.options import Controls, options_of
from lsamplers.trainer.run import Run


class ExactResume(Controls, AnyCallback):
    """Makes training resume exactly where there is no DataModule to take `ResumableMixin`. It has the same options.

    It moves itself before all other callbacks, so that a checkpoint written by any of them knows the latest safe point.
    """

    def __init__(
        self,
        *,
        on_mismatch: str = "error",
        exact_eval: bool = False,
        pad: bool = True,
        replay_rng: bool = True,
        trust_stream_state: bool = False,
        unmanaged_loaders: list[str | int] | Collection[str | int] = (),
    ) -> None:
        self.on_mismatch, self.exact_eval, self.pad, self.replay_rng = on_mismatch, exact_eval, pad, replay_rng
        self.trust_stream_state, self.unmanaged_loaders = trust_stream_state, unmanaged_loaders
        options_of(self)  # mistakes surface here, and not inside fit
        self._needs_mixin = self._is_launching = False
        self._run: Run | None = None  # of the latest fit
        self._patches: dict[str, Patches] = {}  # by what the Trainer is doing

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        patches = self._patches_for(trainer)
        patches.close()
        ours = _all_of(trainer)
        mixins: list[Controls] = [trainer.datamodule] if isinstance(trainer.datamodule, Controls) else []
        evaluation = {"validate": trainer.validate_loop, "test": trainer.test_loop}.get(stage)
        has_mixin = mixins and names.data_source(evaluation or trainer.fit_loop).instance is mixins[0]
        if self is not ours[0] or (self._needs_mixin and not has_mixin and stage != "predict"):
            self._run = None if stage == "fit" else self._run
            return
        names.check(trainer)
        trainer.callbacks = [self, *(each for each in trainer.callbacks if each is not self)]
        hparams.allow_configs(pl_module, trainer.datamodule)
        if stage == "fit":
            self._run = Run(trainer, [*ours, *mixins], patches, self._run)
            loops.attach_run(self._run, patches)
        elif evaluation is not None:
            build = partial(building.evaluation_loaders, trainer, options_of(*ours, *mixins), None)
            loops.attach_evaluation(trainer, evaluation, build, patches)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches_for(trainer).close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        patches = self._patches_for(trainer)
        failure.close_after_teardown(trainer, patches)
        if trainer.state.fn != "fit":
            return
        if run := self._running(trainer):
            run.failed(exception)
            return
        is_wanted = isinstance(trainer.datamodule, Controls) or self._is_launching or not self._needs_mixin
        if is_wanted and not any(each._running(trainer) for each in _all_of(trainer)):
            failure.forbid_saving(trainer, patches, failure.TOO_EARLY)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._running(trainer):
            run.optimizers_built()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        if run := self._running(trainer):
            run.receive_checkpoint(checkpoint)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        hparams.drop_samplers(checkpoint, trainer.datamodule)
        if self._run is not None and self._run.trainer is trainer and not self._run.is_attached:
            self._run.save_after_fit(checkpoint)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._running(trainer):
            run.before_sanity_check()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and self._run.is_training:
            self._run.before_start_hooks()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *arguments: Any) -> None:
        if self._run and self._run.is_training:
            self._run.batch_ended(arguments)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._running(trainer):
            run.validations.started()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if run := self._running(trainer):
            run.validations.before_batch(dataloader_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._running(trainer):
            run.validations.ended()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and self._run.is_training:
            self._run.tracker.before_train_end()

    def _running(self, trainer: Trainer) -> Run | None:
        run = self._run
        return run if run and run.trainer is trainer and run.is_attached and trainer.state.fn == "fit" else None

    def _patches_for(self, trainer: Trainer) -> Patches:
        return self._patches.setdefault(f"{id(trainer)} {trainer.state.fn}", Patches())


def _all_of(trainer: Trainer) -> list[ExactResume]:
    """Only the first is active, and the user's own come first."""
    ours = (callback for callback in trainer.callbacks if isinstance(callback, ExactResume))
    return sorted(ours, key=lambda callback: callback._needs_mixin)


def install(trainer: Trainer, for_launcher: bool = False) -> None:
    """For the mixin. In a later fit on other data, this callback does nothing."""
    if not _all_of(trainer):
        callback = ExactResume()
        callback._needs_mixin = True
        trainer.callbacks = [callback, *trainer.callbacks]
    _all_of(trainer)[0]._is_launching = for_launcher
