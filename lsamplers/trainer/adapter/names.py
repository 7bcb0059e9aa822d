"""Typed access to every private name of Lightning's that we use. The check on attaching is made from these."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from lsamplers.core.stored import State
from lsamplers.trainer.adapter.package import Trainer, is_a, lightning_module

if TYPE_CHECKING:
    from lightning.pytorch.loops.progress import _BatchProgress, _Progress
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
else:
    _BatchProgress = _Progress = _ResultCollection = Any

TESTED_VERSIONS = "2.4, 2.5 and 2.6"
T = TypeVar("T")
ALL: list["Name[Any]"] = []


class Name(Generic[T]):
    """A dotted path from an object of the kind `of`. Before Lightning `since`, it may be missing and reads as None."""

    def __init__(self, path: str, of: str = "trainer", since: str = "") -> None:
        self.path, self.of, self.since = path, of, since
        parent, _, self._leaf = path.rpartition(".")
        self._get, self._get_parent = attrgetter(path), attrgetter(parent) if parent else None
        ALL.append(self)

    def __call__(self, owner: object) -> T:
        return getattr(*self.place(owner), None) if self.since else self._get(owner)  # type: ignore[return-value]

    def place(self, owner: object) -> tuple[Any, str]:
        return self._get_parent(owner) if self._get_parent else owner, self._leaf

    def set(self, owner: object, value: T) -> None:
        setattr(*self.place(owner), value)


_EPOCH = "fit_loop.epoch_loop."

# The Trainer and its connectors
accelerator_connector = Name[Any]("_accelerator_connector")
checkpoint_connector = Name[Any]("_checkpoint_connector")
loaded_checkpoint = Name[State]("_checkpoint_connector._loaded_checkpoint")
callback_metrics = Name[dict[str, Any]]("_logger_connector._callback_metrics")
logged_metrics = Name[dict[str, Any]]("_logger_connector._logged_metrics")
bar_metrics = Name[dict[str, Any]]("_logger_connector._progress_bar_metrics")
is_first_batch = Name[bool | None]("_logger_connector._first_loop_iter")
received_sigterm = Name[bool]("_signal_connector.received_sigterm")
hook_selector = Name[Any]("_data_connector._datahook_selector")
teardown = Name[Callable[[], None]]("_teardown")
validation_seconds = Name[float | None]("_val_check_time_interval", since="2.6")
last_validation_time = Name[float | None]("_last_val_time", "timed trainer", since="2.6")

# The training loops
epoch_progress = Name[_Progress]("fit_loop.epoch_progress")
batch_progress = Name[_BatchProgress](_EPOCH + "batch_progress")
logger_step = Name[int](_EPOCH + "_batches_that_stepped")
results = Name[_ResultCollection](_EPOCH + "_results")
fetcher = Name[Any]("fit_loop._data_fetcher")
can_stop_early = Name[bool]("fit_loop._can_stop_early")
should_reload = Name[bool]("fit_loop._should_reload_train_dl")
train_reload_epoch = Name[float]("fit_loop._last_train_dl_reload_epoch")
val_reload_epoch = Name[float](_EPOCH + "val_loop._last_val_dl_reload_epoch")
validation_steps = Name[dict[int, int]](_EPOCH + "val_loop._seen_batches_per_dataloader")
validation_batches = Name[list[float]](_EPOCH + "val_loop._max_batches")
is_accumulating = Name[Callable[[], bool]](_EPOCH + "_should_accumulate")
epoch_is_complete = Name[Callable[[], bool]](_EPOCH + "_num_ready_batches_reached")
validates_this_epoch = Name[Callable[[], bool]](_EPOCH + "_should_check_val_epoch")
step_arguments = Name[Callable[..., dict[str, Any]]](_EPOCH + "_build_kwargs")
should_validate = Name[Callable[..., bool]](_EPOCH + "_should_check_val_fx")
broadcast_sigterm = Name[Callable[[], None]](_EPOCH + "_broadcast_sigterm_tensor", since="2.6")

# Any loop that reads data
combined_loader = Name[Any]("_combined_loader", "loop")
data_source = Name[Any]("_data_source", "loop")
restarting = Name[bool]("_restarting", "loop")
loaded_from_state = Name[bool]("_loaded_from_state_dict", "loop", since="2.6")
resuming = Name[bool]("_resuming_from_checkpoint", "loop", since="2.6")
evaluation_results = Name[_ResultCollection]("_results", "evaluation loop")

# A CombinedLoader and its fetcher
mode = Name[str]("_mode", "combined")
shown_loaders = Name[Any]("_iterables", "combined")
iterator = Name[Any]("_iterator", "combined")
next_index = Name[int]("_iterator._idx", "combined")
consumed = Name[list[bool]]("_iterator._consumed", "combined")
start_profiler = Name[Callable[[], None]]("_start_profiler", "fetcher")
stop_profiler = Name[Callable[[], None]]("_stop_profiler", "fetcher")
before_fetch = Name[Callable[[], None]](_EPOCH + "_on_before_fetch")
after_fetch = Name[Callable[[], None]](_EPOCH + "_on_after_fetch")

# A logged value, which is a torchmetrics object
metric_defaults = Name[State]("_defaults", "metric")
metric_updates = Name[int]("_update_count", "metric")

# Functions and classes, from the package's root
parse_num_batches = Name[Callable[..., float]]("trainer.connectors.data_connector._parse_num_batches", "package")
add_worker_seeding = Name[Callable[..., None]]("trainer.connectors.data_connector._auto_add_worker_init_fn", "package")
process_loader = Name[Callable[..., Any]]("trainer.connectors.data_connector._process_dataloader", "package")
check_workers = Name[Callable[..., None]]("trainer.connectors.data_connector._worker_check", "package")
resolve_overfitting = Name[Callable[..., None]]("trainer.connectors.data_connector._resolve_overfit_batches", "package")
call_module_hook = Name[Callable[..., Any]]("trainer.call._call_lightning_module_hook", "package")
call_callbacks = Name[Callable[..., None]]("trainer.call._call_callback_hooks", "package")
composed_handlers = Name[type]("trainer.connectors.signal_connector._HandlersCompose", "package")
signal_connector_class = Name[type]("trainer.connectors.signal_connector._SignalConnector", "package")
fetcher_class = Name[type]("loops.fetchers._PrefetchDataFetcher", "package")

# Callbacks and strategies. They are checked where the Trainer has one.
last_saved_step = Name[int]("_last_global_step_saved", "ModelCheckpoint")
last_saved_file = Name[str]("_last_checkpoint_saved", "ModelCheckpoint")
save_file = Name[Callable[[Trainer, str], None]]("_save_checkpoint", "ModelCheckpoint")
defers_save = Name[bool]("_defer_save_until_validation", "ModelCheckpoint", since="2.6")
drops_masks = Name[bool]("_make_pruning_permanent", "ModelPruning")
wrap_model = Name[Callable[[Any], Any]]("_setup_model", "DDPStrategy")
swa_update_epoch = Name[int]("_latest_update_epoch", "StochasticWeightAveraging")
average_model = Name[Any]("_average_model", "WeightAveraging")


def _examples(trainer: Trainer, kind: str) -> Iterable[object]:
    package = lightning_module(trainer)
    if kind == "metric":
        logged = type(results(trainer))(training=True)
        logged.log("step", "name", torch.zeros(()))
        return logged.values()
    makers: dict[str, Callable[[], Iterable[object]]] = {
        "trainer": lambda: [trainer],
        "package": lambda: [package],
        "loop": lambda: [trainer.fit_loop, trainer.validate_loop],
        "evaluation loop": lambda: [trainer.validate_loop],
        "combined": lambda: [iter(package.utilities.CombinedLoader(range(1), "max_size_cycle"))],
        "fetcher": lambda: [fetcher_class(package)()],
    }
    return (
        makers[kind]()
        if kind in makers
        else [each for each in (*trainer.callbacks, trainer.strategy) if is_a(each, kind)]
    )


def check(trainer: Trainer) -> None:
    """Fail before training if this Lightning lacks a name, and not in the middle of a run or a save."""
    version, examples = lightning_module(trainer).__version__, dict[str, Iterable[object]]()
    for name in sorted(ALL, key=lambda name: name.of not in ("trainer", "package")):  # the others are made from these
        if release(version) >= release(name.since):
            if name.of not in examples:
                examples[name.of] = _examples(trainer, name.of)
            for example in examples[name.of]:
                try:
                    attrgetter(name.path)(example)
                except AttributeError:
                    raise missing(trainer, f"{name.of}.{name.path}") from None


def release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2] if part]


def missing(trainer: Trainer, name: str) -> RuntimeError:
    return RuntimeError(
        f"lsamplers needs {name}, which Lightning {lightning_module(trainer).__version__} does not have. "
        f"It is tested with Lightning {TESTED_VERSIONS}: install one of those."
    )
