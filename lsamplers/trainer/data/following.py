"""Changes to the DataModule's attributes, which train_dataloader() would read on resume and so must count before."""

from typing import Any

from lsamplers.core.errors import length_of
from lsamplers.loading.source import Source


class Attributes:
    """Those that the loaders were built from: a dataset, and `batch_size` where the Tuner would look for it."""

    def __init__(self, owner: object, sources: list[Source]) -> None:
        self._attributes: dict[str, Any] = getattr(owner, "__dict__", {})
        places = self._attributes, getattr(owner, "hparams", {})
        self._holder = next((place for place in places if "batch_size" in place), {})
        datasets = [source.dataset for source in sources if source.dataset is not None]
        self._datasets = {name: each for name, each in self._attributes.items() if any(each is one for one in datasets)}
        self._batch_size = self._holder.get("batch_size")
        recut = [source for source in sources if source.can_be_recut]
        self._sized = [source for source in recut if source.batch_size == self._batch_size is not None]

    def dataset_was_resized(self) -> bool:
        """Whether one was replaced by a dataset of another length."""
        now = self._attributes
        return any(length_of(now.get(name)) not in (None, length_of(then)) for name, then in self._datasets.items())

    def pass_on_batch_size(self) -> None:
        if (batch_size := self._holder.get("batch_size")) != self._batch_size:
            self._batch_size = batch_size
            for source in self._sized:
                source.batch_size = batch_size

    def show_batch_size(self) -> None:
        """After a load, which may have brought back one that was changed while running."""
        for source in self._sized[:1]:
            if (coming := source.position.changes.batch_size or source.batch_size) != self._batch_size:
                self._holder["batch_size"] = self._batch_size = coming

    def values(self) -> dict[str, Any]:
        return {"batch_size": self._holder.get("batch_size")} | {
            name: self._attributes.get(name) for name in self._datasets
        }

    def forget_changed_since(self, before: dict[str, Any]) -> None:
        """An attribute that an evaluation loader's hook sets is a scratch variable, and says nothing about training."""
        changed = {name for name, value in self.values().items() if value is not before[name]}
        self._datasets = {name: dataset for name, dataset in self._datasets.items() if name not in changed}
        self._sized = [] if "batch_size" in changed else self._sized
