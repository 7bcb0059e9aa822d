"""A map-style dataset's order: how it follows changes, is saved, and is continued by position."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import DistributedSampler

from lsamplers.core import group
from lsamplers.core.errors import RESTART, StateMismatchError
from lsamplers.core.stored import State
from lsamplers.loading.datasets import SampledDataset
from lsamplers.loading.fingerprints import fingerprint, own_indices, require_same_samples, size_of, with_present_digests
from lsamplers.loading.indexed.reading import IndexedReading
from lsamplers.loading.original import SAMPLER_SETTINGS
from lsamplers.loading.source import Source
from lsamplers.loading.translation import Watch, settings_of, weighted_epoch_size
from lsamplers.samplers import moves
from lsamplers.samplers import state as sampler_state
from lsamplers.samplers.batch import BatchSampler
from lsamplers.samplers.families.mixture import MixtureSampler
from lsamplers.samplers.families.weighted import WeightedSampler
from lsamplers.samplers.sharding import Tail

S = TypeVar("S", bound="IndexedSource")
_BUILD_ALIKE = (
    "Build it in the same way on every rank (seed any random_split), or pass world_size=1 if each rank has data of "
    "its own"
)


class Start(NamedTuple):
    """The first batch that was cut with the present batch size and ranks."""

    epoch: int = 0
    batch: int = 0
    cursor: int = 0


class IndexedSource(IndexedReading):
    kind = "indexed"

    def __init__(self, dataset: Any, options: dict[str, Any], batches: BatchSampler, collated: bool) -> None:
        super().__init__(dataset, options, batches, collated)
        self.can_be_recut = collated
        self._is_redrawn = False  # its Subset indices have changed while running, so they are no fixed split
        self._told_epoch: int | None = None  # what the user's DistributedSampler was last told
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

    def take_place(self, in_trainer: tuple[int, int] | None) -> None:
        super().take_place(in_trainer)
        self.batches.place(*((0, 1) if self.per_rank else (self.rank, self.world_size)))

    def repeats_when_short(self) -> bool:
        return self.batches.pad and not self.batches.drop_last

    def length(self) -> int | None:
        return len(self.batches)

    def batches_done(self) -> int:
        cursor = self.sampler.cursor
        return len(self.batches) - self.batches.steps_left(cursor) if cursor else 0

    def was_resized(self) -> bool:
        return self._data is None or self._data[0] != size_of(self.dataset)

    def looks_changed(self) -> bool:
        """A quick test for whether `refresh` could change the order."""
        waiting = self.batches.next_batch_size != self._cut_batch_size
        return waiting or self.was_resized() or self.watch is not None or self.counted is not None

    def refresh(self, force: bool = False) -> None:
        sampler = self.sampler
        if self.original is not None and not self.position.has_begun and not self.is_mark:
            force |= self._follow_settings(self.original.changes())
        if self.watch is not None:
            self._follow(self.watch)
        if force or self._data is None or not self.position.has_begun:
            if not size_of(self.dataset):
                raise ValueError("dataset is empty: its length is 0. Give the loader at least one sample.")
            data = size_of(self.dataset), fingerprint(self.dataset)
            moves.attach(sampler, SampledDataset(self.dataset, self.counted), reread=force or data != self._data)
            if data != self._data:
                self.close()  # persistent ones hold the old data
                self._witness = self._to_check = None
            self._is_redrawn |= self._data is not None and data != self._data and data[0] == self._data[0]
            self._data = data
            if self._own_indices is not None and self._own_indices != own_indices(self.dataset):
                self._own_indices = None
            if self.batches.next_batch_size != self.batch_size:
                self.batches.use_batch_size(self.batches.next_batch_size)
        if self._cut_batch_size != self.batch_size:
            self._mark_new_cut()

    def _follow_settings(self, changed: State) -> bool:
        """Of the user's DataLoader. Returns whether the order has to be prepared anew."""
        self.follow_options(changed)
        self.batches.drop_last = changed.get("drop_last", self.batches.drop_last)
        if "batch_size" in changed:
            self.batch_size = changed["batch_size"]
        if self.original is None or not changed.keys() & SAMPLER_SETTINGS:
            return False
        vars(self.sampler).update(settings_of(self.original.sampler))
        return True

    def _follow(self, watch: Watch) -> None:
        now = watch.look()
        if not np.array_equal(now.seen, watch.seen) and (self.position.is_open or not self.sampler.cursor):
            if isinstance(self.sampler, WeightedSampler) and not self.position.is_open:
                self.sampler.epoch_size = weighted_epoch_size(watch.original)
            self.sampler.reset(**{watch.name: now.seen})
            self.watch = now

    def _mark_new_cut(self) -> None:
        self._cut_batch_size = self.batch_size
        self._cut_since = Start(self.sampler.epoch, self.batches_done(), self.sampler.cursor)

    def announce(self, epoch: int) -> None:
        super().announce(epoch)
        if self.original is not None and type(self.original.sampler) is DistributedSampler:
            self.original.sampler.set_epoch(epoch)
            self._told_epoch = epoch

    def _order_epoch(self) -> int:
        """A hook may have called `set_epoch` on the user's DistributedSampler."""
        told = None if self._told_epoch is None or self.original is None else self.original.sampler.epoch
        return self.position.epoch if told is None or told == self._told_epoch else int(told)

    def open(self, name: str, together: bool) -> None:
        shared = together and not self.per_rank
        self._draw(shared)
        if shared:
            self._require_agreement(name)
        self._look_at_data(shared)

    def agree_early(self, name: str) -> bool:
        if self.per_rank:
            return False
        self.suggest_seed(group.from_first(self.seed))
        self._require_agreement(name)
        self._settle_origins(shared=True)
        return True

    def _draw(self, shared: bool) -> None:
        """For the rare order that cannot be computed."""

    def _require_agreement(self, name: str) -> None:
        sampler = self.sampler.state_dict()
        order = sampler["permutation"]
        facts = {
            "the dataset's length": size_of(self.dataset),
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
        group.require_agreement(name, facts, _BUILD_ALIKE)

    def skip(self, batches: int) -> int:
        batches = min(batches, self.batches.steps_left(self.position.cursor))
        self.position.move_to(self.position.epoch, self.batches.advance(self.position.cursor, batches))
        return batches

    def guess_position(self, epoch: int, batches: int) -> None:
        self.rewind(epoch)
        self.skip(batches)

    def _may_end_early(self) -> bool:
        return self.position.is_lent or self.batches.sharding().tail in (Tail.DROP, Tail.TRIM)

    def indices_at(self, epoch: int, batch: int) -> list[int]:
        sampler, since = self.sampler, self._cut_since
        changing = self.position.changes.reset is not None or self.batches.next_batch_size != self.batch_size
        if epoch < sampler.ordered_since:
            reason = f"the size, the arrays or a mixture's positions changed at epoch {sampler.ordered_since}"
        elif (epoch, batch) < since[:2]:
            reason = f"the batch size or the ranks were different before batch {since.batch} of epoch {since.epoch}"
        elif epoch > sampler.epoch and (changing or self.was_resized()):
            reason = "a change is waiting for the next epoch"
        elif epoch > sampler.epoch and isinstance(sampler, MixtureSampler) and self._may_end_early():
            reason = "a mixture carries on from wherever this epoch ends"
        elif batch >= len(self.batches):
            reason = f"an epoch has {self.length()} batches"
        else:
            start = since if epoch == since.epoch else Start()
            epoch = self._order_epoch() if epoch == sampler.epoch else epoch
            return self.batches.batch_at(epoch, self.batches.advance(start.cursor, batch - start.batch))
        raise ValueError(f"Batch {batch} of epoch {epoch} cannot be computed: {reason}.")

    # Saving

    def state(self, step_seeds: list[int]) -> State:
        source = self
        if not self.position.has_begun:
            # Between epochs the state describes the data that the next one will see.
            with suppress(ValueError):
                source = self.mark()
                source.refresh()
        return Source.state(source, step_seeds)

    def _describe(self) -> State:
        length, parts = self._data or (None, None)
        grown = [size_of(self.dataset), fingerprint(self.dataset)] if size_of(self.dataset) > (length or 0) else None
        data = {"length": length, "parts": parts, "grown": grown}
        return {
            "sampler": self.sampler.state_dict(),
            "batches": self.length() if self.position.has_begun else None,
            "built_batch_size": self._built_batch_size,
            "next_batch_size": self.batches.next_batch_size,
            "cut_since": list(self._cut_since),
            "dataset": {**data, "own_indices": self._own_indices, "redrawn": self._is_redrawn},
            "original": None if self.original is None else self.original.save(),
            **self._describe_reading(),
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        now = size_of(self.dataset), fingerprint(self.dataset)
        saved, data = state["sampler"], with_present_digests(state["dataset"], self.dataset, now[1])
        finished = saved["cursor"] and state["batch"] == state["batches"]
        inside = not finished and saved["cursor"] not in (0, saved["length"])
        grown_early = state["batches"] is not None and list(now) == data["grown"]
        if inside and not grown_early and now[0] != data["length"]:
            raise StateMismatchError(
                f"The state was saved {state['batch']:,} batches into an epoch over {data['length']:,} samples, but "
                f"the dataset now has {now[0]:,}. Restore the dataset, {RESTART}"
            )
        if now[0] == data["length"]:
            require_same_samples(self.dataset, now[1], data, state["batches"] is not None or not data.get("redrawn"))
        if self.original is not None and state.get("original"):
            self.original.load(state["original"])
            self._data = None if self._follow_settings(self.original.changes()) else self._data

        plan = copy(self.batches)
        sampled = SampledDataset(self.dataset, self.counted, saved["dataset_size"] if grown_early else None)
        moves.position_of(plan).move_to(0, 0)
        try:
            moves.attach(plan.sampler, sampled, reread=grown_early or now != self._data)
        except ValueError:
            moves.attach_for_loading(plan.sampler, sampled)
        # A batch size that was changed while running comes back. One that the user changed since is theirs.
        same_run = self._built_batch_size in (state["built_batch_size"], state["batch_size"], state["next_batch_size"])
        if same_run and state["batch_size"] != plan.batch_size:
            with suppress(ValueError):  # a sampler with a batch size of its own reports the mismatch below
                plan.use_batch_size(state["batch_size"])
        recut = (state["batch_size"], state["world_size"], data["length"]) != (plan.batch_size, self.world_size, now[0])
        if recut and finished:
            saved = {**saved, "cursor": saved["length"]}  # what drop_last left over is not owed
        plan.sampler.load_state_dict(saved)

        sampled.limit = None
        moves.become(self.sampler, plan.sampler)
        self.batches.use_batch_size(plan.batch_size)
        self._data = (data["length"], data["parts"]) if grown_early else now
        self._own_indices = data.get("own_indices") if now[0] == data["length"] else None
        self._is_redrawn = data.get("redrawn", False)
        self._load_reading(state, is_same_data=self._data == (data["length"], data["parts"]))
        if self.watch is not None:
            waiting = self.position.changes.reset
            self.watch = self.watch.showing(
                {**self.sampler.columns, **(waiting.columns if waiting else {})}[self.watch.name]
            )
        if same_run and state["batch_size"] == self.batch_size:
            self._built_batch_size = state["built_batch_size"]
            self.position.queue(batch_size=state["next_batch_size"])
        self._load_cut(state)

    def _load_cut(self, state: Mapping[str, Any]) -> None:
        if (state["batch_size"], state["world_size"]) == (self.batch_size, self.world_size):
            self._cut_batch_size, self._cut_since = self.batch_size, Start(*state["cut_since"])
        else:
            self._mark_new_cut()

    def _restart(self, state: Mapping[str, Any]) -> None:
        self.rewind(state["epoch"])
        self._own_indices = own_indices(self.dataset)
        self.refresh(force=True)
        if state["sampler"] is not None:
            sampler_state.restart(self.sampler, state["sampler"])
        self._mark_new_cut()

    def _take_over(self, state: Mapping[str, Any]) -> None:
        if state["kind"] != self.kind:
            self._restart(state)
            return
        sampler_state.restart(self.sampler, state["sampler"], keep_reset=True)
        self._origins = state.get("generators")
        if state["built_batch_size"] == self._built_batch_size and state["next_batch_size"] != self._built_batch_size:
            self.batches.use_batch_size(state["next_batch_size"])
        self._load_cut(state)

    def mark(self: S) -> S:
        twin = super().mark()
        twin.batches = self.batches.around(twin.sampler)
        return twin
