"""Samples in order, or shuffled."""

from collections.abc import Sized

from lsamplers.core.errors import flag, optional_count
from lsamplers.core.permutation import Indices, permute, random_below
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.families.passes import in_passes, pass_key


class SequentialSampler(ResumableSampler):
    """0, 1, 2, ..."""

    def __init__(self, size: int | Sized | None = None) -> None:
        super().__init__(size)

    def order(self, epoch: int, positions: Indices) -> Indices:
        return positions


class RandomSampler(ResumableSampler):
    """A new shuffle for every pass over the data, or independent draws with `replacement`.

    With `epoch_size`, epochs are cut from the endless run of passes, so short epochs still cover everything.
    """

    def __init__(
        self,
        size: int | Sized | None = None,
        *,
        seed: int | None = None,
        replacement: bool = False,
        epoch_size: int | None = None,
    ) -> None:
        self.replacement = flag("replacement", replacement)
        self.epoch_size = optional_count("epoch_size", epoch_size)
        super().__init__(size, seed=seed)

    def prepare(self) -> None:
        if self.epoch_size and not self.size:
            raise ValueError(f"size is 0, so an epoch_size of {self.epoch_size} cannot be drawn. Add samples.")

    def epoch_length(self) -> int:
        return self.epoch_size or self._known_size()

    def order(self, epoch: int, positions: Indices) -> Indices:
        if self.replacement:
            return random_below(self.key(epoch, "draws"), positions, self._known_size())
        size, key = self._known_size(), self.key("passes")
        if self.epoch_size is None:
            return permute(positions, size, pass_key(key, epoch))
        return in_passes(positions, size, key, epoch * self.epoch_size)
