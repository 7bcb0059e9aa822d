"""Every private Lightning name that this library uses.

Lightning has no hook before a fetch, after a scheduler update or around its own restart logic. So its loops get
subclasses that call the run at those places, and behave as before whenever no run is training.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lsamplers.loading.adoption import Surroundings
from lsamplers.loading.evaluation import with_seeded_workers
from lsamplers.samplers.wrapped import length_of
from lsamplers.stored import State
from lsamplers.trainer.buffers import copied_to
from lsamplers.trainer.safe_point import Owed, SafePoint

if TYPE_CHECKING:
    from lsamplers.trainer.run import Run

    Base = Any
else:
    Base = object

TESTED_VERSIONS = "2.4, 2.5 and 2.6"
RUN_ATTRIBUTE = "_lsamplers_run"
_LIGHTNINGS_ENTRIES = ("state_dict", "optimizer_states", "lr_schedulers", "loops", "callbacks", "epoch", "global_step")
_NEEDED = {
    "": "_accelerator_connector.use_distributed_sampler _checkpoint_connector._loaded_checkpoint "
    "_checkpoint_connector.resume_start _checkpoint_connector.dump_checkpoint "
    "_logger_connector._callback_metrics _signal_connector.received_sigterm",
    "fit_loop.": "_combined_loader _data_fetcher _data_source.dataloader _last_train_dl_reload_epoch _restarting "
    "epoch_progress max_batches on_advance_end on_advance_start setup_data",
    "fit_loop.epoch_loop.": "_batches_that_stepped _num_ready_batches_reached _on_after_fetch _on_before_fetch "
    "_results.update_metrics _should_accumulate _should_check_val_epoch _should_check_val_fx advance batch_progress "
    "on_advance_end on_run_start update_lr_schedulers val_loop._last_val_dl_reload_epoch "
    "val_loop._store_dataloader_outputs val_loop.on_run_end",
}


def lightning_module(thing: object, name: str = "") -> Any:
    """`lightning.pytorch` or `pytorch_lightning`, whichever `thing` comes from, or a module in it."""
    uses_standalone = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(thing).__mro__)
    return import_module(("pytorch_lightning" if uses_standalone else "lightning.pytorch") + (name and f".{name}"))


def derives_from(cls: type, *names: str) -> bool:
    """By name, which holds for both Lightning packages."""
    return any(base.__name__ in names for base in cls.__mro__)


def is_ours(callback: Any) -> bool:
    return type(callback).__module__.startswith("lsamplers.trainer")


def extend(trainer: Any) -> None:
    for prefix, names in _NEEDED.items():
        for name in names.split():
            try:
                attrgetter(prefix + name)(trainer)
            except AttributeError:
                raise RuntimeError(
                    f"lsamplers needs trainer.{prefix}{name}, which Lightning {lightning_module(trainer).__version__} "
                    f"does not have. It is tested with Lightning {TESTED_VERSIONS}: install one of those."
                ) from None
    epoch_loop = trainer.fit_loop.epoch_loop
    _graft(trainer.fit_loop, _FitLoop)
    _graft(epoch_loop, _EpochLoop)
    _graft(trainer._checkpoint_connector, _Checkpoints)
    for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        _graft(loop, _EvaluationLoop)


class _Grafted:
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickled as Lightning's own class. The process that takes it attaches again.
        return _bare, (type(self).__bases__[-1],), vars(self)


def _bare(cls: type) -> Any:
    return object.__new__(cls)


@cache
def _subclass(ours: type, theirs: type) -> type:
    # Python only swaps an object's class for one whose first base leads to its own.
    return type(theirs.__name__, (type("Layout", (theirs,), {}), ours, theirs), {})


def _graft(thing: object, ours: type) -> None:
    if not isinstance(thing, ours):
        theirs: type = type(thing)
        thing.__class__ = _subclass(ours, theirs)


def fit_run(trainer: Any) -> Run | None:
    """The run of this Trainer's latest fit, if that had the mixin."""
    run: Run | None = vars(trainer).get(RUN_ATTRIBUTE)
    return run


def feeds_from(trainer: Any, datamodule: Any) -> bool:
    return trainer.fit_loop._data_source.instance is datamodule


def _run_of(loop: Any) -> Run | None:
    run = fit_run(loop.trainer)
    return run if run is not None and loop._data_source.instance is run.datamodule else None


