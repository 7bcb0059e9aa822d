"""What a loader shows where Fabric would have put a DistributedSampler in."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler

from lsamplers.loading.loop import Loop


class _Shown(DistributedSampler[int]):
    """For its sizes and `set_epoch`. The order is the loader's."""

    on_set_epoch: Callable[[int], None]

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.on_set_epoch(epoch)


def injected_sampler(loop: Loop, on_set_epoch: Callable[[int], None]) -> Any:
    source, original = loop.source, loop.source.original
    if original is None or original.shows_sampler:
        return None
    shown = _Shown(source.dataset, source.world_size, source.rank, isinstance(original.sampler, RandomSampler))
    shown.epoch, shown.on_set_epoch = source.position.epoch, on_set_epoch
    return shown
