"""Reading a map-style dataset."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from lsamplers import ranks
from lsamplers.errors import StateMismatchError
from lsamplers.loading.arrays import gatherer
from lsamplers.loading.datasets import DatasetSource, fingerprint, own_indices, require_same_samples
from lsamplers.loading.reader import Reader
from lsamplers.loading.translation import Watch, weighted_epoch_size
from lsamplers.loading.workers import Seeded, Workers, seed_for
from lsamplers.permutation import derive_key
from lsamplers.samplers.base import as_lists
from lsamplers.samplers.batch import BatchSampler
from lsamplers.samplers.mixture import MixtureSampler
from lsamplers.samplers.sharding import Tail
from lsamplers.samplers.state import RESTART
from lsamplers.samplers.weighted import WeightedSampler
from lsamplers.samplers.wrapped import WrappedSampler
from lsamplers.stored import State


class Start(NamedTuple):
    """The first batch that was cut with the present batch size and ranks."""

    epoch: int = 0
    batch: int = 0
    cursor: int = 0


class IndexedReader(Reader):
    def __init__(
        self, dataset: Any, options: dict[str, Any], replay_rng: bool, batches: BatchSampler, collated: bool
    ) -> None:
        super().__init__(dataset, options, replay_rng)
        self.batches, self.sampler = batches, batches.sampler
        self.collated = collated  # False with batch_size=None, where the dataset gets the sampler's items as they are
        self.single = False  # those items are single indices
        self.watch: Watch | None = None
        self.counted: Any = None
        self._built_batch_size = self._cut_batch_size = batches.batch_size
        self._cut_since = Start()
        self._data: tuple[int, str] | None = None  # the dataset's length and fingerprint as this epoch began
        self._own_indices = own_indices(dataset)  # None once they have changed: then they are no fixed split

    @property
    def batch_size(self) -> int | None:
        return self.batches.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int | None) -> None:
        self.batches.batch_size = batch_size

    def place(self, rank: int, world_size: int, per_rank: bool) -> None:
        super().place(rank, world_size, per_rank)
        self.batches.place(*((0, 1) if per_rank else (rank, world_size)))

    def length(self) -> int:
        return len(self.batches)

    def batches_done(self) -> int:
        cursor = self.sampler.cursor
        return len(self.batches) - self.batches.steps_left(cursor) if cursor else 0

    def was_resized(self) -> bool:
        return self._data is None or self._data[0] != len(self.dataset)

    def looks_changed(self) -> bool:
        """A quick test for whether `refresh` could change the order."""
        waiting = self.batches.next_batch_size != self._cut_batch_size
        return waiting or self.was_resized() or self.watch is not None or self.counted is not None

    def refresh(self, force: bool = False) -> None:
        sampler = self.sampler
        if self.watch is not None:
            self._follow(self.watch)
        if force or self._data is None or not (sampler.cursor or sampler.held):
            if not len(self.dataset):
                raise ValueError("dataset is empty: its length is 0. Give the loader at least one sample.")
            data = len(self.dataset), fingerprint(self.dataset)
            sampler.attach(DatasetSource(self.dataset, self.counted), reread=force or data != self._data)
            if data != self._data:
                self.stop_workers()  # persistent ones hold the old data
            self._data = data
            if self._own_indices is not None and self._own_indices != own_indices(self.dataset):
                self._own_indices = None
            if self.batches.next_batch_size != self.batch_size:
                self.batches.use_batch_size(self.batches.next_batch_size)
        if self._cut_batch_size != self.batch_size:
            self._mark_new_cut()

    def _follow(self, watch: Watch) -> None:
        now = watch.look()
        if not np.array_equal(now.seen, watch.seen) and (self.sampler.held or not self.sampler.cursor):
            if isinstance(self.sampler, WeightedSampler) and not self.sampler.held:
                self.sampler.epoch_size = weighted_epoch_size(watch.original)
            self.sampler.reset(**{watch.name: now.seen})
            self.watch = now

    def _mark_new_cut(self) -> None:
        self._cut_batch_size = self.batch_size
        self._cut_since = Start(self.sampler.epoch, self.batches_done(), self.sampler.cursor)

    def begin_epoch(self, on_all_ranks: bool) -> None:
        self.sampler.begin_epoch(on_all_ranks and not self.per_rank)

    def require_agreement(self, name: str) -> None:
        sampler = self.sampler.state_dict()
        order = sampler["permutation"]
        facts = {
            "the dataset's length": len(self.dataset),
            "the digest of the Subset indices or ConcatDataset parts": self._data and self._data[1],
            "the digest of the dataset's own indices": self._own_indices,
            "the sampler": sampler["sampler"],
            **order["settings"],
            "the sampler's size": sampler["size"],
            f"the digest of the {' and '.join(self.sampler.columns) or 'columns'}": order["data"],
            "the seed": self.sampler.seed,
            "batch_size": self.batch_size,
            "world_size": self.world_size,
            "the tail (from drop_last and pad)": self.batches.sharding().tail.name,
            "the position (epoch, cursor)": (self.sampler.epoch, self.sampler.cursor),
        }
        ranks.require_agreement(name, facts)

    # Reading

    def read(self) -> Iterator[Any]:
        sampler, epoch = self.sampler, self.sampler.epoch
        while sampler.epoch == epoch and self.batches.steps_left(sampler.cursor):
            for cursor, batch in self._fetch(self.batches.detached()):
                sampler.move_to(epoch, cursor)
                yield batch
                if sampler.cursor != cursor or sampler.epoch != epoch:
                    break  # moved from outside, so what was prefetched is of no use

    def _fetch(self, plan: BatchSampler) -> Iterator[tuple[int, Any]]:
        options = self.options
        plain = self.collated and options["collate_fn"] is default_collate and not options["pin_memory"]
        # A foreign order may hold negative indices, which only the dataset itself understands.
        plain = plain and not any(order.min(initial=0) < 0 for order in self._foreign_indices())
        if plain and (gather := gatherer(self.dataset)):
            for block, cursor, stride in plan.blocks_from(plan.cursor):
                for rows in block:
                    cursor += stride
                    yield cursor, gather(rows)
            return
        cursors: deque[int] = deque()
        key = derive_key(plan.seed if self.fetch_seed is None else self.fetch_seed, "fetch", plan.epoch, self.rank)
        if self._workers is None:
            self._workers = Workers(self.dataset, self.collated, options, self.shielded)
        for batch in self._workers.fetch(self._requests(plan, key, cursors), derive_key(key, "workers", plan.cursor)):
            yield cursors.popleft(), batch

    def _foreign_indices(self) -> list[Any]:
        if isinstance(self.sampler, WrappedSampler):
            return [self.sampler.permutation()]
        return [self.sampler.columns["indices"]] if "indices" in self.sampler.columns else []

    def _requests(self, plan: BatchSampler, key: int, cursors: deque[int]) -> Iterator[Any]:
        seed = Seeded if self.options["num_workers"] else seed_for
        for block, cursor, stride in plan.blocks_from(plan.cursor):
            for indices in as_lists(block):
                cursor += stride
                cursors.append(cursor)
                request = indices[0] if self.single else indices
                yield seed(request, derive_key(key, cursor)) if self.replay_rng else request

    def skip(self, batches: int) -> None:
        self.sampler.move_to(self.sampler.epoch, self.batches.advance(self.sampler.cursor, batches))

    def _may_end_early(self) -> bool:
        return self.sampler.managed or self.batches.sharding().tail in (Tail.DROP, Tail.TRIM)

    def indices_at(self, epoch: int, batch: int) -> list[int]:
        sampler, since = self.sampler, self._cut_since
        changing = sampler.waiting_reset() is not None or self.batches.next_batch_size != self.batch_size
        if isinstance(sampler, WrappedSampler) and epoch != sampler.epoch:
            reason = f"a wrapped sampler's order is kept only for its present epoch, {sampler.epoch}"
        elif epoch < sampler.ordered_since:
            reason = f"the size, the arrays or a mixture's positions changed at epoch {sampler.ordered_since}"
        elif (epoch, batch) < since[:2]:
            reason = f"the batch size or the ranks were different before batch {since.batch} of epoch {since.epoch}"
        elif epoch > sampler.epoch and (changing or self.was_resized()):
            reason = "a change is waiting for the next epoch"
        elif epoch > sampler.epoch and isinstance(sampler, MixtureSampler) and self._may_end_early():
            reason = "a mixture carries on from wherever this epoch ends"
        elif batch >= self.length():
            reason = f"an epoch has {self.length()} batches"
        else:
            start = since if epoch == since.epoch else Start()
            return as_lists(self.batches.block(self.batches.advance(start.cursor, batch - start.batch), 1, epoch)[0])[0]  # type: ignore[no-any-return]
        raise ValueError(f"Batch {batch} of epoch {epoch} cannot be computed: {reason}.")

    # Saving

    def describe(self) -> State:
        reader = self
        if not (self.sampler.cursor or self.sampler.held):
            # Between epochs the state describes the data that the next one will see.
            with suppress(ValueError):
                reader = self.detached()
                reader.refresh()
        length, parts = reader._data or (None, None)
        grown = [len(self.dataset), fingerprint(self.dataset)] if len(self.dataset) > (length or 0) else None
        return {
            "sampler": reader.sampler.state_dict(),
            "batches": reader.length() if reader.sampler.cursor or reader.sampler.held else None,
            "batch_size": reader.batch_size,
            "built_batch_size": reader._built_batch_size,
            "next_batch_size": reader.batches.next_batch_size,
            "cut_since": list(reader._cut_since),
            "dataset": {"length": length, "parts": parts, "grown": grown, "own_indices": reader._own_indices},
        }

    def revision(self) -> tuple[Any, ...]:
        return *super().revision(), self.batches.next_batch_size, self._data, self._own_indices

    def load(self, state: Mapping[str, Any]) -> None:
        if "dataset" not in state:
            raise StateMismatchError(f"The state is a stream's, but the dataset now has indices. Restore it, {RESTART}")
        saved, data = state["sampler"], state["dataset"]
        now = len(self.dataset), fingerprint(self.dataset)
        finished = saved["cursor"] and state["batch"] == state["batches"]
        inside = not finished and saved["cursor"] not in (0, saved["length"])
        grown_early = state["batches"] is not None and list(now) == data["grown"]
        if inside and not grown_early and now[0] != data["length"]:
            raise StateMismatchError(
                f"The state was saved {state['batch']:,} batches into an epoch over {data['length']:,} samples, but "
                f"the dataset now has {now[0]:,}. Restore the dataset, {RESTART}"
            )
        if now[0] == data["length"]:
            require_same_samples(self.dataset, now[1], data)

        plan, source = (
            self.batches.detached(),
            DatasetSource(self.dataset, self.counted, saved["dataset_size"] if grown_early else None),
        )
        plan.sampler.move_to(0, 0)
        try:
            plan.sampler.attach(source, reread=grown_early or now != self._data)
        except ValueError:
            plan.sampler.attach_for_loading(source)
        # A batch size that was changed while running comes back. One that the user changed since is theirs.
        same_run = self._built_batch_size in (state["built_batch_size"], state["batch_size"], state["next_batch_size"])
        if same_run and state["batch_size"] != plan.batch_size:
            with suppress(ValueError):  # a sampler with a batch size of its own reports the mismatch below
                plan.use_batch_size(state["batch_size"])
        recut = (state["batch_size"], state["world_size"], data["length"]) != (plan.batch_size, self.world_size, now[0])
        if recut and finished:
            saved = {**saved, "cursor": saved["length"]}  # what drop_last left over is not owed
        plan.sampler.load_state_dict(saved)

        source.limit = None
        self.sampler.become(plan.sampler)
        self.batches.use_batch_size(plan.batch_size)
        self._data = (data["length"], data["parts"]) if grown_early else now
        self._own_indices = data.get("own_indices") if now[0] == data["length"] else None
        if self.watch is not None:
            waiting = self.sampler.waiting_reset()
            self.watch = self.watch.showing(
                {**self.sampler.columns, **(waiting.columns if waiting else {})}[self.watch.name]
            )
        if same_run and state["batch_size"] == self.batch_size:
            self.batches.next_batch_size, self._built_batch_size = state["next_batch_size"], state["built_batch_size"]
        if (state["batch_size"], state["world_size"]) == (self.batch_size, self.world_size):
            self._cut_batch_size, self._cut_since = self.batch_size, Start(*state["cut_since"])
        else:
            self._mark_new_cut()

    def restart(self, state: Mapping[str, Any]) -> None:
        self.sampler.move_to(self.sampler.epoch, 0)
        self._own_indices = own_indices(self.dataset)
        self.refresh(force=True)
        self.sampler.restart_from(state["sampler"])
        self._mark_new_cut()

    def take_over(self, state: Mapping[str, Any]) -> None:
        self.sampler.restart_from(state["sampler"], keep_reset=True)
        if (
            state.get("built_batch_size") == self._built_batch_size
            and state["next_batch_size"] != self._built_batch_size
        ):
            self.batches.use_batch_size(state["next_batch_size"])
        if (state["batch_size"], state["world_size"]) == (self.batch_size, self.world_size) and "cut_since" in state:
            self._cut_batch_size, self._cut_since = self.batch_size, Start(*state["cut_since"])
        else:
            self._mark_new_cut()

    def copy_waiting_changes(self, other: "IndexedReader") -> None:
        super().copy_waiting_changes(other)
        self.batches.next_batch_size = other.batches.next_batch_size

    def detached(self) -> "IndexedReader":
        twin = super().detached()
        twin.batches = self.batches.detached()
        twin.sampler = twin.batches.sampler
        return twin