def training_run(trainer: Any) -> Run | None:
    run = _run_of(trainer.fit_loop)
    return run if run is not None and run.is_training() else None


@contextmanager
def _intercepting(source: Any, convert: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    original = source.dataloader
    source.dataloader = lambda: convert(original)
    try:
        yield
    finally:
        del source.dataloader


@contextmanager
def _pretending_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    progress = trainer.fit_loop.epoch_progress.current
    real, progress.completed = progress.completed, epoch
    try:
        yield
    finally:
        progress.completed = real


class _FitLoop(_Grafted, Base):  # type: ignore[misc]
    def setup_data(self) -> None:
        run = _run_of(self)
        if run is None or (self._combined_loader is not None and not self._should_reload_train_dl):
            super().setup_data()
            return
        old = self._combined_loader
        with _intercepting(self._data_source, run.build_loaders), _pretending_epoch(self.trainer, run.loader_epoch()):
            super().setup_data()
        if self._combined_loader is not old:
            combined = self._combined_loader
            combined._iterables = run.feeds.shown(combined._iterables)  # what trainer.train_dataloader gives

    def run(self) -> None:
        run = _run_of(self)
        if run is None or not run.is_watching():
            super().run()
            return
        with run.training():
            super().run()

    @property
    def done(self) -> bool:
        run = training_run(self.trainer)
        return False if run is not None and run.must_reenter_epoch() else super().done

    def on_advance_start(self) -> None:
        if run := training_run(self.trainer):
            run.before_epoch()
        super().on_advance_start()

    def advance(self) -> None:
        if run := training_run(self.trainer):
            run.start_hooks_ran()
        super().advance()

    def on_advance_end(self) -> None:
        if (run := training_run(self.trainer)) is None:
            super().on_advance_end()
            return
        with run.ending_epoch():
            _count_in_floats(self.trainer, self.epoch_loop._results)
            super().on_advance_end()
        run.after_epoch()


class _EpochLoop(_Grafted, Base):  # type: ignore[misc]
    def on_run_start(self, data_fetcher: Any) -> None:
        combined, run = data_fetcher.combined_loader, training_run(self.trainer)
        if not isinstance(combined, _Combined):
            super().on_run_start(data_fetcher)
            return
        fetched = self.batch_progress.current.ready if run is None else run.begin_epoch()
        if self.batch_progress.is_last_batch:
            combined.first = False
        else:
            combined.open(data_fetcher, fetched)
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        if run is not None:
            run.settle_step()

    def advance(self, data_fetcher: Any) -> None:
        run = training_run(self.trainer)
        if run is not None and not run.before_batch():
            raise StopIteration
        super().advance(data_fetcher)
        if run is not None:
            run.after_batch()

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if run := training_run(self.trainer):
            run.after_step()

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        if run := training_run(self.trainer):
            run.seed("step", self.batch_progress.current.ready)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        due: bool = super()._should_check_val_fx(data_fetcher)
        run = training_run(self.trainer)
        return due if run is None else run.validations.decide(due)

    def _broadcast_sigterm_tensor(self) -> None:
        if training_run(self.trainer) is None:
            super()._broadcast_sigterm_tensor()


class _EvaluationLoop(_Grafted, Base):  # type: ignore[misc]
    def setup_data(self) -> None:
        source = self._data_source
        if (adopt := getattr(source.instance, "_evaluation_loaders", None)) is None:
            super().setup_data()
            return
        old = self._combined_loader
        with _intercepting(source, lambda build: adopt(self.trainer, build, source.name)):
            super().setup_data()
        new, run = self._combined_loader, fit_run(self.trainer)
        if new is not old and run is not None and self.trainer.state.fn == "fit" and source.instance.replay_rng:
            new.flattened = [with_seeded_workers(loader, run.evaluation_seed()) for loader in new.flattened]

    def on_run_end(self) -> Any:
        results = super().on_run_end()
        if run := training_run(self.trainer):
            run.validations.finished()
        return results

    def _store_dataloader_outputs(self) -> None:
        if hasattr(self._data_source.instance, "_evaluation_loaders"):
            _count_in_floats(self.trainer, self._results)
        super()._store_dataloader_outputs()


class _Checkpoints(_Grafted, Base):  # type: ignore[misc]
    def resume_start(self, *args: Any, **kwargs: Any) -> None:
        super().resume_start(*args, **kwargs)
        loaded, hooked = self._loaded_checkpoint, [self.trainer.lightning_module, *self.trainer.callbacks]
        if loaded and self.trainer.state.fn == "fit" and fit_run(self.trainer) and any(map(saves_by_hook, hooked)):
            # Before on_load_checkpoint has taken anything out of it, or made it part of the model.
            self.as_read = {
                key: copy(value) if key in _LIGHTNINGS_ENTRIES else deepcopy(value) for key, value in loaded.items()
            }

    def dump_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if (run := fit_run(self.trainer)) is None:
            return super().dump_checkpoint(*args, **kwargs)
        run.before_saving()
        checkpoint = super().dump_checkpoint(*args, **kwargs)
        if "lr_schedulers" in checkpoint:  # and not only the weights
            run.write_checkpoint(checkpoint)
        return checkpoint


class _Combined(_Grafted, Base):  # type: ignore[misc]
    """Lightning reads an unsized loader ahead as soon as it is built, which is before its position is known."""

    is_open = False
    keeps_iterators = False
    first: bool
    after_fetch: Callable[[], Any]
    fetches: deque[Any]

    def open(self, fetcher: Any, fetched: int) -> None:
        # A loader that we do not manage may have restored its own position into its first iterator.
        self.keeps_iterators, self.is_open, self.first = self.first and self._iterator is not None, True, False
        self.fetches = deque([self.after_fetch()], maxlen=2)
        self.start = fetched
        iter(fetcher)
        fetcher.fetched += fetched

    def __iter__(self) -> Any:
        if not self.keeps_iterators:
            super().__iter__()
        if self.is_open:
            self.keeps_iterators, self._iterator._idx = False, self.start
            if self._mode == "max_size_cycle":
                self._iterator._consumed = [bool(getattr(feed, "cycles", 0)) for feed in self.flattened]
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        *how, attributes = super().__reduce_ex__(protocol)
        return *how, {**attributes, "_iterator": None}

    def __next__(self) -> Any:
        if not self.is_open:
            raise StopIteration
        batch = super().__next__()
        self.fetches.append(self.after_fetch())
        return batch


def split_combined(loaders: Any) -> tuple[Any, str | None]:
    """What is inside a CombinedLoader, and its mode. Anything else has no mode."""
    return (loaders.iterables, loaders._mode) if derives_from(type(loaders), "CombinedLoader") else (loaders, None)


def combine(owner: Any, loaders: Any, mode: str) -> Any:
    return lightning_module(owner, "utilities").CombinedLoader(loaders, mode)


def combine_feeds(trainer: Any, feeds: Any, mode: str, after_fetch: Callable[[], Any], first: bool) -> Any:
    combined = combine(trainer, feeds, mode)
    _graft(combined, _Combined)
    combined.after_fetch, combined.first = after_fetch, first
    return combined


def fetch_of_last_batch(trainer: Any) -> Any:
    """What `after_fetch` returned for the batch last trained on. An unsized loader is one batch further."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher.combined_loader.fetches[-1 - len(getattr(fetcher, "batches", ()))]


def reads_ahead(trainer: Any) -> bool:
    return bool(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def discard_batches(trainer: Any, count: int) -> bool:
    """Returns whether the epoch has none left."""
    fetcher, done = trainer.fit_loop._data_fetcher, batches_done(trainer)
    goal = min(done + count, trainer.num_training_batches)
    while done < goal and not fetcher.done:
        next(fetcher)
        done += 1
    ended: bool = fetcher.done or done >= trainer.num_training_batches
    set_batch(trainer, done, ended)
    return ended


def shards_parameters(trainer: Any) -> bool:
    sharding = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy")
    return derives_from(type(trainer.strategy), *sharding)


def overrides(thing: Any, hook: str) -> bool:
    return bool(lightning_module(thing, "utilities.model_helpers").is_overridden(hook, thing))


def saves_by_hook(thing: Any) -> bool:
    return not is_ours(thing) and overrides(thing, "on_save_checkpoint") and overrides(thing, "on_load_checkpoint")


def has_averaged(callback: Any) -> bool:
    """Until then, the average of Lightning's two averaging callbacks is the model as it was built."""
    if isinstance(callback, lightning_module(callback, "callbacks").StochasticWeightAveraging):
        return bool(callback._latest_update_epoch >= 0)
    return bool(callback._average_model.n_averaged)


def surroundings(trainer: Any) -> Surroundings:
    connector, place = trainer._accelerator_connector, trainer.distributed_sampler_kwargs or {}
    injects = connector.use_distributed_sampler and connector.is_distributed
    return Surroundings(place.get("rank", 0), place.get("num_replicas", 1), injects, trainer.overfit_batches > 0)


# Counters


def current_point(trainer: Any, owed: Owed) -> SafePoint:
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    batches, inside = loop.batch_progress, owed is not Owed.EPOCH_START
    done = batches.current.ready if inside else 0
    pulls_batches = done and hasattr(fetcher, "iterator_wrapper")
    return SafePoint(
        owed,
        trainer.current_epoch,
        done,
        fetcher.fetched if pulls_batches else done,
        batches.total.ready,
        loop._batches_that_stepped,
        loop.global_step,
        inside and batches.is_last_batch,
    )


def point_from_counters(trainer: Any) -> SafePoint:
    """The nearest thing to a safe point that a checkpoint without our state gives."""
    epochs, loop = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop
    batches = loop.batch_progress
    done = batches.current.processed if epochs.started > epochs.processed else 0
    logger_step = loop._batches_that_stepped + (batches.total.processed > batches.total.completed)
    owed = Owed.NEXT_BATCH if done else Owed.EPOCH_START
    last = bool(done) and batches.is_last_batch and batches.current.ready == done
    return SafePoint(owed, epochs.processed, done, done, batches.total.processed, logger_step, loop.global_step, last)


def _set_all(tracker: Any, value: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), value))


