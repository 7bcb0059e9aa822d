"""What the loader asks of the two ways to read a dataset: by index, and as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from lsamplers.loading.workers import Workers
from lsamplers.samplers.base import ResumableSampler
from lsamplers.stored import State

R = TypeVar("R", bound="Reader")


class Reader(ABC):
    sampler: ResumableSampler  # holds the epoch and the cursor
    batch_size: int | None

    def __init__(self, dataset: Any, options: dict[str, Any], replay_rng: bool) -> None:
        self.dataset, self.options, self.replay_rng = dataset, options, replay_rng
        self.rank, self.world_size = 0, 1  # among the ranks that get different data
        self.per_rank = False  # each rank has an order and a state of its own
        self.fetch_seed: int | None = None  # None follows the sampler's
        self.shielded = False  # workers ignore signals meant for the job
        self._workers: Workers | None = None

    @abstractmethod
    def length(self) -> int | None:
        """Batches in a whole epoch."""

    @abstractmethod
    def batches_done(self) -> int: ...

    @abstractmethod
    def read(self) -> Iterator[Any]:
        """The rest of this epoch. Each batch moves the cursor as it is handed over."""

    @abstractmethod
    def skip(self, batches: int) -> None: ...

    @abstractmethod
    def describe(self) -> State:
        """The state's entries that stay the same from one step to the next."""

    @abstractmethod
    def load(self, state: Mapping[str, Any]) -> None:
        """Continue from an intact state, or raise `StateMismatchError` and change nothing."""

    @abstractmethod
    def restart(self, state: Mapping[str, Any]) -> None:
        """Begin the epoch of a state that does not fit afresh."""

    @abstractmethod
    def take_over(self, state: Mapping[str, Any]) -> None:
        """Follow, between epochs, a loader that this one was built to replace. What is new here wins."""

    def progress(self) -> State:
        """The state's entries that change with every step, beside the sampler's cursor."""
        return {"batch": self.batches_done()}

    def revision(self) -> tuple[Any, ...]:
        """Objects of which one is replaced whenever `describe()` or the sampler's state has more to tell."""
        return self.sampler.epoch, self.sampler.waiting_reset()

    def place(self, rank: int, world_size: int, per_rank: bool) -> None:
        self.rank, self.world_size, self.per_rank = rank, world_size, per_rank

    def refresh(self, force: bool = False) -> None:  # noqa: B027 (optional)
        """Take note of what the user has changed. Only an untouched epoch is affected."""

    def begin_epoch(self, on_all_ranks: bool) -> None:  # noqa: B027 (optional)
        """Get ready to read. `on_all_ranks` says that every process is making this call."""

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def rewind(self) -> None:
        """Go back to the very beginning."""
        self.sampler.move_to(0, 0)

    def next_pass(self) -> None:
        """Start over in a new order, leaving any waiting reset for later."""
        self.sampler.move_to(self.sampler.epoch + 1, 0)

    def finish_epoch(self) -> None:
        self.sampler.finish_epoch()

    def copy_waiting_changes(self: R, other: R) -> None:
        self.sampler.defer_reset(other.sampler.waiting_reset())

    def glance(self) -> Iterator[Any]:
        """This epoch from its start, for somebody other than the training loop. Nothing is moved or seeded."""
        twin = self.detached()
        twin.replay_rng = False
        twin.sampler.move_to(twin.sampler.epoch, 0)
        try:
            yield from twin.read()
        finally:
            twin.stop_workers()

    def stop_workers(self) -> None:
        if self._workers is not None:
            self._workers.stop()
            self._workers = None

    def detached(self: R) -> R:
        """A copy that moves on its own, without workers."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), sampler=self.sampler.detached(), _workers=None)
        return twin

    def __getstate__(self) -> State:
        return {**vars(self), "_workers": None}
