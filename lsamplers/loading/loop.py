"""A source in a loop of the user's own: each iteration is the rest of an epoch."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from lsamplers.core import cycling, group, seeds
from lsamplers.core.errors import whole_number
from lsamplers.core.loop_seeds import SINCE_BUILT, LoopSeeds
from lsamplers.core.permutation import derive_key
from lsamplers.core.stored import State
from lsamplers.loading import side_by_side
from lsamplers.loading.fingerprints import size_of
from lsamplers.loading.indexed.source import IndexedSource
from lsamplers.loading.source import Source


class Loop:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.given_place: tuple[int, int] | None = None  # its rank and world size
        self._seeds, source.step_salt = LoopSeeds(), None
        self._seeds_agreed = False
        self._agreed_early = False  # so the first batch needs no other rank
        self._order_is_settled = False  # with the other ranks, whatever seed follows
        self._is_just_loaded = False
        self._is_new = True  # nothing has been read in its order
        # The position after the batch last handed over. In a list, because a subclass makes attributes slow to set.
        self._last_batch: list[tuple[int, int] | None] = [None]
        self._loops = 0  # that are running

    rank = property(lambda self: self.source.rank)
    world_size = property(lambda self: self.source.world_size)
    replay_rng = property(lambda self: self.source.replay_rng)

    @property
    def epoch(self) -> int:
        return self.source.position.epoch + (self._was_left_at_its_end() and not self._loops)

    @property
    def batches_done(self) -> int:
        """In this epoch, for `enumerate(loader, loader.batches_done)`."""
        return 0 if self._was_left_at_its_end() and not self._loops else self.source.batches_done()

    def take_place(self, rank: int, world_size: int, with_all_processes: bool = False) -> None:
        """As a Trainer or Fabric says. Under tensor parallelism, several processes have one rank."""
        self.given_place = rank, world_size
        self.source.take_place(self.given_place)
        self.source.is_with_all_processes = with_all_processes

    def __len__(self) -> int:
        if not self.source.position.is_lent:
            self.source.take_place(self.given_place)
            self._notice_changes()
        if (length := self.source.length()) is None:
            raise TypeError("This loader has no length, because its stream or sampler has none.")
        return length

    def _notice_changes(self) -> None:
        if isinstance(self.source, IndexedSource) and self.source.looks_changed():
            self.source.refresh()

    def __del__(self) -> None:
        # Left to the cycle collector, workers lose their queues first and take five seconds each to stop.
        if "source" in vars(self) and not sys.is_finalizing():
            self.source.close()

    def __bool__(self) -> bool:
        return True

    # Reading

    def __iter__(self) -> Iterator[Any]:
        return self.watched(self.rest_of_epoch())

    def watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        return cycling.noticed(batches) if self._is_just_loaded else batches

    def rest_of_epoch(self) -> Iterator[Any]:
        """While a Trainer uses the loader, anybody else gets a look that moves nothing."""
        source, position = self.source, self.source.position
        if position.is_lent:
            yield from source.look()
            return
        together = self._open()
        epoch, seed, is_alone = position.epoch, self._step_seed(), self._agreed_early
        batches = group.while_all_have(source.read()) if together and source.ends_with_shortest else source.read()
        self._loops += 1
        try:
            with side_by_side.BeingRead(source):
                for batch in batches:
                    self._last_batch[0] = epoch, position.cursor
                    if source.replay_rng:
                        seeds.seed_globals(derive_key(seed, epoch, source.items_done()))
                    yield batch
                    if is_alone:  # so it was more than a look
                        self._share_seeds()
                        seed, is_alone = self._step_seed(), False
        finally:
            self._loops -= 1
        if position.epoch == epoch:
            source.finish_epoch()
            if source.replay_rng:
                seeds.seed_globals(derive_key(seed, epoch, "end"))

    def start_over(self) -> None:
        """After a look at the first batch."""
        self.source.rewind(self.source.position.epoch)
        self.source.step_salt, self._is_new = None, True
        self._seeds.wait(SINCE_BUILT)

    def _was_left_at_its_end(self) -> bool:
        source = self.source
        unmoved = self._last_batch[0] == (source.position.epoch, source.position.cursor)
        return unmoved and source.batches_done() == source.length()

    def _finish_left_epoch(self) -> None:
        """Until something else is asked of it, its state stays that of the last batch."""
        if self._was_left_at_its_end():
            self.source.finish_epoch()

    def _open(self) -> bool:
        """Returns whether all processes read this loader together."""
        source = self.source
        source.take_place(self.given_place)
        self._finish_left_epoch()
        side_by_side.catch_up(source)
        source.refresh()
        self._seeds.begin()
        self._follow_late_seed()
        together = self._is_read_by_all() and not self._agreed_early
        is_seeded = source.per_rank or source.sampler is None or source.sampler.seed_is_explicit
        if together:
            self._share_seeds()
        elif not self._agreed_early and 1 < source.world_size < group.process_count() and not is_seeded:
            raise ValueError(
                f"seed is None, but world_size={source.world_size} covers only some of the {group.process_count()} "
                "processes, so they cannot agree on one. Pass a seed."
            )
        if self._is_new and not source.position.cursor:
            side_by_side.set_apart(source)
        self._is_new = self._is_just_loaded = False
        if source.step_salt is None:
            is_indexed = isinstance(source, IndexedSource) and not source.per_rank  # what is equal on all ranks
            source.step_salt = derive_key(source.seed, size_of(source.dataset)) if is_indexed else 0
        if source.is_with_all_processes:
            source.announce(source.position.epoch)
        source.open("the loader", together)
        return together

    def _is_read_by_all(self) -> bool:
        return seeds.are_the_whole_group(
            group.process_count() if self.source.is_with_all_processes else self.world_size
        )

    def set_epoch(self, epoch: int) -> None:
        if not self.source.position.is_lent:
            self._finish_left_epoch()
            self.source.set_epoch(whole_number("epoch", epoch))

    def skip(self, n: int) -> None:
        """Step over the next `n` batches of this epoch. They are not read, unless they are a stream's."""
        source, position = self.source, self.source.position
        if not self._loops:
            self._finish_left_epoch()
        source.refresh()
        repeated = min(whole_number("n", n), source.repeated_skips)
        n, length, source.repeated_skips = n - repeated, source.length(), source.repeated_skips - repeated
        if length is not None and n > (left := length - source.batches_done() - position.changes.skip):
            raise ValueError(f"n is {n}, but this epoch has {left} batches left. Skip the others in the next epoch.")
        if position.is_lent:
            position.queue(skip=position.changes.skip + n)
        else:
            source.skip(n)

    # Seeds

    def _step_seed(self) -> int:
        seed, salt = seeds.of_rank(self._seeds.by_rank, self.rank), self.source.step_salt
        return derive_key(seed, salt) if salt else seed

    def _follow_late_seed(self) -> None:
        """Under Fabric the order follows too, as a DataLoader's would."""
        source, seed = self.source, self._seeds.follow()
        is_free = source.step_salt is None and source.generator is None and not self._order_is_settled
        if seed is not None and source.is_with_all_processes and is_free:
            source.suggest_seed(seed)

    def agree_early(self) -> None:
        """Every process calls this, so that one of them may look at the first batch alone."""
        if self._is_read_by_all() and self.source.agree_early("the loader"):
            self._agreed_early = self._order_is_settled = True
            self._seeds.share(self.rank)

    def _share_seeds(self) -> None:
        """Every process calls this, so that any one's state holds the seeds of all."""
        source, has_begun = self.source, self.source.step_salt is not None
        self._follow_late_seed()
        if self._is_read_by_all() and not self._seeds_agreed:
            self._seeds.share(self.rank)
            if self._agreed_early and has_begun:
                source.agree_early("the loader")  # the data may have changed since
            elif not source.per_rank:
                source.suggest_seed(group.from_first(source.seed))
            self._seeds_agreed = has_begun
        self._agreed_early &= not has_begun

    # Saving

    def state_dict(self) -> State:
        return self._state(knows_all_ranks=not self._is_read_by_all())

    def shared_state(self) -> State:
        """Every process calls this."""
        self._share_seeds()
        return self._state(knows_all_ranks=True)

    def _state(self, knows_all_ranks: bool) -> State:
        self._follow_late_seed()
        self.source.awaited_seed = self._seeds.awaited(knows_all_ranks)
        return self.source.state(self._seeds.by_rank)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. If it does not fit, `on_mismatch` decides."""
        position = self.source.position
        self.source.take_place(self.given_place)
        self.source.load(state, "The loader")
        self._seeds.by_rank, self._last_batch[0] = list(state["step_seeds"]), None
        self._seeds.wait(state.get("awaited_seed"))
        self._follow_late_seed()
        self._is_new = not (position.epoch or position.cursor)
        self._agreed_early = self._seeds_agreed = False
        self._is_just_loaded = not self._is_new
