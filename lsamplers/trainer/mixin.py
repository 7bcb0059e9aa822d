"""The one line that a DataModule needs."""

import functools
from collections.abc import Callable, Collection, Sized
from typing import Any

import torch

from lsamplers.loading.adoption import Surroundings
from lsamplers.samplers.base import ResumableSampler
from lsamplers.stored import State
from lsamplers.trainer import building, callbacks, failure, internals
from lsamplers.trainer.feeds import Feeds
from lsamplers.trainer.run import Run


class ResumableMixin:
    """Makes a LightningDataModule's training resume exactly. It needs no `__init__`, callback or Trainer flag.

    The options are attributes, set on the class or the instance:

    - `on_mismatch`: "restart" begins a fresh pass where a checkpoint does not fit the data; "error" raises.
    - `exact_eval`: share validation and test data among the ranks without repeats.
    - `pad`: fill an epoch's last step with repeats, so that all ranks have equal shapes.
    - `replay_rng`: seed the global generators from the position before each fetch and each step.
    - `trust_stream_state`: resume a stream from its own `state_dict` and not by fast-forwarding.
    - `unmanaged_loaders`: names of training loaders to pass through as they are.
    """

    on_mismatch: str = "error"
    exact_eval: bool = False
    pad: bool = True
    replay_rng: bool = True
    trust_stream_state: bool = False
    unmanaged_loaders: Collection[str | int] = ()

    _lsamplers_run: Run | None = None
    _lsamplers_feeds: Feeds | None = None  # built outside a Trainer
    _lsamplers_building = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if internals.derives_from(cls, "LightningModule"):
            raise TypeError(f"{cls.__name__} is a LightningModule. ResumableMixin goes on the LightningDataModule.")
        owner = next((base for base in cls.__mro__ if "train_dataloader" in vars(base)), None)
        if owner is not None and owner.__name__ != "DataHooks":
            method = vars(owner)["train_dataloader"]
            if not getattr(method, "adopts", False):
                cls.train_dataloader = _adopting(method)  # type: ignore[attr-defined]

    @property
    def trainer(self) -> Any:
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        vars(self)["trainer"] = trainer
        if getattr(trainer, "datamodule", None) is self:
            internals.extend(trainer)
            failure.undo(trainer)
            callbacks.put_first(trainer)
            if trainer.state.fn == "fit":
                self._lsamplers_run = Run.for_fit(self, trainer)

    @property
    def samplers(self) -> dict[str, ResumableSampler]:
        """The live samplers of the training loaders, by name. A single loader is "train"."""
        run = self._lsamplers_run
        feeds = run.feeds if run is not None and run.feeds.by_name else self._lsamplers_feeds
        loaders = {} if feeds is None else feeds.loaders()
        return {name: loader.sampler for name, loader in loaders.items() if loader.sampler is not None}

    def reset(self, new_size: int | Sized | None = None, name: str = "train", **columns: Any) -> None:
        """Resize a loader or give it new arrays: from `on_train_epoch_start` for that epoch, else for the next."""
        if (run := self._lsamplers_run) is not None and run.is_training():
            run.follow_dataset()
        samplers, name = self.samplers, str(name)
        if samplers and name not in samplers:
            raise ValueError(f"name is {name!r}, but the loaders with a sampler are {list(samplers)}.")
        if samplers:
            samplers[name].reset(new_size, **columns)
        if run is None or not run.is_training():
            vars(self).setdefault("_lsamplers_resets", []).append((new_size, name, columns))

    def _apply_waiting_resets(self) -> None:
        for new_size, name, columns in vars(self).pop("_lsamplers_resets", ()):
            self.reset(new_size, name, **columns)

    def _evaluation_loaders(self, trainer: Any, build: Callable[[], Any], hook: str) -> Any:
        attributes = (self._lsamplers_run.feeds if self._lsamplers_run else Feeds(self)).attributes
        before = attributes.values()
        returned, mode = internals.split_combined(build())
        attributes.forget_changed_since(before)
        around, equal_steps = internals.surroundings(trainer), internals.shards_parameters(trainer)
        run = internals.fit_run(trainer) if trainer.state.fn == "fit" else None
        seed = None if run is None else run.evaluation_seed()
        structure = building.evaluation_loaders(self, returned, around, hook, equal_steps, seed)
        return structure if mode is None else internals.combine(trainer, structure, mode)

    def _unused_state(self) -> State | None:
        """The resets given to loaders that were built before any Trainer asked for them."""
        feeds, self._lsamplers_feeds = self._lsamplers_feeds, None
        for feed in feeds or ():
            feed.loader.reader.rewind()
        return None if feeds is None else feeds.describe(feeds.marks(), {})


def _adopting(method: Callable[..., Any]) -> Callable[..., Any]:
    """Outside a Trainer, train_dataloader() gives resumable loaders too. Inside one, the run adopts them."""

    @functools.wraps(method)
    def train_dataloader(self: ResumableMixin, *args: Any, **kwargs: Any) -> Any:
        trainers = self.trainer, self._lsamplers_run and self._lsamplers_run.trainer
        if self._lsamplers_building or any(
            getattr(getattr(each, "state", None), "status", None) == "running" for each in trainers
        ):
            return method(self, *args, **kwargs)
        self._lsamplers_building = True
        try:
            returned, mode = internals.split_combined(method(self, *args, **kwargs))
        finally:
            self._lsamplers_building = False
        structure, loaders = building.adopt_all(self, returned, Surroundings())
        building.seed_loaders(loaders, [torch.initial_seed()], agree=False)
        self._lsamplers_feeds = Feeds(self)
        self._lsamplers_feeds.replace(structure, loaders, "min_size", None, follow=False)
        return structure if mode is None else internals.combine(self, structure, mode)

    train_dataloader.adopts = True  # type: ignore[attr-defined]
    return train_dataloader
