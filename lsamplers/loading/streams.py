"""Reading an IterableDataset."""

import warnings
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory
from tqdm.auto import tqdm

from lsamplers import ranks
from lsamplers.errors import MAX_SIZE, StateMismatchError, whole_number
from lsamplers.loading.reader import Reader
from lsamplers.loading.stream_worker import (
    Opening,
    Reply,
    Request,
    StreamServer,
    as_is,
    begin_pass_from,
    start_stream_worker,
)
from lsamplers.loading.workers import Workers
from lsamplers.permutation import derive_key
from lsamplers.samplers.state import RESTART
from lsamplers.samplers.stream import StreamSampler
from lsamplers.samplers.wrapped import length_of
from lsamplers.seeding import seed_fetch
from lsamplers.stored import State, pack, saves_itself

_STATE_EVERY = 16  # chunks of one worker
_REPLAYED_AT_ONCE = 64
_END = object()


@dataclass(frozen=True)
class Place:
    """Slot s of a pass is chunk s // workers of worker s % workers, and empty once that worker has ended."""

    passes: int = 0
    slot: int = 0
    offset: int = 0  # items used of that slot, where epochs are cut by item
    first_digest: str | None = None
    states: tuple[tuple[int, Any], ...] = ()  # per worker: chunks read, and the dataset's own state then
    inherited: bool = False  # from the loader before a reload, whose stream may have been another


class _AnotherStream(Exception):
    pass


def _only(convert: Any, items: list[Any]) -> Any:
    return convert(items[0])


