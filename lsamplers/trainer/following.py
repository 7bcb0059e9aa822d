"""Changes to the DataModule's attributes, which train_dataloader() would read on resume and so must count before."""

from typing import Any

from lsamplers.loading.loader import ResumableLoader
from lsamplers.samplers.wrapped import length_of


class Attributes:
    """Those that the loaders were built from: a dataset, and `batch_size` where the Tuner would look for it."""

    def __init__(self, datamodule: Any, loaders: dict[str, ResumableLoader]) -> None:
        self._datamodule = datamodule
        datasets = [loader.dataset for loader in loaders.values()]
        self._datasets = {
            name: value for name, value in vars(datamodule).items() if any(value is each for each in datasets)
        }
        self._batch_size = self._holder().get("batch_size")
        indexed = [loader for loader in loaders.values() if loader.batch_sampler is not None]
        self._sized = [loader for loader in indexed if loader.batch_size == self._batch_size is not None]

    def _holder(self) -> Any:
        places = vars(self._datamodule), getattr(self._datamodule, "hparams", {})
        return next((place for place in places if "batch_size" in place), {})

    def dataset_was_resized(self) -> bool:
        """Whether one was replaced by a dataset of another length."""
        now = vars(self._datamodule)
        return any(length_of(now.get(name)) not in (None, length_of(then)) for name, then in self._datasets.items())

    def pass_on_batch_size(self) -> None:
        if (batch_size := self._holder().get("batch_size")) != self._batch_size:
            self._batch_size = batch_size
            for loader in self._sized:
                loader.batch_size = batch_size

    def show_batch_size(self) -> None:
        """After a load, which may have brought back one that was changed while running."""
        for batches in [loader.batch_sampler for loader in self._sized[:1]]:
            if batches is not None and batches.next_batch_size != self._batch_size:
                self._holder()["batch_size"] = self._batch_size = batches.next_batch_size

    def values(self) -> dict[str, Any]:
        return {"batch_size": self._holder().get("batch_size")} | {
            name: vars(self._datamodule).get(name) for name in self._datasets
        }

    def forget_changed_since(self, before: dict[str, Any]) -> None:
        """An attribute that an evaluation loader's hook sets is a scratch variable, and says nothing about training."""
        changed = {name for name, value in self.values().items() if value is not before[name]}
        self._datasets = {name: dataset for name, dataset in self._datasets.items() if name not in changed}
        self._sized = [] if "batch_size" in changed else self._sized
