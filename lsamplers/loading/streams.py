"""Reading an IterableDataset, where an epoch is one pass and the workers collate."""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

from tqdm.auto import tqdm

from lsamplers.core.errors import RESTART, StateMismatchError, length_of
from lsamplers.core.permutation import derive_key
from lsamplers.core.stored import State, pack, saves_itself
from lsamplers.loading.source import Source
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
from lsamplers.samplers.base import ResumableSampler

S = TypeVar("S", bound="StreamSource")
_STATE_EVERY = 16  # chunks of one worker
_REPLAYED_AT_ONCE = 64
END = object()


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


class StreamSource(Source):
    kind = "stream"
    resumes = "by replay"
    ends_with_shortest = True
    collates_in_workers = True

    def __init__(
        self,
        dataset: Any,
        options: dict[str, Any],
        batch_size: int | None,
        drop_last: bool,
        sampler: ResumableSampler | None = None,
    ) -> None:
        super().__init__(dataset, options, sampler)
        self.batch_size, self.drop_last, self._chunk = batch_size, drop_last, batch_size or 1
        self.stateful = False  # its own state is trusted
        self._place = Place()
        self._final_states: tuple[int, tuple[tuple[int, Any], ...]] = (-1, ())  # of the workers, after that pass
        self._open: tuple[Place, Generator[tuple[Place, Any], None, None]] | None = None

    def trust_state(self, trusted: bool) -> None:
        self.stateful = trusted and saves_itself(self.dataset)
        self.resumes = "from its own state" if self.stateful else "by replay"

    def take_place(self, in_trainer: tuple[int, int] | None) -> None:
        super().take_place(in_trainer)
        self.per_rank = True

    def length(self) -> int | None:
        items = length_of(self.dataset if self.sampler is None else self.sampler)
        return None if items is None else items // self._chunk if self.drop_last else -(-items // self._chunk)

    def items_done(self) -> int:
        return self.position.cursor * (self._chunk if self.collates_in_workers else 1)

    def read(self) -> Iterator[Any]:
        position, epoch = self.position, self.position.epoch
        while position.epoch == epoch:
            self._place = self._started()
            if (batch := self._advance()) is END:
                return
            position.move_to(epoch, position.cursor + 1)
            yield batch

    def finish_epoch(self) -> None:
        # A dataset may count the pass as it ends, which it has not seen if we stopped at its length or resumed there.
        unfinished = self._open is None or self.length() is not None
        if self.stateful and self.collates_in_workers and self.position.cursor and unfinished:
            self._advance()
        super().finish_epoch()

    def rewind(self, epoch: int = 0) -> None:
        super().rewind(epoch)
        self._place = Place()

    def close(self) -> None:
        self._end_reading()
        super().close()

    # A pass

    @property
    def _worker_count(self) -> int:
        return int(self.options["num_workers"]) or 1

    def _collate(self) -> Callable[[list[Any]], Any]:
        collate = self.options["collate_fn"]
        return partial(_only, collate) if self.batch_size is None else collate

    def _started(self) -> Place:
        place, epoch = self._place, self.position.epoch
        return place if self.position.cursor or (place.passes, place.slot) == (epoch, 0) else self._start_of(epoch)

    def _start_of(self, passes: int) -> Place:
        """A dataset that outlives a pass, in this process or a persistent worker, may have counted it."""
        if self.stateful and not self.options["num_workers"]:
            return Place(passes, states=((0, pack(self.dataset.state_dict())),))
        lasts = self.stateful and self.options["persistent_workers"] and self._final_states[0] == passes - 1
        return Place(passes, states=self._final_states[1] if lasts else ())

    def _advance(self) -> Any:
        if self._open is None or self._open[0] is not self._place:
            self._end_reading()
            rest = self._from(self._place)
        else:
            rest = self._open[1]
        self._open = None  # so that an error starts a new replay
        place, content = next(rest, (self._place, END))
        self._place, self._open = place, (place, rest)
        return content

    def _end_reading(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None

    def _from(self, place: Place) -> Generator[tuple[Place, Any], None, None]:
        """The rest of a pass: each batch or item, and the place after it."""
        workers, persistent = self._worker_count, self.options["persistent_workers"]
        place = replace(place, states=place.states or ((0, None),) * workers)
        replay = self._replay_requests(place)
        # As under DataLoader, workers get a new seed with every pass unless they persist.
        seed = derive_key(self.seed_for_fetches(), "workers", -1 if persistent else place.passes)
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
            if not self.collates_in_workers:
                for used in range(before.offset + 1, len(reply.content)):
                    yield Place(before.passes, slot, used, before.first_digest, before.states), reply.content[used - 1]
            yield place, reply.content if self.collates_in_workers else reply.content[-1]

    def _replay_requests(self, place: Place) -> list[Request]:
        """Whole rounds that bring every worker to its place, then part of one so that the right worker is next."""
        workers = self._worker_count
        done = [chunks for chunks, _ in place.states]
        goal = [(place.slot - worker + workers - 1) // workers for worker in range(workers)]
        requests = [
            Request(0, 0, opening=Opening(place.passes, self.seed_for_fetches(), state, not chunks))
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
        if self.on_mismatch != "restart":
            raise StateMismatchError(
                f"The stream now {problem}. Restore its data and let it draw only from the global generators or a "
                'fixed seed, or pass on_mismatch="restart" to go on from the same count regardless.'
            )
        warnings.warn(f"The stream now {problem}, so this pass may repeat or miss samples.", stacklevel=2)

    def _started_workers(self) -> Workers:
        if self._workers is None:
            whole = self.collates_in_workers
            server = StreamServer(
                self.dataset, self._chunk, self._collate() if whole else None, self.drop_last and whole
            )
            server.replay_rng, server.start_worker = self.replay_rng, self.options["worker_init_fn"]
            server.stateful = self.stateful
            pins = self.options["pin_memory"] and whole
            ours = {"collate_fn": as_is, "worker_init_fn": start_stream_worker, "pin_memory": pins}
            self._workers = Workers(server, False, self.options | ours, self.position.is_lent)
        return self._workers

    # Saving

    def mark(self: S) -> S:
        twin = super().mark()
        twin._place, twin._open = self._started(), None
        return twin

    def _describe(self) -> State:
        place = self._started()
        return {
            "batches": self.length(),
            "stream": {"workers": self.options["num_workers"], "states": place.states, "inherited": place.inherited},
            "place": [place.passes, place.slot, place.offset, place.first_digest],
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        saved, (passes, slot, offset, first_digest) = state["stream"], state["place"]
        compared: list[tuple[str, object, object]] = [("workers", saved["workers"], self.options["num_workers"])]
        if slot or offset:
            compared += [("batch_size", state["batch_size"], self.batch_size)]
            compared += [("a length in batches", state["batches"], self.length())] if self.sampler is None else []
        for name, then, now in compared:
            if then != now:
                raise StateMismatchError(
                    f"The stream was read with {name}: {then}, but now: {now}. Change it back, {RESTART}"
                )
        if self.sampler is None:
            self.position.move_to(state["epoch"], state["batch"])
        else:
            self.sampler.load_state_dict(state["sampler"])
        states = tuple(map(tuple, saved["states"])) if self.stateful else ()
        if states and not (slot or offset or self.options["num_workers"]):
            begin_pass_from(self.dataset, states[0][1])  # now, so that a set_epoch before the pass still counts
            states = ()
        self._place = Place(passes, slot, offset, first_digest, states, saved["inherited"])

    def _restart(self, state: Mapping[str, Any]) -> None:
        super()._restart(state)
        self.suggest_seed(state["seed"])
        self._place = Place(state["place"][0] + 1 if "place" in state else 0)

    def _take_over(self, state: Mapping[str, Any]) -> None:
        if state["kind"] == self.kind:
            # The new dataset is the user's to position, unless a pass is under way.
            changes = {"inherited": True} if any(state["place"][1:3]) else {"states": ()}
            with suppress(StateMismatchError):
                return self._load({**state, "stream": {**state["stream"], **changes}})
        return self._restart(state)

    def __getstate__(self) -> State:
        return {**super().__getstate__(), "_open": None}
