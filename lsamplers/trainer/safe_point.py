"""A place from which training can continue as if it had never stopped."""

from dataclasses import asdict, dataclass
from enum import Enum

from lsamplers.stored import State


class Owed(Enum):
    """The first thing that Lightning has yet to do."""

    EPOCH_START = "epoch_start"
    NEXT_BATCH = "next_batch"  # or the epoch's end, after its last batch
    VALIDATION = "validation"  # if one is due, and then the step's plateau schedulers
    STEP_END = "step_end"  # those schedulers
    EPOCH_PLATEAU = "epoch_plateau"  # all of the epoch's hooks have run


@dataclass(frozen=True)
class SafePoint:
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

    def state(self) -> State:
        return {**asdict(self), "owed": self.owed.value}

    @classmethod
    def from_state(cls, state: State) -> "SafePoint":
        return cls(**{**state, "owed": Owed(state["owed"])})
