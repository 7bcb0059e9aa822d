"""One training loader as Lightning sees it."""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from lsamplers import ranks
from lsamplers.loading.indexed import IndexedReader
from lsamplers.loading.loader import ResumableLoader
from lsamplers.loading.reader import Reader


class FeedMark(NamedTuple):
    """A feed as it stood after some batch."""

    reader: Reader
    done: int
    cycles: int
    skipping: int
    start_skips: int


class Feed:
    """It shows no sampler and no state, so that Lightning neither moves nor saves the loader behind our back."""

    def __init__(self, name: str, loader: ResumableLoader, run: Any) -> None:
        self.name, self.loader, self._run = name, loader, run
        self.done = 0  # batches handed over in this pass
        self.cycles = 0  # passes finished in this epoch, beside a longer loader
        self._steps: int | None = None  # in a pass, where the ranks' own lengths differ
        self._start_skips = 0  # batches that on_train_epoch_start asked to skip
        self._pass_over = False
        self._reading: Generator[Any, None, None] | None = None

    dataset = property(lambda self: self.loader.dataset)

    @property
    def worker_init_fn(self) -> Any:
        return self.loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:  # for seed_everything(workers=True)
        self.loader.worker_init_fn = function

    def length(self) -> int | None:
        return self.loader.reader.length() if self._steps is None else self._steps

    def __len__(self) -> int:
        if (length := self.length()) is None:
            raise TypeError("The stream has no length.")
        return length

    def __iter__(self) -> Iterator[Any]:
        self._reading = self._read()
        return self._reading

    def _read(self) -> Generator[Any, None, None]:
        reader = self.loader.reader
        if not self._run.is_training():  # the Tuner's trial runs leave no trace
            yield from reader.glance()
            return
        if self._pass_over:
            reader.next_pass()
            reader.begin_epoch(on_all_ranks=True)
            self.done, self.cycles, self._pass_over = 0, self.cycles + 1, False
        while self.done != self._steps:
            for batch in reader.read():
                self.done += 1
                yield batch
                if self.done == self._steps:
                    break
            if self._steps is None or self.done >= self._steps or not isinstance(reader, IndexedReader):
                break
            reader.sampler.move_to(reader.sampler.epoch, 0)  # repeats, until the rank with the most data is through
        self._pass_over = True

    def before_start_hooks(self, already_skipped: int) -> None:
        self.loader.already_skipped, self._start_skips = already_skipped, already_skipped - self.loader.skipping

    def after_start_hooks(self) -> None:
        self.loader.already_skipped, self._start_skips = 0, self._start_skips + self.loader.skipping

    def begin_epoch(self) -> None:
        reader = self.loader.reader
        reader.sampler.held, self._steps, self._pass_over = True, None, False
        reader.begin_epoch(on_all_ranks=True)
        if ranks.process_count() == 1:
            return
        if not reader.per_rank and isinstance(reader, IndexedReader):
            reader.require_agreement(f"loader {self.name!r}")
        elif None not in (lengths := ranks.gather(reader.length())) and len(set(lengths)) > 1:
            batches = self.loader.batch_sampler
            pads = batches is not None and batches.pad and not batches.drop_last and all(lengths)
            self._steps = (max if pads else min)(length or 0 for length in lengths)

    def skip(self) -> None:
        """Carry out what `loader.skip` asked for."""
        reader, asked = self.loader.reader, self.loader.skipping
        if asked:
            length = reader.length()
            batches = asked if length is None else min(asked, length - reader.batches_done())
            reader.skip(batches)
            self.done, self.loader.skipping = self.done + batches, 0

    def mark(self) -> FeedMark:
        reader = self.loader.reader.detached()
        reader.sampler.held = self.loader.reader.sampler.held
        return FeedMark(reader, self.done, self.cycles, self.loader.skipping, self._start_skips)

    def finish_epoch(self) -> None:
        self._stop_reading()
        self.loader.reader.sampler.held = False
        self.loader.reader.finish_epoch()
        self.done, self.cycles, self._steps = 0, 0, None

    def manage(self) -> None:
        self.loader.reader.sampler.managed = self.loader.reader.shielded = True

    def release(self) -> None:
        self._stop_reading()
        self.loader.reader.stop_workers()
        self.loader.reader.sampler.managed = self.loader.reader.sampler.held = False

    def _stop_reading(self) -> None:
        if self._reading is not None:
            self._reading.close()
            self._reading = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reading": None}