def set_counters(trainer: Any, point: SafePoint) -> None:
    loop = trainer.fit_loop
    _set_all(loop.epoch_progress.total, point.epoch)
    _set_all(loop.epoch_progress.current, point.epoch)
    _set_all(loop.epoch_loop.batch_progress.total, point.total_batches)
    loop.epoch_loop._batches_that_stepped = point.logger_step
    set_batch(trainer, point.batch, point.was_last_batch)


def set_batch(trainer: Any, batch: int, was_last: bool, move_fetcher: bool = False) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if move_fetcher:
        trainer.fit_loop._data_fetcher.fetched += batch - progress.current.ready
    _set_all(progress.current, batch)
    progress.is_last_batch = was_last


def set_fetched(trainer: Any, fetched: int) -> None:
    trainer.fit_loop._data_fetcher.fetched = fetched


def batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def forget_restart(trainer: Any) -> None:
    """Keep Lightning out of its own restart branches."""
    epoch_loop = trainer.fit_loop.epoch_loop
    loops = (
        trainer.fit_loop,
        epoch_loop,
        epoch_loop.val_loop,
        epoch_loop.automatic_optimization,
        epoch_loop.manual_optimization,
    )
    for loop in loops:
        loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_accumulate())


def is_stopping(trainer: Any) -> bool:
    reached = trainer.max_steps != -1 and trainer.global_step >= trainer.max_steps
    return reached or bool(trainer.should_stop and trainer.fit_loop._can_stop_early)


