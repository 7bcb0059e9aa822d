"""Averaged weights, which hooks swap in for a validation and copy in when training ends."""

from typing import Any

import torch

from lsamplers.trainer import internals
from lsamplers.trainer.buffers import Tensors, copied_to
from lsamplers.trainer.snapshot import hooked_callbacks

_OPENING = ("on_validation_start", "on_validation_epoch_start")
_CLOSING = ("on_validation_epoch_end", "on_validation_end")


def stock_averagers(trainer: Any) -> list[Any]:
    kind = getattr(internals.lightning_module(trainer, "callbacks"), "WeightAveraging", ())  # from Lightning 2.6 on
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def live_weights(trainer: Any) -> Tensors:
    """A copy of what a stock callback is about to replace with its average, and a longer run would train on from."""
    module, replaced = trainer.lightning_module, bool(stock_averagers(trainer))
    weights: Tensors = (
        copied_to("cpu", dict(module.named_parameters()) | dict(module.named_buffers())) if replaced else {}
    )
    return weights


def put_average_in(trainer: Any) -> None:
    """What the stock callbacks do in on_train_end."""
    module, swa = trainer.lightning_module, internals.lightning_module(trainer, "callbacks").StochasticWeightAveraging
    # With BatchNorm, SWA's average went in before its extra epoch.
    pending = [
        each for each in trainer.callbacks if isinstance(each, swa) and not each.pl_module_contains_batch_norm(module)
    ]
    for callback in filter(internals.has_averaged, stock_averagers(trainer) + pending):
        callback.on_train_end(trainer, module)


def _surrounds_validation(thing: Any) -> bool:
    return all(any(internals.overrides(thing, hook) for hook in hooks) for hooks in (_OPENING, _CLOSING))


class Swap:
    """Watches a few values of each parameter over one validation, because writes through `.data` leave no trace."""

    def __init__(self, trainer: Any, by_callback: bool) -> None:
        self.trainer, self.by_callback = trainer, by_callback
        self._before = self._sample()

    @classmethod
    def if_possible(cls, trainer: Any) -> "Swap | None":
        by_callback = any(map(_surrounds_validation, hooked_callbacks(trainer, _OPENING)))
        possible = by_callback or _surrounds_validation(trainer.lightning_module)
        return cls(trainer, by_callback) if possible and not internals.shards_parameters(trainer) else None

    def _sample(self) -> str:
        plain = (each for each in self.trainer.lightning_module.parameters() if type(each) is torch.nn.Parameter)
        readable = (each for each in plain if each.is_floating_point() and not (each.is_sparse or each.is_meta))
        return repr([each.detach().flatten()[:8].tolist() for each in readable])  # as text, NaN equals NaN

    def is_in_effect(self) -> bool:
        return self._sample() != self._before

    def undo_if_stock(self) -> None:
        for callback in stock_averagers(self.trainer) if self.is_in_effect() else ():
            callback.on_validation_epoch_end(self.trainer, self.trainer.lightning_module)
