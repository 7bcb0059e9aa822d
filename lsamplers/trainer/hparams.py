"""Keeping `save_hyperparameters()` from making a checkpoint that cannot be loaded again."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from omegaconf import Container, DictConfig, ListConfig, base, nodes

from lsamplers.core.stored import State
from lsamplers.loading.loader import ResumableLoader
from lsamplers.samplers.base import ResumableSampler

_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")


def drop_samplers(checkpoint: State, datamodule: Any) -> None:
    """As if they were named in `ignore`; their state is saved elsewhere. So too the datasets of our own DataModule."""
    datasets = getattr(datamodule, "_unsaved_datasets", ())
    for key in _KEYS:
        if type(checkpoint.get(key)) is dict:
            checkpoint[key] = {
                name: value
                for name, value in checkpoint[key].items()
                if not _holds(value, ResumableSampler | ResumableLoader) and not any(value is each for each in datasets)
            }


def allow_configs(*owners: Any) -> None:
    """Let `weights_only=True` load OmegaConf's containers, if these objects save any. They hold data and no code."""
    if any(_holds(getattr(owner, "hparams", None), Container) for owner in owners):
        allow_config_classes()


def allow_config_classes() -> None:
    values = [cls for cls in vars(nodes).values() if isinstance(cls, type) and issubclass(cls, nodes.ValueNode)]
    containers = [DictConfig, ListConfig, base.ContainerMetadata, base.Metadata, defaultdict]
    torch.serialization.add_safe_globals([*values, *containers, Any, dict, list, int])


def _holds(value: Any, kind: Any) -> bool:
    if isinstance(value, kind):
        return True
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return not isinstance(value, Container) and any(_holds(item, kind) for item in inner)
