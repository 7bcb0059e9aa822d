"""What a Lightning checkpoint holds of ours, as typed values. The only reader and writer of that format."""

from dataclasses import dataclass, field, fields
from enum import Enum
from itertools import chain
from typing import Any, NamedTuple

import torch

from lsamplers.core.errors import StateMismatchError
from lsamplers.core.stored import State, check_format, check_seal, seal
from lsamplers.loading import state as loader_state

KEY = "lsamplers"
_UNSEALED = ("loaders", "per_rank", "tensors")  # the first two have seals of their own
_ENVELOPE = ("version", "seal", "tensor_names", "rank_counts")
_BY_RANK = {"by_rank": True}
_IF_DIFFERENT = {"by_rank": True, "is_mostly_equal": True}  # empty unless the ranks differ
Tensors = dict[str, torch.Tensor]


class Owed(Enum):
    """The first thing that Lightning has yet to do."""

    EPOCH_START = "epoch_start"
    NEXT_BATCH = "next_batch"  # or the epoch's end, after its last batch
    VALIDATION = "validation"  # if one is due, and then the step's plateau schedulers
    STEP_END = "step_end"  # those schedulers
    EPOCH_PLATEAU = "epoch_plateau"  # all of the epoch's hooks have run


class SafePoint(NamedTuple):
    """A place from which training can continue as if it had never stopped."""

    owed: Owed
    epoch: int
    batch: int  # done in this epoch
    fetched: int  # the same, unless training_step takes its own batches from `dataloader_iter`
    total_batches: int
    logger_step: int
    global_step: int
    was_last_batch: bool

    @property
    def inside_epoch(self) -> bool:
        return self.owed not in (Owed.EPOCH_START, Owed.EPOCH_PLATEAU)


class Passes(NamedTuple):
    """How far a loader is in this epoch."""

    done: int = 0  # batches handed over in this pass
    cycles: int = 0  # passes finished, beside a longer loader
    skipping: int = 0  # batches yet to skip
    start_skips: int = 0  # batches that on_train_epoch_start asked to skip


@dataclass
class RunState:
    """A new entry needs a default, which is what older checkpoints get."""

    point: SafePoint
    stopped: bool = False  # inside an epoch, whose end Lightning then acted out
    inexact: str | None = None  # why the checkpoint matches no safe point
    ranks: int = 0  # that were training; 0 if that is not known
    data_seeds: list[int] = field(default_factory=list)
    step_seeds: list[int] = field(default_factory=list)

    loaders: dict[str, State] = field(default_factory=dict)
    passes: dict[str, Passes] = field(default_factory=dict)
    per_rank: dict[str, list[State]] = field(default_factory=dict)  # where each rank has data of its own
    behind: dict[str, list[int]] = field(default_factory=dict)  # batches that each of those states lacks

    # The parts' entries. Those by rank are saved with this rank's alone, and then gathered.
    tensors: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)
    gradient_sums: list[str] = field(default_factory=list, metadata=_BY_RANK)
    inner_optimizers: dict[str, State] = field(default_factory=dict)
    unbegun_optimizers: list[int] = field(default_factory=list)
    switches: dict[str, bool] = field(default_factory=dict)
    metrics: Tensors = field(default_factory=dict)
    logged: Tensors = field(default_factory=dict)
    shown: dict[str, float] = field(default_factory=dict)
    validation_steps: dict[int, int] = field(default_factory=dict)
    sums: list[dict[str, State]] = field(default_factory=list, metadata=_BY_RANK)
    metric_objects: list[dict[str, State]] = field(default_factory=list, metadata=_BY_RANK)
    owed_resets: list[str] = field(default_factory=list)
    generators: list[State] = field(default_factory=list, metadata=_BY_RANK)
    build_generators: list[State] = field(default_factory=list, metadata=_BY_RANK)
    own_buffers: list[Tensors] = field(default_factory=list, metadata=_BY_RANK)
    cursors: dict[str, State] = field(default_factory=dict)
    own_cursors: list[dict[str, State]] = field(default_factory=list, metadata=_IF_DIFFERENT)
    own_states: list[State] = field(default_factory=list, metadata=_IF_DIFFERENT)
    replicas: list[str] = field(default_factory=list, metadata=_IF_DIFFERENT)
    hook_states: str | None = None
    own_numbers: dict[str, list[float]] = field(default_factory=dict)
    annealed: dict[str, list[float]] = field(default_factory=dict)
    savers: list[str] = field(default_factory=list)
    saved_step: list[str] = field(default_factory=list)
    owed_turns: dict[str, State] = field(default_factory=dict)
    put_off_saves: list[str] = field(default_factory=list)
    bucket_order: list[str] | None = None
    platform: dict[str, str] = field(default_factory=dict)
    filled_lists: list[str] = field(default_factory=list)
    side_loaders: list[str] = field(default_factory=list)
    early_stops: list[str] = field(default_factory=list)
    validation_due: bool = False
    validation_interval: int | None = None
    seconds_since_validation: float | None = None
    loader_epochs: list[int | None] = field(default_factory=lambda: [None, None])


BY_RANK = [entry.name for entry in fields(RunState) if entry.metadata]
IF_DIFFERENT = [entry.name for entry in fields(RunState) if entry.metadata == _IF_DIFFERENT]


def write(checkpoint: State, state: RunState) -> None:
    point = {**state.point._asdict(), "owed": state.point.owed.value}
    passes = {name: list(each) for name, each in state.passes.items()}
    outline = {"tensor_names": sorted(state.tensors), "rank_counts": _counts(state.per_rank)}  # of what is not sealed
    checkpoint[KEY] = seal({**vars(state), "point": point, "passes": passes, **outline}, *_UNSEALED)


def _counts(per_rank: dict[str, list[State]]) -> dict[str, int]:
    return {name: len(states) for name, states in per_rank.items()}


def read(checkpoint: State) -> RunState | None:
    """None for a checkpoint that was written without us."""
    if KEY not in checkpoint:
        return None
    saved: Any = checkpoint[KEY]
    check_format("run", saved, ("point", *_UNSEALED))
    check_seal("run", saved, *_UNSEALED)
    _check_unsealed(saved)
    entries = {name: value for name, value in saved.items() if name not in _ENVELOPE}
    point = SafePoint(**{**saved["point"], "owed": Owed(saved["point"]["owed"])})
    passes = {name: Passes(*each) for name, each in saved["passes"].items()}
    return RunState(**{**entries, "point": point, "passes": passes})


def _check_unsealed(saved: State) -> None:
    loaders, per_rank, tensors = (saved[name] for name in _UNSEALED)
    is_whole = (
        all(isinstance(each, dict) for each in (loaders, per_rank, tensors))
        and loaders.keys() == saved["passes"].keys()
        and all(isinstance(states, list) for states in per_rank.values())
        and saved.get("rank_counts") in (None, _counts(per_rank))
        and all(isinstance(each, torch.Tensor) for each in tensors.values())
        and tensors.keys() == set(saved.get("tensor_names", tensors))
    )
    if not is_whole:
        raise StateMismatchError("The run's state is damaged: its loaders or tensors are. Use an earlier checkpoint.")
    for state in (*loaders.values(), *chain.from_iterable(per_rank.values())):
        loader_state.read(state)


def format_of(checkpoint: State) -> int:
    return int(checkpoint[KEY]["version"])
