"""Checkpointable samplers for Lightning: a resumed run is bit-identical to one that never stopped."""

from typing import TYPE_CHECKING, Any

from lsamplers.config import sampler_from_config
from lsamplers.errors import ConfigError, StateMismatchError
from lsamplers.loading.arrays import ArrayDataset
from lsamplers.loading.loader import ResumableLoader
from lsamplers.permutation import Indices, permute
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.basic import RandomSampler, SequentialSampler
from lsamplers.samplers.batch import BatchSampler
from lsamplers.samplers.bucket import BucketSampler
from lsamplers.samplers.endless import EndlessBatchSampler
from lsamplers.samplers.fixed_batches import EpochBatchSampler, SimpleBatchSampler
from lsamplers.samplers.m_per_class import MPerClassSampler
from lsamplers.samplers.mixture import MixtureSampler
from lsamplers.samplers.stream import StreamSampler
from lsamplers.samplers.weighted import WeightedSampler
from lsamplers.samplers.wrapped import WrappedSampler
from lsamplers.trainer.mixin import ResumableMixin

if TYPE_CHECKING:
    from lsamplers.trainer.datamodule import ResumableDataModule

__version__ = "0.1.0"
__all__ = [
    "ArrayDataset",
    "BatchSampler",
    "BucketSampler",
    "ConfigError",
    "EndlessBatchSampler",
    "EpochBatchSampler",
    "Indices",
    "MPerClassSampler",
    "MixtureSampler",
    "RandomSampler",
    "ResumableDataModule",
    "ResumableLoader",
    "ResumableMixin",
    "ResumableSampler",
    "SequentialSampler",
    "SimpleBatchSampler",
    "StateMismatchError",
    "StreamSampler",
    "WeightedSampler",
    "WrappedSampler",
    "permute",
    "sampler_from_config",
]


def __getattr__(name: str) -> Any:
    # Importing Lightning takes seconds, which a plain loop and every spawned worker can do without.
    if name == "ResumableDataModule":
        from lsamplers.trainer.datamodule import ResumableDataModule

        return ResumableDataModule
    raise AttributeError(f"module 'lsamplers' has no attribute {name!r}")
