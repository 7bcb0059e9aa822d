"""All that a loop or a run knows of a loader. Each way of reading and resuming one is a subclass."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

import torch

from lsamplers.core import group
from lsamplers.core.errors import StateMismatchError
from lsamplers.core.stored import State
from lsamplers.loading import state as loader_state
from lsamplers.loading.original import Original
from lsamplers.loading.workers import FETCH_OPTIONS, Workers, with_defaults
from lsamplers.samplers import moves
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.position import Position

S = TypeVar("S", bound="Source")


class Fit(Enum):
    """How a loaded state fitted."""

    SAME = auto()
    RECUT = auto()  # the same samples are left, in other batches
    RESTARTED = auto()


class Source(ABC):
    kind: ClassVar[str]
    """Its name in a state."""
    resumes = "by position"
    """How, for the log."""
    ends_with_shortest = False
    """Whether ranks have to tell each other that their data has run out."""
    loads_freely = True
    """Whether a state may be loaded early and again, because that does nothing to the user's objects."""
    levels_ranks = True
    """Whether ranks whose lengths differ are given equally many steps."""
    can_be_recut = False
    """Whether `batch_size` may be set."""
    batch_size: Any = None

    def __init__(self, dataset: Any, options: dict[str, Any], sampler: ResumableSampler | None = None) -> None:
        self.dataset, self.options, self.sampler = dataset, options, sampler
        self.position = Position() if sampler is None else moves.position_of(sampler)
        self.replay_rng, self.on_mismatch = True, "error"
        self.rank, self.world_size = 0, 1  # among the ranks that get different data
        self.asked_place: tuple[int, int] | None = None  # the user's choice of those two
        self.splits_itself = False  # the user has given each rank data of its own
        self.per_rank = False  # each rank has an order and a state of its own
        self.generator: torch.Generator | None = None  # the user's, which supplies the seed
        self.shuffled_by_lightning = False
        self.fetch_seed: int | None = None  # None follows the order's
        self.fetch_seed_is_explicit = False
        self.step_salt: int | None = 0  # sets a plain loop's steps apart from other loaders'; None until it is read
        self.awaited_seed: str | None = None  # since when a seed of the user's counts for those steps
        self.repeated_skips = 0  # batches already skipped by a hook that a resume is running again
        self.original: Original | None = None  # the DataLoader that it was adopted from
        self.outlives_reloads = False  # the user's objects were there before the loaders were asked for
        self.is_resumed = False  # it was built for a resume
        self.is_shielded = False  # its workers outlast a signal to the whole job, though no Trainer moves it
        self.is_with_all_processes = False  # they read and save it together, though no Trainer moves it
        self.is_mark = False
        self._seed = torch.initial_seed()  # where no sampler holds it
        self._workers: Workers | None = None

    # What each kind defines

    @abstractmethod
    def length(self) -> int | None:
        """Batches in a whole pass."""

    @abstractmethod
    def read(self) -> Iterator[Any]:
        """The rest of this pass. Each batch moves the position as it is handed over."""

    @abstractmethod
    def _describe(self) -> State:
        """The state's entries that only this kind has."""

    @abstractmethod
    def _load(self, state: Mapping[str, Any]) -> None:
        """Continue from an intact state of this kind, or raise `StateMismatchError` and change nothing."""

    # What a kind may refine

    def batches_done(self) -> int:
        return self.position.cursor

    def items_done(self) -> int:
        """What a plain loop's steps are seeded from."""
        return self.position.cursor

    def skip(self, batches: int) -> int:
        """Step over that many, or to the end of the pass. Returns how many that was."""
        return sum(1 for _ in zip(range(batches), self.read(), strict=False))

    def refresh(self, force: bool = False) -> None:  # noqa: B027 (optional)
        """Take note of what the user has changed. Only a pass that has not begun is affected."""

    def announce(self, epoch: int) -> None:  # noqa: B027 (optional)
        """A Trainer's epoch is about to start, and its hooks come next. Lightning would call `set_epoch` now."""

    def catch_up(self) -> Iterator[None]:
        """Replay to a loaded position, with a turn for the caller on the way. `read` does so by itself."""
        return iter(())

    def fetches_by_generator(self) -> bool:
        """Whether the user's generator alone decides which ranks draw alike while they read."""
        return False

    def seeded_generators(self) -> list[object]:
        """The private ones that its fetches seed in this process, and that the end of a pass puts back."""
        return []

    def users_objects(self) -> list[Any]:
        """Those whose state it saves."""
        return []

    def _end_pass(self) -> None:  # noqa: B027 (optional)
        """Called before the position leaves a pass."""

    def _require_place(self, state: Mapping[str, Any]) -> None:
        loader_state.require_same_place(state, self.rank if self.per_rank else None, self.world_size)

    def open(self, name: str, together: bool) -> None:  # noqa: B027 (optional)
        """Get ready to read a pass. `together` says that every process is making this call."""

    def agree_early(self, name: str) -> bool:
        """Settle with all processes what the first pass needs, if that can be done long before it."""
        return False

    def repeats_when_short(self) -> bool:
        """Whether it may begin its pass again while another rank has more data."""
        return False

    def next_pass(self) -> None:
        """Start over in a new order, leaving any waiting reset for the epoch's end."""
        self._end_pass()
        self.position.move_to(self.position.epoch + 1, 0)

    def finish_epoch(self) -> None:
        self._end_pass()
        if self.sampler is None:
            self.position.move_to(self.position.epoch + 1, 0)
        else:
            moves.finish_epoch(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.position.epoch:
            self.position.move_to(epoch, 0)

    def rewind(self, epoch: int = 0) -> None:
        """Forget what has been read."""
        self.position.move_to(epoch, 0)

    def guess_position(self, epoch: int, batches: int) -> None:
        """Stand as near as is known to where a checkpoint without a state was written."""
        self.rewind(epoch)

    def _restart(self, state: Mapping[str, Any]) -> None:
        """Begin the epoch of a state that does not fit afresh."""
        self.rewind(state["epoch"])

    def _take_over(self, state: Mapping[str, Any]) -> None:
        """Follow, between epochs, a loader that this one was built to replace. What is new here wins."""
        self._restart(state)

    def mark(self: S) -> S:
        """A copy that stands still and has no workers. It is cheap; the costly work waits for its `state`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _workers=None, is_mark=True)
        twin.sampler = None if self.sampler is None else moves.trial_copy(self.sampler)
        twin.position = self.position.copy() if twin.sampler is None else moves.position_of(twin.sampler)
        return twin

    def bookmark(self) -> Callable[[], "Source"]:
        """For the mark of this moment, which is asked for before anything but reading changes the source, or never."""
        twin = self.mark()
        return lambda: twin

    def take_changes(self: S, live: S) -> None:
        """For a mark: add what has been asked of its source since."""
        self.position.changes = live.position.changes

    def close(self) -> None:
        if self._workers is not None:
            self._workers.stop()
            self._workers = None

    # What all kinds share

    @property
    def seed(self) -> int:
        return self._seed if self.sampler is None else self.sampler.seed

    def suggest_seed(self, seed: int) -> None:
        if self.sampler is not None:
            moves.suggest_seed(self.sampler, seed)
        elif not self.fetch_seed_is_explicit:
            self._seed = seed

    def follow_options(self, changed: State) -> None:
        """Fetch with those of these settings that are options of DataLoader."""
        if options := {name: value for name, value in changed.items() if name in FETCH_OPTIONS}:
            self.close()
            self.options = with_defaults({**self.options, **options})

    def seed_for_fetches(self) -> int:
        return self.seed if self.fetch_seed is None else self.fetch_seed

    def take_place(self, in_trainer: tuple[int, int] | None) -> None:
        """Settle which share of the data is this rank's."""
        around, unsplit = in_trainer or (group.process_rank(), group.process_count()), self.asked_place == (0, 1)
        self.rank, self.world_size = around if unsplit and in_trainer else self.asked_place or around
        self.per_rank = self.world_size > 1 and (unsplit or self.splits_itself)

    def look(self) -> Iterator[Any]:
        """This pass from its start, for somebody other than the training loop. Nothing is moved or seeded."""
        twin = self.mark()
        twin.replay_rng = twin.is_mark = False
        twin.position.move_to(twin.position.epoch, 0)
        try:
            yield from twin.read()
        finally:
            twin.close()

    def state(self, step_seeds: list[int]) -> State:
        shared = {
            "kind": self.kind,
            "epoch": self.position.epoch,
            "batch": self.batches_done(),
            "batch_size": self.batch_size,
            "world_size": self.world_size,
            "rank": self.rank if self.per_rank else None,  # otherwise the state is the same on every rank
            "seed": self.seed,
            "fetch_seed": self.fetch_seed,
            "step_seeds": list(step_seeds),
            "step_salt": self.step_salt,
            "awaited_seed": self.awaited_seed,
            "skipping": self.position.changes.skip,
        }
        return loader_state.sealed({"sampler": None, **shared, **self._describe()})

    def load(self, saved: Any, name: str, reloaded: bool = False) -> Fit:
        """With `reloaded`, the loader was built anew on purpose, and anything goes."""
        state, fit = loader_state.read(saved), Fit.SAME
        try:
            if reloaded:
                self._take_over(state)
            else:
                loader_state.require_kind(state, self.kind)
                self._require_place(state)
                self._load(state)
        except StateMismatchError as error:
            if self.on_mismatch != "restart":
                raise StateMismatchError(f"{name} cannot continue. {error}") from None
            self._restart(state)
            fit = Fit.RESTARTED
            warnings.warn(f"{name} begins a fresh pass. {str(error).rsplit('. ', 1)[0]}.", stacklevel=3)
        if self.sampler is None:
            self.suggest_seed(state["seed"])
        if not self.fetch_seed_is_explicit:
            self.fetch_seed = state["fetch_seed"]
        self.step_salt = state.get("step_salt", 0)
        self.position.queue(skip=state["skipping"] if fit is Fit.SAME else 0)
        same_cut = (state["batch_size"], state["world_size"]) == (self.batch_size, self.world_size)
        return Fit.RECUT if fit is Fit.SAME and not (same_cut and state["batches"] in (None, self.length())) else fit

    def __getstate__(self) -> State:
        return {**vars(self), "_workers": None}

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        if self.sampler is not None:
            self.position = moves.position_of(self.sampler)
