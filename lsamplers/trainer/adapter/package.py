"""Questions that hold for both of Lightning's packages."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning import pytorch
from lightning.pytorch import Callback

from lsamplers.core.objects import class_names

if TYPE_CHECKING:
    StandaloneCallback = object

    class Trainer(pytorch.Trainer):
        """With the attributes that Lightning's connectors set from outside."""

        callbacks: list[Callback]
        datamodule: pytorch.LightningDataModule | None
        overfit_batches: float
        profiler: pytorch.profilers.Profiler
        reload_dataloaders_every_n_epochs: int

else:
    from pytorch_lightning import Callback as StandaloneCallback

    Trainer = pytorch.Trainer


class AnyCallback(Callback, StandaloneCallback):
    """One that a Trainer of either package takes."""


def lightning_module(thing: object, name: str = "") -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whichever `thing` comes from, or a module in it."""
    uses_standalone = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(thing).__mro__)
    return import_module(("pytorch_lightning" if uses_standalone else "lightning.pytorch") + (name and f".{name}"))


def is_a(thing: object, *names: str) -> bool:
    return not class_names(thing).isdisjoint(names)


def is_ours(callback: object) -> bool:
    return is_a(callback, "ExactResume", "AfterCallbacks")


def overrides(thing: Any, hook: str) -> bool:
    """Whether the user has given a module, DataModule or callback this hook."""
    helpers = lightning_module(thing, "utilities.model_helpers")
    return not is_ours(thing) and bool(helpers.is_overridden(hook, thing))


def saves_by_hook(thing: object) -> bool:
    return overrides(thing, "on_save_checkpoint") and overrides(thing, "on_load_checkpoint")


def hooked_callbacks(trainer: Trainer, hooks: tuple[str, ...]) -> list[Callback]:
    """Those with one of these hooks, apart from the kinds that never change the model."""
    active = (callback for callback in trainer.callbacks if not is_a(callback, "Checkpoint", "Timer", "ProgressBar"))
    return [callback for callback in active if any(overrides(callback, hook) for hook in hooks)]


def hooked(trainer: Trainer, hooks: tuple[str, ...]) -> list[Any]:
    """The LightningModule and those callbacks, unless none of them has any of these hooks."""
    module, callbacks = trainer.lightning_module, hooked_callbacks(trainer, hooks)
    return [module, *callbacks] if callbacks or any(overrides(module, hook) for hook in hooks) else []


def saves_on_exception(trainer: Trainer) -> bool:
    """Whether a checkpoint may be written from an `on_exception` hook."""
    owners = [each for each in (*trainer.callbacks, trainer.datamodule) if each and not is_a(each, "ProgressBar")]
    return any(overrides(each, "on_exception") and getattr(each, "save_on_exception", True) for each in owners)


def shards_parameters(trainer: Trainer) -> bool:
    return is_a(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy")


def shards_optimizers(trainer: Trainer) -> bool:
    """As ZeroRedundancyOptimizer does, whose state takes a collective."""
    return any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers)
