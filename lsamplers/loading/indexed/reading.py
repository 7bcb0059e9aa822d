"""Fetching the batches of a map-style dataset. `source.py` adds how its order follows changes and is saved."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from itertools import chain, count, repeat
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from lsamplers.core import group
from lsamplers.core.contents import glimpse, is_witnessed
from lsamplers.core.errors import warn_not_exact
from lsamplers.core.generators import find, origins_of
from lsamplers.core.permutation import derive_key
from lsamplers.core.stored import State
from lsamplers.loading.indexed.arrays import Gather, gatherer
from lsamplers.loading.indexed.witness import Witness, outside_settings, without_caches
from lsamplers.loading.indexed.worker import IndexServer, readers
from lsamplers.loading.source import Source
from lsamplers.loading.workers import Workers, pinned
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.batch import BatchSampler
from lsamplers.samplers.order import as_lists

_UNKNOWN: Any = object()


class IndexedReading(Source):
    sampler: ResumableSampler

    def __init__(self, dataset: Any, options: dict[str, Any], batches: BatchSampler, collated: bool) -> None:
        super().__init__(dataset, options, batches.sampler)
        self.batches = batches
        self.collated = collated  # False with batch_size=None, where the dataset gets the sampler's items as they are
        self.single = False  # those items are single indices
        self._origins: dict[str, int] | None = None  # of the private generators
        self._witness: Witness | None = None
        self._to_check: Witness | None = None
        self._settings: Any = _UNKNOWN  # of the data, when it was last looked at
        self._is_steered = False  # something has changed those between epochs
        self._workers_saw: dict[str, str] | None = None  # those that are no cache, as persistent workers started

    def _readers(self) -> dict[str, Any]:
        return readers(self.dataset, self.options["collate_fn"])

    def _order_epoch(self) -> int:
        return self.position.epoch

    def _look_at_data(self, shared: bool) -> None:
        """Before a pass."""
        if not self.replay_rng:
            return
        self._settle_origins(shared)
        self._is_steered |= self._was_changed_from_outside(now := outside_settings(self._readers()))
        self._check_workers(now)
        if self._to_check is not None and self._to_check.epoch != self.position.epoch and self._is_steered:
            self._to_check = None
        self._settings = now

    def _settle_origins(self, shared: bool) -> None:
        if self._origins is None:
            self._origins = origins_of(self._readers())
        if shared:  # the state is one rank's, so all go by that rank's
            self._origins = group.from_first(self._origins)

    def _check_workers(self, now: dict[str, str] | None) -> None:
        """Persistent ones keep the data as it was when they started, which those of a resumed run cannot."""
        saw = self._workers_saw if self._is_steered and self._workers is None else None
        if saw and now and any(saw.get(path, value) != value for path, value in without_caches(now).items()):
            self._workers_saw = None
            warn_not_exact(
                "the dataset was changed between epochs, which its persistent workers never saw and the new ones do",
                "Leave out persistent_workers, or keep what changes in shared memory",
            )

    def close(self) -> None:
        super().close()
        self._workers_saw = None

    def _was_changed_from_outside(self, now: object) -> bool:
        return self._settings is not _UNKNOWN and None not in (now, self._settings) and now != self._settings

    def announce(self, epoch: int) -> None:
        if self._settings is _UNKNOWN and self.replay_rng:
            self._settings = outside_settings(self._readers())

    def seeded_generators(self) -> list[object]:
        is_here = self.replay_rng and not self.options["num_workers"]
        return [slot.value for slot in find(self._readers())] if is_here else []

    def _end_pass(self) -> None:
        if not self.options["num_workers"]:
            self.close()
            self._settings = outside_settings(self._readers()) if self.replay_rng else None

    def read(self) -> Iterator[Any]:
        position, epoch = self.position, self.position.epoch
        while position.epoch == epoch and self._has_batches_left():
            # In a plain loop the state is the same on every rank, so it cannot hold one rank's batch.
            is_alone = position.is_lent or self.is_with_all_processes or self.per_rank or self.world_size == 1
            watches = self.replay_rng and is_alone and self._can_be_witnessed()
            for number, (cursor, indices, key, batch) in enumerate(self._fetch()):
                if watches and is_witnessed(number):
                    self._witness = Witness(epoch, indices, key, glimpse(batch))
                position.move_to(epoch, cursor)
                yield batch
                if position.cursor != cursor or position.epoch != epoch:
                    break  # moved from outside, so what was prefetched is of no use
            else:
                return

    def _has_batches_left(self) -> bool:
        return self.batches.steps_left(self.position.cursor) > 0

    def _can_be_gathered(self) -> bool:
        # Only the dataset itself understands negative indices.
        return "indices" not in self.sampler.columns or self.sampler.columns["indices"].min(initial=0) >= 0

    def _can_be_witnessed(self) -> bool:
        return True

    def _fetch(self) -> Iterator[tuple[int, Any, int, Any]]:
        """The cursor after each batch that is left, its indices, its key and the batch."""
        is_plain = self.collated and self.options["collate_fn"] is default_collate and self._can_be_gathered()
        gather = gatherer(self.dataset) if is_plain else None
        return self._served() if gather is None else self._gathered(gather)

    def _gathered(self, gather: Gather) -> Iterator[tuple[int, Any, int, Any]]:
        plan, pins, (check, self._to_check) = copy(self.batches), self.options["pin_memory"], (self._to_check, None)
        if check is not None:
            check.compare(next(gather(np.array([check.indices]))))
        return chain.from_iterable(
            zip(count(cursor + stride, stride), block, repeat(0), map(pinned, gather(block)) if pins else gather(block))
            for block, cursor, stride in plan.blocks_from(plan.cursor, self._order_epoch())
        )

    def _served(self) -> Iterator[tuple[int, Any, int, Any]]:
        if self._workers is None:
            server = IndexServer(self.dataset, self.options["collate_fn"], self.collated, self._origins or {})
            self._workers = Workers(server, self.options, self.position.is_lent or self.is_shielded)
            if self.options["persistent_workers"] and isinstance(self._settings, dict):
                self._workers_saw = without_caches(self._settings)
        key, (check, self._to_check) = (
            derive_key(self.seed_for_fetches(), "fetch", self.position.epoch, self.rank),
            (self._to_check, None),
        )
        asked: deque[tuple[int, Any, int]] = deque()

        def requests(planned: Iterator[tuple[int, Any]]) -> Iterator[tuple[Any, int | None]]:
            for cursor, indices in planned:
                wanted, own_key = indices[0] if self.single else indices, derive_key(key, cursor)
                asked.append((cursor, wanted, own_key))
                yield wanted, own_key if self.replay_rng else None

        again = [] if check is None else [(check.indices, check.key)]
        batches = self._workers.fetch(
            chain(again, requests(self._requests())), derive_key(key, "workers", self.position.cursor)
        )
        if check is not None:
            check.compare(next(batches))
        for batch in batches:
            yield *asked.popleft(), batch

    def _requests(self) -> Iterator[tuple[int, Any]]:
        """The indices of each batch that is left, and the cursor after it."""
        plan = copy(self.batches)
        return chain.from_iterable(
            zip(count(cursor + stride, stride), as_lists(block))
            for block, cursor, stride in plan.blocks_from(plan.cursor, self._order_epoch())
        )

    # Saving

    def bookmark(self) -> Callable[[], Source]:
        position = self.position
        made: list[Source] = []
        then = position.epoch, position.cursor, position.changes, self._witness

        def mark() -> Source:
            if not made:
                made.append(twin := self.mark())
                twin.position.move_to(*then[:2])
                twin.position.changes, twin._witness = then[2:]
            return made[0]

        return mark

    def _describe_reading(self) -> State:
        witness, is_steered = self._witness, self._is_steered
        if witness is not None and (witness.epoch != self.position.epoch or not self.position.has_begun):
            # The last epoch's says nothing about data that a hook has changed since, or will.
            is_steered |= self._was_changed_from_outside(now := outside_settings(self._readers()))
            witness = None if is_steered or now is None else witness
        flags = {"steered": is_steered, "workers_saw": self._workers_saw}
        return {"generators": self._origins, "witness": witness and witness.saved(), **flags}

    def _load_reading(self, state: Mapping[str, Any], is_same_data: bool) -> None:
        self.close()
        self._origins, self._is_steered = state.get("generators"), state.get("steered", False)
        is_mine = is_same_data and self.replay_rng and (self.per_rank or not self.rank)
        self._witness = self._to_check = Witness.loaded(state.get("witness")) if is_mine else None
        self._workers_saw = state.get("workers_saw") if is_mine else None
