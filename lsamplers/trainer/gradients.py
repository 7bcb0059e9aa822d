"""Gradients that one optimizer is still gathering when another has stepped, which makes a safe point."""

from typing import Any

import torch

from lsamplers.trainer import internals
from lsamplers.trainer.buffers import Tensors


def _stamp(gradient: torch.Tensor) -> tuple[int, int]:
    return gradient.data_ptr(), gradient._version


class PendingGradients:
    def __init__(self, trainer: Any) -> None:
        module = trainer.lightning_module
        possible = not module.automatic_optimization and len(trainer.optimizers) > 1
        self._parameters = (
            dict(module.named_parameters()) if possible and not internals.shards_parameters(trainer) else {}
        )
        self._versions = {name: parameter._version for name, parameter in self._parameters.items()}
        self._stamps: dict[str, tuple[int, int]] = {}

    def look(self) -> None:
        """After a step. The gradient of a parameter that has just moved is used up."""
        self._stamps = {}
        for name, parameter in self._parameters.items():
            if (
                parameter.grad is not None
                and not parameter.grad.is_sparse
                and parameter._version == self._versions[name]
            ):
                self._stamps[name] = _stamp(parameter.grad)
            self._versions[name] = parameter._version

    def _live(self) -> Tensors:
        """Those that were cleared since are left out: a replayed step will clear them too."""
        gradients = {name: self._parameters[name].grad for name in self._stamps}
        return {name: each for name, each in gradients.items() if each is not None}

    def saved(self) -> Tensors:
        return {name: gradient.detach().to("cpu", copy=True) for name, gradient in self._live().items()}

    def were_added_to(self) -> bool:
        stamps = ((_stamp(gradient), self._stamps[name]) for name, gradient in self._live().items())
        return any(now[0] == then[0] and now[1] > then[1] for now, then in stamps)

    def restore(self, saved: Tensors) -> None:
        for name in saved.keys() & self._parameters.keys():
            parameter = self._parameters[name]
            parameter.grad = saved[name].to(parameter.device, copy=True)
            self._stamps[name] = _stamp(parameter.grad)