def epoch_is_complete(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


# Loaders and their lengths


def loader_epochs(trainer: Any) -> tuple[int | None, int | None]:
    """The epochs at which the training and the validation loaders were built, if they exist."""
    loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    built = (
        (loop._combined_loader, loop._last_train_dl_reload_epoch),
        (val_loop._combined_loader, val_loop._last_val_dl_reload_epoch),
    )
    train, val = (None if combined is None or epoch < 0 else int(epoch) for combined, epoch in built)
    return train, val


def build_training_loaders(trainer: Any, anew: bool) -> None:
    if anew:
        trainer.fit_loop._combined_loader = None
    trainer.fit_loop.setup_data()


def rebuild_validation_loaders(trainer: Any, epoch: int) -> None:
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop._combined_loader, trainer.validating = None, True
    with _pretending_epoch(trainer, epoch):
        loop.setup_data()
    trainer.training = True


def update_lengths(trainer: Any) -> bool:
    """Tell Lightning how long the epoch is now, without reloading. Returns whether that changed."""
    loop, combined = trainer.fit_loop, trainer.fit_loop._combined_loader
    parse = lightning_module(trainer, "trainer.connectors.data_connector")._parse_num_batches
    stage = lightning_module(trainer, "trainer.states").RunningStage.TRAINING
    lengths = (float("inf") if (length := length_of(loader)) is None else length for loader in combined.flattened)
    combined.limits = combined._iterator.limits = [parse(stage, n, trainer.limit_train_batches) for n in lengths]
    batches = length_of(combined)
    if batches is None or batches == loop.max_batches:
        return False
    loop.max_batches, interval = batches, trainer.val_check_interval
    if isinstance(interval, float):
        trainer.val_check_batch = max(1, int(batches * interval))
    return True


# Work that a checkpoint still owes


def finish_step(trainer: Any) -> None:
    loop = trainer.fit_loop
    loop.epoch_loop.on_advance_end(loop._data_fetcher)


def validate(trainer: Any) -> None:
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def update_epoch_schedulers(trainer: Any, plateau: bool) -> None:
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=plateau)