class StreamReader(Reader):
    """Without a `StreamSampler` an epoch is one pass, and workers collate. With one, passes run on and are cut here."""

    def __init__(
        self,
        dataset: Any,
        options: dict[str, Any],
        replay_rng: bool,
        sampler: StreamSampler | None,
        batch_size: int | None,
        drop_last: bool,
    ) -> None:
        super().__init__(dataset, options, replay_rng)
        self.cut_by_item = sampler is not None
        self.sampler = StreamSampler(MAX_SIZE) if sampler is None else sampler
        self.batch_size, self.drop_last = batch_size, drop_last
        self.per_rank = True
        self.trust_state = self.tolerant = self._ends_together = False
        self._place = Place()
        self._final_states: tuple[int, tuple[tuple[int, Any], ...]] = (-1, ())  # of the workers, after that pass
        self._open: tuple[Place, Generator[tuple[Place, Any], None, None]] | None = None

    @property
    def _chunk(self) -> int:
        return self.batch_size or 1

    @property
    def _worker_count(self) -> int:
        return int(self.options["num_workers"]) or 1

    @property
    def _stateful(self) -> bool:
        return self.trust_state and saves_itself(self.dataset)

    def place(self, rank: int, world_size: int, per_rank: bool) -> None:
        super().place(rank, world_size, True)

    def length(self) -> int | None:
        items = len(self.sampler) if self.cut_by_item else length_of(self.dataset)
        return None if items is None else items // self._chunk if self.drop_last else -(-items // self._chunk)

    def batches_done(self) -> int:
        return -(-self.sampler.cursor // self._chunk)

    def begin_epoch(self, on_all_ranks: bool) -> None:
        self._ends_together = on_all_ranks and not self.cut_by_item

    def skip(self, batches: int) -> None:
        for _ in zip(range(batches), self.read(), strict=False):
            pass

    def finish_epoch(self) -> None:
        # A dataset may count the pass as it ends, which it has not seen if we stopped at its length or resumed there.
        unfinished = self._open is None or self.length() is not None
        if self._stateful and not self.cut_by_item and self.sampler.cursor and unfinished:
            self._advance()
        super().finish_epoch()

    def set_epoch(self, epoch: int) -> None:
        if self.cut_by_item and not self.sampler.managed:  # such an epoch is wherever the ones before it end
            if whole_number("epoch", epoch) < self.sampler.epoch:
                self.rewind()
            while self.sampler.epoch < epoch:
                self.skip(self.length() or 0)
                self.finish_epoch()
        super().set_epoch(epoch)

    def read(self) -> Iterator[Any]:
        sampler, epoch = self.sampler, self.sampler.epoch
        while sampler.epoch == epoch and not (self.cut_by_item and self.batches_done() >= (self.length() or 0)):
            items = min(self._chunk, len(sampler) - sampler.cursor)
            batch = self._cut_batch(items) if self.cut_by_item else self._whole_batch()
            if batch is _END:
                return
            sampler.move_to(epoch, sampler.cursor + items)
            yield batch

    def _whole_batch(self) -> Any:
        self._place = self._started()
        batch = self._advance()
        ended = batch is _END
        return _END if (ranks.largest(ended) if self._ends_together else ended) else batch

    def _cut_batch(self, size: int) -> Any:
        items: list[Any] = []
        while len(items) < size:
            if (item := self._advance()) is not _END:
                items.append(item)
            elif self._place.slot:
                self._place = self._start_of(self._place.passes + 1)
            else:
                raise ValueError(f"dataset is empty: the stream gave no item on rank {self.rank}. Give each rank some.")
        if self.replay_rng:
            seed_fetch(derive_key(self._seed(), "collate", self.sampler.epoch, self.sampler.cursor))
        batch = self._finish()(items)
        return pin_memory(batch) if self.options["pin_memory"] and torch.cuda.is_available() else batch

    def _finish(self) -> Any:
        collate = self.options["collate_fn"]
        return partial(_only, collate) if self.batch_size is None else collate

    def _seed(self) -> int:
        return self.sampler.seed if self.fetch_seed is None else self.fetch_seed

    def _advance(self) -> Any:
        if self._open is None or self._open[0] is not self._place:
            self._close()
            source = self._from(self._place)
        else:
            source = self._open[1]
        self._open = None  # so that an error starts a new replay
        place, content = next(source, (self._place, _END))
        self._place, self._open = place, (place, source)
        return content

    def _from(self, place: Place) -> Generator[tuple[Place, Any], None, None]:
        """The rest of a pass: each batch or item, and the place after it."""
        workers, persistent = self._worker_count, self.options["persistent_workers"]
        place = replace(place, states=place.states or ((0, None),) * workers)
        replay = self._replay_requests(place)
        # As under DataLoader, workers get a new seed with every pass unless they persist.
        seed = derive_key(self._seed(), "workers", -1 if persistent else place.passes)
        replies = self._started_workers().fetch(self._requests(place, replay), seed)
        try:
            place = self._fast_forward(place, replay, replies)
        except _AnotherStream:
            del replies
            yield from self._from(Place(place.passes + 1))
            return
        empty = 0
        final_states = [None] * workers
        for slot, reply in zip(count(place.slot), replies):
            empty = 0 if reply.filled else empty + 1
            if not reply.filled:
                final_states[slot % workers] = reply.state
            if empty == workers:
                self._final_states = place.passes, tuple((0, state) for state in final_states)
                return
            if slot == 0:
                place = replace(place, first_digest=reply.first_digest)
            if not reply.filled:
                continue
            before, states = place, place.states
            if reply.state is not None:
                worker = slot % workers
                states = (*states[:worker], (slot // workers + 1, reply.state), *states[worker + 1 :])
            place = Place(place.passes, slot + 1, 0, place.first_digest, states)
            if self.cut_by_item:
                for used in range(before.offset + 1, len(reply.content)):
                    yield Place(before.passes, slot, used, before.first_digest, before.states), reply.content[used - 1]
            yield place, reply.content[-1] if self.cut_by_item else reply.content

    def _replay_requests(self, place: Place) -> list[Request]:
        """Whole rounds that bring every worker to its place, then part of one so that the right worker is next."""
        workers = self._worker_count
        done = [chunks for chunks, _ in place.states]
        goal = [(place.slot - worker + workers - 1) // workers for worker in range(workers)]
        requests = [
            Request(0, 0, opening=Opening(place.passes, self._seed(), state, not chunks))
            for chunks, state in place.states
        ]
        while done != goal:
            for worker in range(workers):
                requests.append(Request(done[worker], min(_REPLAYED_AT_ONCE, goal[worker] - done[worker])))
                done[worker] += requests[-1].count
        return requests + [Request(0, 0)] * (place.slot % workers)

    def _requests(self, place: Place, replay: list[Request]) -> Iterator[Request]:
        yield from replay
        for slot in count(place.slot):
            number = slot // self._worker_count
            yield Request(number, 1, deliver=True, want_state=(number + 1) % _STATE_EVERY == 0)

    def _fast_forward(self, place: Place, replay: list[Request], replies: Iterator[Reply]) -> Place:
        """Returns the place with the states from which the workers began the pass."""
        total, workers, states = sum(request.count for request in replay), self._worker_count, list(place.states)
        hidden = not total or self.rank > 0
        with tqdm(total=total, desc="Fast-forwarding the stream", unit="batch", disable=hidden) as bar:
            for number, (request, reply) in enumerate(zip(replay, replies, strict=False)):
                bar.update(request.count)
                worker = number % workers
                if reply.state is not None:
                    states[worker] = 0, reply.state
                if worker == 0 and reply.first_digest not in (None, place.first_digest):
                    self._report(
                        place, f"begins with other items (digest {place.first_digest}, now {reply.first_digest})"
                    )
                last_slot = (request.first + request.count - 1) * workers + worker
                if request.count and last_slot == place.slot - 1 and not (reply.filled or place.offset):
                    self._report(place, f"ends before batch {place.slot:,}, where it was saved")
        return replace(place, states=tuple(states))

    def _report(self, place: Place, problem: str) -> None:
        if place.inherited:
            raise _AnotherStream
        if not self.tolerant:
            raise StateMismatchError(
                f"The stream now {problem}. Restore its data and let it draw only from the global generators or a "
                'fixed seed, or pass on_mismatch="restart" to go on from the same count regardless.'
            )
        warnings.warn(f"The stream now {problem}, so this pass may repeat or miss samples.", stacklevel=2)

    def _started_workers(self) -> Workers:
        if self._workers is None:
            whole = not self.cut_by_item
            server = StreamServer(
                self.dataset, self._chunk, self._finish() if whole else None, self.drop_last and whole
            )
            server.replay_rng, server.start_worker = self.replay_rng, self.options["worker_init_fn"]
            server.stateful = self._stateful
            ours = {
                "collate_fn": as_is,
                "worker_init_fn": start_stream_worker,
                "pin_memory": self.options["pin_memory"] and whole,
            }
            self._workers = Workers(server, False, self.options | ours, self.shielded)
        return self._workers

    def _close(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def stop_workers(self) -> None:
        self._close()
        super().stop_workers()

    # Saving

    def _started(self) -> Place:
        place, epoch = self._place, self.sampler.epoch
        untouched = not self.cut_by_item and not self.sampler.cursor
        return self._start_of(epoch) if untouched and (place.passes, place.slot) != (epoch, 0) else place

    def _start_of(self, passes: int) -> Place:
        """A dataset that outlives a pass, in this process or a persistent worker, may have counted it."""
        if self._stateful and not self.options["num_workers"]:
            return Place(passes, states=((0, pack(self.dataset.state_dict())),))
        lasts = self._stateful and self.options["persistent_workers"] and self._final_states[0] == passes - 1
        return Place(passes, states=self._final_states[1] if lasts else ())

    def describe(self) -> State:
        place = self._started()
        return {
            "sampler": self.sampler.state_dict(),
            "batches": self.length(),
            "batch_size": self.batch_size,
            "stream": {
                "workers": self.options["num_workers"],
                "cut_by_item": self.cut_by_item,
                "states": place.states,
                "inherited": place.inherited,
            },
        }

    def progress(self) -> State:
        place = self._started()
        return {**super().progress(), "place": [place.passes, place.slot, place.offset, place.first_digest]}

    def revision(self) -> tuple[Any, ...]:
        place = self._started()
        return *super().revision(), place.passes, place.states, self._place.inherited

    def load(self, state: Mapping[str, Any]) -> None:
        if "stream" not in state:
            raise StateMismatchError(f"The dataset had indices, but is now a stream. Restore it, {RESTART}")
        saved, (passes, slot, offset, first_digest) = state["stream"], state["place"]
        compared: list[tuple[str, object, object]] = [("a StreamSampler", saved["cut_by_item"], self.cut_by_item)]
        compared += [("workers", saved["workers"], self.options["num_workers"])]
        if slot or offset:
            compared += [("batch_size", state["batch_size"], self.batch_size)]
            compared += [] if self.cut_by_item else [("a length in batches", state["batches"], self.length())]
        for name, then, now in compared:
            if then != now:
                raise StateMismatchError(
                    f"The stream was read with {name}: {then}, but now: {now}. Change it back, {RESTART}"
                )
        self.sampler.load_state_dict(state["sampler"])
        states = tuple(map(tuple, saved["states"])) if self._stateful else ()
        if states and not (slot or offset or self.options["num_workers"]):
            begin_pass_from(self.dataset, states[0][1])  # now, so that a set_epoch before the pass still counts
            states = ()
        self._place = Place(passes, slot, offset, first_digest, states, saved["inherited"])

    def restart(self, state: Mapping[str, Any]) -> None:
        self.sampler.restart_from(state["sampler"])
        self._place = Place(state["place"][0] + 1 if "place" in state else 0)

    def take_over(self, state: Mapping[str, Any]) -> None:
        try:
            # The new dataset is the user's to position, unless a pass is under way.
            under_way = any(state.get("place", [0, 0, 0])[1:3])
            changes = {"inherited": True} if under_way else {"states": ()}
            self.load({**state, "stream": {**state["stream"], **changes}} if "stream" in state else state)
        except StateMismatchError:
            self.restart(state)

    def rewind(self) -> None:
        super().rewind()
        self._place = Place()

    def detached(self) -> "StreamReader":
        twin = super().detached()
        twin._place, twin._open, twin._ends_together = self._started(), None, False
        return twin

    def __getstate__(self) -> State:
        return {**super().__getstate__(), "_open": None}
