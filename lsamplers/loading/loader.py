"""A DataLoader that can stop after any batch and continue with the same samples and the same randomness."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lsamplers import ranks
from lsamplers.errors import StateMismatchError, flag, one_of, whole_number
from lsamplers.loading import loader_state, side_by_side
from lsamplers.loading.arguments import Arguments, indexed_reader, stream_reader
from lsamplers.loading.indexed import IndexedReader
from lsamplers.loading.reader import Reader
from lsamplers.loading.streams import StreamReader
from lsamplers.loading.workers import FETCH_OPTIONS
from lsamplers.permutation import derive_key
from lsamplers.samplers.base import ResumableSampler, read_seed
from lsamplers.samplers.batch import BatchSampler, agree_without_group
from lsamplers.seeding import distinct_seeds, own_seed, seed_step
from lsamplers.stored import State

STATE_FOLLOWS = ContextVar("STATE_FOLLOWS", default=False)
"""Set while loaders are built for a resume, whose state may bring the arrays that fit the dataset."""


class ResumableLoader:
    """Takes DataLoader's arguments, and runs a DataLoader inside.

    It is not a subclass, because Lightning would rebuild one under DDP and so shard it twice.

    Args:
        seed: for the order and the augmentation. None follows `torch.manual_seed` as it is now.
        rank, world_size: None takes them from the Trainer, else from `torch.distributed`.
        pad: fill the last step with repeats, so that all ranks have equal shapes.
        replay_rng: seed the global generators from the position before each fetch and each step.
        on_mismatch: "restart" begins a fresh pass where a state does not fit, and "error" raises.
        trust_stream_state: resume a stream from its own `state_dict` and not by fast-forwarding.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
        replay_rng: bool = True,
        on_mismatch: str = "error",
        trust_stream_state: bool = False,
    ) -> None:
        passed = locals()
        arguments = Arguments(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last).unwrapped()
        arguments.check()
        if not in_order:
            raise ValueError("in_order is False, which makes the order depend on timing. Leave it out.")
        whole_number("num_workers", num_workers)
        # DataLoader checks its own options and fills in their defaults.
        template = DataLoader((), 1 if arguments.collated else None, **{name: passed[name] for name in FETCH_OPTIONS})  # type: ignore[arg-type, var-annotated]
        options = {name: getattr(template, name) for name in FETCH_OPTIONS}
        self.reader: Reader
        if isinstance(dataset, IterableDataset):
            self.reader = stream_reader(arguments, options, flag("replay_rng", replay_rng))
        else:
            self.reader = indexed_reader(arguments, options, flag("replay_rng", replay_rng), flag("pad", pad))
        self.on_mismatch, self.trust_stream_state = on_mismatch, trust_stream_state
        self.generator = generator or getattr(arguments.given, "generator", None)
        self.seed = None if seed is None else read_seed(seed)
        self.step_seeds = [torch.initial_seed()]
        self.skipping = 0  # batches that a Trainer has yet to step over
        self.already_skipped = 0  # by a hook that a resume is running again
        self.own_data = self.reader.per_rank
        self.adopted_from: Any = None
        self.shuffled_by_lightning = False
        self._seeds_agreed = False
        self._is_new = True  # nothing has been read in its order
        self._read_in: int | None = None  # the epoch of the last loop, unless a load or skip has moved on since
        self._choose_seed()
        self._place = self._explicit_place(rank, world_size)
        self._trainer_place: tuple[int, int] | None = None
        self._take_place()
        agree_without_group(self.reader.sampler, self.world_size)
        try:
            self.reader.refresh(force=True)
        except ValueError:
            if not STATE_FOLLOWS.get():
                raise

    def _choose_seed(self) -> None:
        sampler = self.reader.sampler
        if self.seed is not None:
            sampler.suggest_seed(self.seed)
            sampler.seed_is_explicit, self.reader.fetch_seed = True, self.seed
        elif isinstance(self.generator, torch.Generator):
            sampler.suggest_seed(self.generator.initial_seed())

    def _explicit_place(self, rank: int | None, world_size: int | None) -> tuple[int, int] | None:
        if rank is None and world_size is None:
            batches = self.batch_sampler
            return (batches.rank, batches.world_size) if batches is not None and batches.place_is_explicit else None
        world_size = ranks.process_count() if world_size is None else whole_number("world_size", world_size, low=1)
        if rank is None and world_size not in (1, ranks.process_count()):
            raise ValueError(f"world_size is {world_size}, but rank is None. Pass the rank too.")
        rank = (ranks.process_rank() if world_size > 1 else 0) if rank is None else rank
        return whole_number("rank", rank, high=world_size - 1), world_size

    def place_under_trainer(self, rank: int, world_size: int) -> None:
        self._trainer_place = rank, world_size
        self._take_place()

    def _take_place(self) -> None:
        around = self._trainer_place or (ranks.process_rank(), ranks.process_count())
        unsplit = self._place == (0, 1)
        if unsplit and self._trainer_place is None:
            self.reader.place(0, 1, False)
        else:
            rank, world_size = around if unsplit else self._place or around
            self.reader.place(rank, world_size, world_size > 1 and (unsplit or self.own_data))

    # What DataLoader shows

    @property
    def dataset(self) -> Any:
        return self.reader.dataset

    @property
    def batch_sampler(self) -> BatchSampler | None:
        return self.reader.batches if isinstance(self.reader, IndexedReader) else None

    @property
    def sampler(self) -> ResumableSampler | None:
        uncut_stream = isinstance(self.reader, StreamReader) and not self.reader.cut_by_item
        return None if uncut_stream else self.reader.sampler

    @property
    def batch_size(self) -> int | None:
        """Inside a Trainer's epoch, a new value waits for the next one."""
        return None if isinstance(self.reader, IndexedReader) and not self.reader.collated else self.reader.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        if isinstance(self.reader, StreamReader):
            raise ValueError(f"batch_size cannot become {batch_size}: it decides how a stream is dealt to the workers.")
        self.reader.batch_size = batch_size

    @property
    def drop_last(self) -> bool:
        return bool(getattr(self.reader if self.batch_sampler is None else self.batch_sampler, "drop_last", False))

    @property
    def on_mismatch(self) -> str:
        return self._on_mismatch

    @on_mismatch.setter
    def on_mismatch(self, value: str) -> None:
        self._on_mismatch = one_of("on_mismatch", value, "error", "restart")
        if isinstance(self.reader, StreamReader):
            self.reader.tolerant = value == "restart"

    @property
    def trust_stream_state(self) -> bool:
        return isinstance(self.reader, StreamReader) and self.reader.trust_state

    @trust_stream_state.setter
    def trust_stream_state(self, value: bool) -> None:
        if flag("trust_stream_state", value) and isinstance(self.reader, StreamReader):
            self.reader.trust_state = True

    rank = property(lambda self: self.reader.rank)
    world_size = property(lambda self: self.reader.world_size)
    epoch = property(lambda self: self.reader.sampler.epoch)
    replay_rng = property(lambda self: self.reader.replay_rng)

    def __getattr__(self, name: str) -> Any:
        if name in FETCH_OPTIONS:
            return self.reader.options[name]
        if not name.startswith("_") and hasattr(original := vars(self).get("adopted_from"), name):
            return getattr(original, name)  # what a subclass of DataLoader added
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FETCH_OPTIONS:
            self.reader.stop_workers()
            self.reader.options = {**self.reader.options, name: value}
        else:
            super().__setattr__(name, value)

    def __len__(self) -> int:
        if not self.reader.sampler.managed:
            self._take_place()
            if isinstance(self.reader, IndexedReader) and self.reader.looks_changed():
                self.reader.refresh()
        if (length := self.reader.length()) is None:
            raise TypeError("This loader has no length, because its stream has none.")
        return length

    def __del__(self) -> None:
        # Left to the cycle collector, workers lose their queues first and take five seconds each to stop.
        if "reader" in vars(self):
            self.reader.stop_workers()

    def __bool__(self) -> bool:
        return True

    # Reading

    def __iter__(self) -> Iterator[Any]:
        """The rest of this epoch. While a Trainer uses the loader, anybody else gets a look that moves nothing."""
        reader = self.reader
        if reader.sampler.managed:
            yield from reader.glance()
            return
        self._begin_epoch()
        epoch, seed = self.epoch, own_seed(self.step_seeds, self.rank)
        sampler, replay_rng = reader.sampler, reader.replay_rng
        if self._read_in == epoch and sampler.cursor and reader.batches_done() == reader.length():
            warnings.warn(
                f"This loop gets no batch: the last one took all of epoch {epoch} but stopped short of its end. "
                "Call loader.set_epoch(epoch) before each loop.",
                stacklevel=2,
            )
        self._read_in = epoch
        with side_by_side.being_read(reader, self.generator):
            for batch in reader.read():
                if replay_rng:
                    seed_step(derive_key(seed, epoch, sampler.cursor))
                yield batch
        if self.epoch == epoch:
            reader.finish_epoch()
            if replay_rng:
                seed_step(derive_key(seed, epoch, "end"))

    def _begin_epoch(self) -> None:
        reader = self.reader
        self._take_place()
        side_by_side.catch_up(reader)
        reader.refresh()
        together = reader.world_size == ranks.process_count() > 1
        if together and not self._seeds_agreed:
            seeds, steps = zip(*ranks.gather((reader.sampler.seed, own_seed(self.step_seeds, self.rank))), strict=True)
            self.step_seeds, self._seeds_agreed = distinct_seeds(list(steps)), True
            if not reader.per_rank:
                reader.sampler.suggest_seed(seeds[0])
        elif 1 < reader.world_size < ranks.process_count() and not (reader.per_rank or reader.sampler.seed_is_explicit):
            raise ValueError(
                f"seed is None, but world_size={reader.world_size} covers only some of the {ranks.process_count()} "
                "processes, so they cannot agree on one. Pass a seed."
            )
        if self._is_new and not reader.sampler.cursor:
            side_by_side.set_apart(reader, self.generator)
        self._is_new = False
        if together and isinstance(reader, IndexedReader) and not reader.per_rank:
            reader.require_agreement("the loader")
        reader.begin_epoch(together)

    def set_epoch(self, epoch: int) -> None:
        self.reader.set_epoch(epoch)

    def skip(self, n: int) -> None:
        """Step over the next `n` batches of this epoch. They are not read, unless they are a stream's."""
        self.reader.refresh()
        repeated = min(whole_number("n", n), self.already_skipped)
        n, length, self.already_skipped = n - repeated, self.reader.length(), self.already_skipped - repeated
        if length is not None and n > (left := length - self.reader.batches_done() - self.skipping):
            raise ValueError(f"n is {n}, but this epoch has {left} batches left. Skip the others in the next epoch.")
        if self.reader.sampler.managed:
            self.skipping += n
        else:
            self.reader.skip(n)
            self._read_in = None

    def indices_at(self, epoch: int, batch: int) -> list[int]:
        """This rank's samples in any batch, past or to come. Raises `ValueError` where they cannot be computed."""
        if not isinstance(self.reader, IndexedReader):
            raise ValueError("A stream has no indices.")
        if self.reader.looks_changed():
            self.reader.refresh()
        return self.reader.indices_at(whole_number("epoch", epoch), whole_number("batch", batch))

    # Saving

    def state_dict(self) -> State:
        return loader_state.describe(self.reader, self.step_seeds, self.skipping)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. If it does not fit, `on_mismatch` decides."""
        self._take_place()
        self.load(state, "The loader")
        self._is_new = not (self.epoch or self.reader.sampler.cursor)
        self._read_in = None

    def load(self, state: Mapping[str, Any], name: str, reloaded: bool = False) -> bool:
        """Whether `state` fitted. With `reloaded`, the loader was built anew on purpose, and anything goes."""
        loader_state.check_intact(state)
        fitted = True
        try:
            if reloaded:
                self.reader.take_over(state)
            else:
                loader_state.restore(self.reader, state)
        except StateMismatchError as error:
            if self.on_mismatch != "restart":
                raise StateMismatchError(f"{name} cannot continue. {error}") from None
            self.reader.restart(state)
            fitted = False
            warnings.warn(f"{name} begins a fresh pass. {str(error).rsplit('. ', 1)[0]}.", stacklevel=3)
        if self.seed is None:
            self.reader.fetch_seed = state["fetch_seed"]
        self.step_seeds, self.skipping = list(state["step_seeds"]), state["skipping"] if fitted else 0
        return fitted
