"""A ready-made DataModule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset

from lsamplers.config.building import ConfigSource, build_from_config
from lsamplers.core.errors import flag, optional_count
from lsamplers.loading.datasets import holds_datasets
from lsamplers.loading.loader import ResumableLoader
from lsamplers.loading.workers import FETCH_OPTIONS
from lsamplers.samplers.base import ResumableSampler
from lsamplers.trainer.mixin import ResumableMixin


class ResumableDataModule(ResumableMixin, LightningDataModule):
    """Datasets in, resumable loaders out. It takes DataLoader's options and the mixin's.

    Training data is shuffled unless a `sampler` is given, or it is a stream. The other datasets are read in order, with
    `eval_batch_size` and `eval_collate_fn`, or else those of training. Each may be a list or dict of datasets. No
    dataset is ever put into a checkpoint.
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        sampler: ResumableSampler | None = None,
        batch_size: int = 1,
        seed: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        eval_batch_size: int | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        eval_collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pad: bool = True,
        replay_rng: bool = True,
        exact_eval: bool = True,
        on_mismatch: str = "error",
        trust_stream_state: bool = False,
    ) -> None:
        passed = locals()
        super().__init__()
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self.sampler, self.batch_size, self.seed, self.shuffle = sampler, batch_size, seed, shuffle
        self.drop_last, self.eval_batch_size = drop_last, optional_count("eval_batch_size", eval_batch_size)
        self.eval_collate_fn = eval_collate_fn
        self.loader_options = {name: passed[name] for name in FETCH_OPTIONS if name in passed}
        self.pad, self.replay_rng, self.on_mismatch = pad, replay_rng, on_mismatch
        self.exact_eval, self.trust_stream_state = flag("exact_eval", exact_eval), trust_stream_state
        # Lightning looks at which of these exist, so a missing dataset must have none.
        for name in ("val", "test", "predict"):
            hook = f"{name}_dataloader"
            if passed[name] is None and getattr(type(self), hook) is getattr(ResumableDataModule, hook):
                setattr(self, hook, None)
        if train is not None:
            self._training_loader()  # mistakes surface here, and not inside fit

    @classmethod
    def from_config(
        cls,
        source: ConfigSource,
        *,
        train: Any,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        overrides: Sequence[str] = (),
        **keywords: Any,
    ) -> "ResumableDataModule":
        """Build from a YAML file, dict or DictConfig, whose keys are this class's arguments.

        `keywords` are arguments of this class or of the sampler, such as `collate_fn` or an array of `labels`. They
        take the place of the config's.
        """
        datasets = {"train": train, "val": val, "test": test, "predict": predict}
        return build_from_config(cls, source, overrides, datasets, keywords)

    @property
    def _unsaved_datasets(self) -> list[Any]:
        return [dataset for dataset in (self.train, self.val, self.test, self.predict) if dataset is not None]

    def _training_loader(self) -> ResumableLoader:
        by_default = self.sampler is None and not isinstance(self.train, IterableDataset)
        return ResumableLoader(
            self.train,
            self.batch_size,
            by_default if self.shuffle is None else self.shuffle,
            self.sampler,
            drop_last=self.drop_last,
            seed=self.seed,
            pad=self.pad,
            replay_rng=self.replay_rng,
            on_mismatch=self.on_mismatch,
            trust_stream_state=self.trust_stream_state,
            **self.loader_options,
        )

    def _evaluation_loader(self, dataset: Any) -> Any:
        if holds_datasets(dataset, self.train):
            if isinstance(dataset, Mapping):
                return {name: self._evaluation_loader(part) for name, part in dataset.items()}
            return [self._evaluation_loader(part) for part in dataset]
        batch_size = (
            self.eval_batch_size
            or (self.batch_size > 1 and self.batch_size)
            or getattr(self.sampler, "batch_size", None)
        )
        collate: dict[str, Any] = {} if self.eval_collate_fn is None else {"collate_fn": self.eval_collate_fn}
        return DataLoader(dataset, batch_size or 1, **(self.loader_options | collate))

    def train_dataloader(self) -> Any:
        return self._training_loader()

    def val_dataloader(self) -> Any:
        return self._evaluation_loader(self.val)

    def test_dataloader(self) -> Any:
        return self._evaluation_loader(self.test)

    def predict_dataloader(self) -> Any:
        return self._evaluation_loader(self.predict)