def validates_this_epoch(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_check_val_epoch())


def validation_is_scheduled(trainer: Any) -> bool:
    """Whether this step is followed by a validation, other than the one that Lightning adds when it stops."""
    stop, trainer.should_stop = trainer.should_stop, False
    try:
        loop = trainer.fit_loop.epoch_loop
        return bool(super(_EpochLoop, loop)._should_check_val_fx(trainer.fit_loop._data_fetcher))
    finally:
        trainer.should_stop = stop


def seconds_since_validation(trainer: Any) -> float | None:
    """None unless validation goes by time."""
    by_time = getattr(trainer, "_val_check_time_interval", None) is not None
    return time.monotonic() - trainer._last_val_time if by_time and hasattr(trainer, "_last_val_time") else None


def set_seconds_since_validation(trainer: Any, seconds: float) -> None:
    trainer._last_val_time = time.monotonic() - seconds


def call_module_hook(trainer: Any, name: str, *args: Any) -> None:
    lightning_module(trainer, "trainer.call")._call_lightning_module_hook(trainer, name, *args)


def checkpoint_being_loaded(trainer: Any) -> State:
    return trainer._checkpoint_connector._loaded_checkpoint  # type: ignore[no-any-return]


def take_checkpoint_as_read(trainer: Any) -> State | None:
    return vars(trainer._checkpoint_connector).pop("as_read", None)  # type: ignore[no-any-return]


def users_checkpoint_entries(trainer: Any) -> State:
    """What on_save_checkpoint would add to a checkpoint now."""
    dumped = super(_Checkpoints, trainer._checkpoint_connector).dump_checkpoint(False)
    return {key: value for key, value in dumped.items() if key not in _LIGHTNINGS_ENTRIES}


def set_received_sigterm(trainer: Any) -> None:
    trainer._signal_connector.received_sigterm = True


def is_lightnings_handler(handler: Any) -> bool:
    return type(handler).__name__ == "_HandlersCompose"


def users_handlers(handler: Any) -> list[Any]:
    """Those that Lightning chained behind its own."""
    chained = handler.signal_handlers if is_lightnings_handler(handler) else [handler]
    return [
        each
        for each in chained
        if callable(each) and type(getattr(each, "__self__", None)).__name__ != "_SignalConnector"
    ]


# Logged values


class Sum(NamedTuple):
    """What `self.log(on_epoch=True)` has gathered: Lightning's own sum, or a torchmetrics object's states."""

    options: Any
    states: State

    def state(self) -> State:
        options = meta = self.options
        if not isinstance(meta, dict):
            names = "fx", "name", "prog_bar", "logger", "on_step", "metric_attribute"
            options = {name: getattr(meta, name) for name in names}
            options |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": bool(meta.sync.should)}
        return {"options": options, "states": copied_to("cpu", self.states)}


def _is_monitored(metric: Any, watchers: Iterable[Any]) -> bool:
    names = metric.meta.name, f"{metric.meta.name}_epoch"
    return bool(metric.meta.on_epoch) and any(getattr(watcher, "monitor", None) in names for watcher in watchers)


