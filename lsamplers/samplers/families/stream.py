"""Epochs of a fixed length, for data without indices."""

from lsamplers.core.errors import whole_number
from lsamplers.core.permutation import Indices
from lsamplers.samplers.base import ResumableSampler


class StreamSampler(ResumableSampler):
    """Counts items. As a loader's sampler, it cuts an `IterableDataset` into epochs of `epoch_size` items per rank."""

    def __init__(self, epoch_size: int) -> None:
        super().__init__(whole_number("epoch_size", epoch_size, low=1))

    @property
    def epoch_size(self) -> int:
        return len(self)

    def prepare(self) -> None:
        whole_number("epoch_size", self.size, low=1)

    def order(self, epoch: int, positions: Indices) -> Indices:
        return positions

    def next(self, n: int) -> int | None:
        """How many items to take, up to `n`, or None once the epoch is used up."""
        count = min(whole_number("n", n, low=1), len(self) - self.cursor)
        self._position.move_to(self.epoch, self.cursor + count)
        return count or None
