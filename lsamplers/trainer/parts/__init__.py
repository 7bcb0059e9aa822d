"""The things beside the data that a resume brings back, a file for each."""

from lsamplers.trainer.parts.averages import Averages
from lsamplers.trainer.parts.base import Part
from lsamplers.trainer.parts.callback_states import CallbackStates
from lsamplers.trainer.parts.datamodule_state import DataModuleState
from lsamplers.trainer.parts.early_stopping import EarlyStops
from lsamplers.trainer.parts.generators import Generators
from lsamplers.trainer.parts.inner_optimizers import InnerOptimizers
from lsamplers.trainer.parts.logs import Logs
from lsamplers.trainer.parts.metric_objects import MetricObjects
from lsamplers.trainer.parts.metrics import CallbackMetrics
from lsamplers.trainer.parts.model.annealed import Annealed
from lsamplers.trainer.parts.model.buffers import Buffers
from lsamplers.trainer.parts.model.cursors import Cursors
from lsamplers.trainer.parts.model.extra_state import ExtraState
from lsamplers.trainer.parts.model.frozen_layers import FrozenLayers
from lsamplers.trainer.parts.model.gradients import PendingGradients
from lsamplers.trainer.parts.model.parameters import Parameters
from lsamplers.trainer.parts.model.unsaved_buffers import UnsavedBuffers
from lsamplers.trainer.parts.model_checkpoints import ModelCheckpoints
from lsamplers.trainer.parts.notices import DeepSpeedWindow, Platform, Pruning, SideLoaders, StepOutputs
from lsamplers.trainer.parts.optimization import Optimization
from lsamplers.trainer.parts.own_entries import OwnEntries
from lsamplers.trainer.parts.own_numbers import OwnNumbers
from lsamplers.trainer.parts.ranks.ddp_buckets import DdpBuckets
from lsamplers.trainer.parts.ranks.own_states import OwnStates
from lsamplers.trainer.parts.ranks.replicas import Replicas
from lsamplers.trainer.parts.schedules import Schedules
from lsamplers.trainer.parts.sums import Sums

# They are called in this order. OwnEntries comes first, because the user's on_load_checkpoint may touch anything.
PARTS: list[type[Part]] = [
    OwnEntries,
    Averages,
    Parameters,
    PendingGradients,
    Buffers,
    UnsavedBuffers,
    Cursors,
    OwnNumbers,
    Annealed,
    Generators,
    DataModuleState,
    CallbackStates,
    Optimization,
    InnerOptimizers,
    ExtraState,
    FrozenLayers,
    CallbackMetrics,
    Logs,
    OwnStates,
    EarlyStops,
    Sums,
    MetricObjects,
    ModelCheckpoints,
    DdpBuckets,
    Replicas,
    Schedules,
    Platform,
    Pruning,
    DeepSpeedWindow,
    StepOutputs,
    SideLoaders,
]
