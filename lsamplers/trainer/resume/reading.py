"""A checkpoint between the moment it is read and the moment Lightning has restored it."""

from copy import copy, deepcopy

import torch

from lsamplers.core import group
from lsamplers.core.stored import State, digest
from lsamplers.core.tensors import restore_tensors
from lsamplers.trainer.adapter.package import Trainer, saves_by_hook
from lsamplers.trainer.parts.own_entries import LIGHTNINGS_ENTRIES


def require_the_same(fact: str, value: object) -> None:
    """Ranks that begin at different places would wait for each other until the group's timeout."""
    remedy = "Keep checkpoints in a folder that all nodes share, and give every rank the same ckpt_path"
    group.require_agreement("the checkpoint to resume from", {fact: value}, remedy)


class Reading:
    """`on_load_checkpoint` hooks may take things out of it, or make them part of the model."""

    def __init__(self, trainer: Trainer, loaded: State) -> None:
        require_the_same("its step", loaded.get("global_step"))
        self._trainer = trainer
        self._loaded, self._progress = loaded, _progress(loaded)
        self.as_read: State | None = None  # only where a hook will be shown it again
        if any(map(saves_by_hook, [trainer.lightning_module, *trainer.callbacks])):
            self.as_read = {
                key: (copy if key in LIGHTNINGS_ENTRIES else deepcopy)(each) for key, each in loaded.items()
            }

    def restore_precision(self) -> None:
        """Lightning loads the weights before it converts the model to 64 bits, which rounds them."""
        if self._trainer.precision == "64-true":
            module, saved = self._trainer.lightning_module, self._loaded.get("state_dict", {})
            live = {name: each for name, each in (*module.named_parameters(), *module.named_buffers()) if name in saved}
            wide = (name for name, each in live.items() if each.dtype == saved[name].dtype == torch.float64)
            restore_tensors(module, {name: saved[name] for name in wide if live[name].shape == saved[name].shape})

    def lacks_optimizers(self) -> bool:
        return not self._loaded.get("optimizer_states")

    def progress_was_changed(self) -> bool:
        return _progress(self._loaded) != self._progress


def _progress(checkpoint: State) -> str:
    loop = (checkpoint.get("loops") or {}).get("fit_loop", {})
    return digest([loop.get("epoch_progress"), loop.get("epoch_loop.batch_progress")])
