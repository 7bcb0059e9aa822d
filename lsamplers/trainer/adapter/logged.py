"""What `self.log(on_epoch=True)` gathers over an epoch."""

from collections.abc import Iterable
from typing import Any

from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer


def is_monitored(metric: Any, watchers: Iterable[Any]) -> bool:
    monitors = metric.meta.name, f"{metric.meta.name}_epoch"
    return bool(metric.meta.on_epoch) and any(getattr(watcher, "monitor", None) in monitors for watcher in watchers)


def plateau_watches_epoch_sum(trainer: Trainer) -> bool:
    plateaus = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    return any(is_monitored(metric, plateaus) for metric in names.results(trainer).values())


def count_in_floats(trainer: Trainer, results: Any) -> None:
    # Lightning averages the ranks' sample counts as integers, so 21 samples on two ranks would count as 20.
    if trainer.world_size > 1:
        for metric in results.values():
            if hasattr(metric, "cumulated_batch_size"):
                metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype, copy=True)