def epoch_sums(trainer: Any) -> dict[str, Sum]:
    results, sums = trainer.fit_loop.epoch_loop._results, {}
    for key, metric in results.items():
        if metric.has_reset or not metric.meta.on_epoch:
            continue
        if metric.is_tensor:  # Lightning replaces these tensors, and never changes them
            sums[key] = Sum(metric.meta, {name: getattr(metric, name) for name in metric._defaults})
            continue
        states = {name: getattr(metric.value, name) for name in (*metric.value._defaults, "_update_count")}
        # A list of all predictions is only worth keeping if something acts on the result.
        listed = any(isinstance(value, list) for value in states.values())
        if not listed or _is_monitored(metric, [*trainer.lr_scheduler_configs, *trainer.callbacks]):
            sums[key] = Sum(
                metric.meta,
                {name: value.clone() if torch.is_tensor(value) else copy(value) for name, value in states.items()},
            )
    return sums | getattr(vars(results).get("update_metrics"), "waiting", {})


def _preload(metric: Any, saved: Sum) -> None:
    # Lightning's own sums do not say on which device they are.
    device = metric.value.device if getattr(metric, "is_tensor", False) else metric.device
    for name, value in copied_to(device, saved.states).items():
        setattr(metric, name, value)


class _Preloader:
    """Puts a saved sum into its metric when that is next logged, which is when Lightning creates it."""

    def __init__(self, results: Any, waiting: dict[str, Sum]) -> None:
        self.results, self.waiting = results, waiting

    def __call__(self, key: str, value: Any, batch_size: int) -> None:
        if (saved := self.waiting.pop(key, None)) is not None and saved.options["metric_attribute"] is None:
            _preload(self.results[key], saved)
        type(self.results).update_metrics(self.results, key, value, batch_size)


def restore_epoch_sums(trainer: Any, sums: dict[str, State]) -> None:
    results, modules = trainer.fit_loop.epoch_loop._results, dict(trainer.lightning_module.named_modules())
    results.reset()  # what the replayed on_train_epoch_start has just logged is in the saved sums too
    waiting = {
        key: Sum(**saved) for key, saved in sums.items() if saved["options"]["metric_attribute"] in (None, *modules)
    }
    for saved in waiting.values():
        if saved.options["metric_attribute"] is not None:
            _preload(modules[saved.options["metric_attribute"]], saved)
    results.update_metrics = _Preloader(results, waiting)


def flush_epoch_sums(trainer: Any) -> list[str]:
    """Create the metrics that were not logged again after a resume. Returns their keys, for `drop_metrics`."""
    results = trainer.fit_loop.epoch_loop._results
    waiting = getattr(vars(results).pop("update_metrics", None), "waiting", {})
    for key, saved in waiting.items():
        attribute, nothing = saved.options["metric_attribute"], torch.zeros((), device=trainer.strategy.root_device)
        results.pop(key, None)
        value = nothing if attribute is None else trainer.lightning_module.get_submodule(attribute)
        results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **saved.options)
        if attribute is None:
            _preload(results[key], saved)
    return list(waiting)


def drop_metrics(trainer: Any, keys: list[str]) -> None:
    for key in keys:
        del trainer.fit_loop.epoch_loop._results[key]


def plateau_watches_epoch_sum(trainer: Any) -> bool:
    plateaus = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    logged = trainer.fit_loop.epoch_loop._results.values() if plateaus else ()  # asked after every step
    return any(_is_monitored(metric, plateaus) for metric in logged)


def callback_metrics(trainer: Any, owed: Owed) -> dict[str, torch.Tensor]:
    """As `trainer.callback_metrics`, which may start a collective. That is only risked where a scheduler needs it."""
    metrics = dict(trainer._logger_connector._callback_metrics)
    if owed is Owed.VALIDATION:
        metrics |= trainer.fit_loop.epoch_loop._results.metrics(True)["callback"]
    elif owed is Owed.EPOCH_PLATEAU and plateau_watches_epoch_sum(trainer):
        metrics |= trainer.callback_metrics
    return {name: value.detach().cpu() for name, value in metrics.items() if type(value) is torch.Tensor}


def restore_callback_metrics(trainer: Any, metrics: dict[str, torch.Tensor]) -> None:
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics.update({name: value.to(device) for name, value in metrics.items()})


def _count_in_floats(trainer: Any, results: Any) -> None:
    # Lightning averages the ranks' sample counts as integers, so 21 samples on two ranks would count as 20.
    if trainer.world_size > 1:
        for metric in results.values():
            if hasattr(metric, "cumulated_batch_size"):
                metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype, copy=True)
