"""Reading an IterableDataset whose passes run on, and which a `StreamSampler` cuts into epochs by item."""

from collections.abc import Iterator
from typing import Any

from lsamplers.core.permutation import derive_key
from lsamplers.core.seeds import seed_globals
from lsamplers.core.stored import State
from lsamplers.loading.streams.passes import END
from lsamplers.loading.streams.source import StreamSource
from lsamplers.loading.streams.worker import Collate
from lsamplers.loading.workers import pinned
from lsamplers.samplers.families.stream import StreamSampler


class CutStreamSource(StreamSource):
    kind = "cut stream"
    ends_with_shortest = collates_in_workers = False
    sampler: StreamSampler
    _collating: Collate | None = None

    def batches_done(self) -> int:
        return -(-self.position.cursor // self._chunk)

    def set_epoch(self, epoch: int) -> None:
        """Such an epoch is wherever the ones before it end."""
        if epoch < self.position.epoch:
            self.rewind()
        while self.position.epoch < epoch:
            self.skip(self.length() or 0)
            self.finish_epoch()

    def read(self) -> Iterator[Any]:
        position, epoch = self.position, self.position.epoch
        while position.epoch == epoch and self.batches_done() < (self.length() or 0):
            size = min(self._chunk, len(self.sampler) - position.cursor)
            batch = self._cut_batch(size)
            position.move_to(epoch, position.cursor + size)
            yield batch

    def _cut_batch(self, size: int) -> Any:
        items: list[Any] = []
        self._place = self._started()
        while len(items) < size:
            if (item := self._advance()) is not END:
                items.append(item)
            elif self._place.slot:
                self._place = self._start_of(self._place.passes + 1)
                self._place = self._started()
            else:
                raise ValueError(f"dataset is empty: the stream gave no item on rank {self.rank}. Give each rank some.")
        key = derive_key(self.seed_for_fetches(), "collate", self.position.epoch, self.position.cursor)
        if self.replay_rng:
            seed_globals(key)
        self._collating = self._collating or self._collate()
        batch = self._collating(items, key + self.rank if self.replay_rng else None)
        return pinned(batch) if self.options["pin_memory"] else batch

    def close(self) -> None:
        super().close()
        self._collating = None

    def _is_in_another_pass(self) -> bool:
        return False

    def _describe(self) -> State:
        return {**super()._describe(), "sampler": self.sampler.state_dict()}
