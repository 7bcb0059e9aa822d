"""Lightning has no hook before a fetch, after a scheduler update or around its own restart logic.

So for the length of a fit its loops get subclasses, which call the run at those places.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lsamplers.trainer.adapter import combined, counters, ddp, logged, names, shortcuts
from lsamplers.trainer.adapter.package import Trainer
from lsamplers.trainer.adapter.patches import Grafted, Patches
from lsamplers.trainer.run import Run

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop as EvaluationLoop
    from lightning.pytorch.loops.fit_loop import _FitLoop as FitLoop
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop as EpochLoop
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector as Connector
else:
    FitLoop = EpochLoop = EvaluationLoop = Connector = object

Build = Callable[[Callable[[], Any], str], Any]  # from the user's hook and its name to the loaders


def attach_run(run: Run, patches: Patches) -> None:
    trainer, epoch_loop = run.trainer, run.trainer.fit_loop.epoch_loop
    _graft(patches, trainer, trainer.fit_loop, _FitLoop, run)
    _graft(patches, trainer, epoch_loop, _EpochLoop, run)
    _graft(patches, trainer, names.checkpoint_connector(trainer), _Checkpoints, run)
    attach_evaluation(trainer, epoch_loop.val_loop, run.data.validation_loaders, patches, run)
    ddp.regroup_when_wrapped(trainer, run.saved_bucket_order, patches)
    shortcuts.attach(trainer, patches)
    patches.replace(trainer, "save_checkpoint", partial(_save_checkpoint, trainer, run))


def attach_evaluation(trainer: Trainer, loop: object, build: Build, patches: Patches, run: Run | None = None) -> None:
    _graft(patches, trainer, loop, _EvaluationLoop, run)
    patches.replace(loop, "lsamplers_build", build)


def _graft(patches: Patches, trainer: Trainer, thing: object, ours: type, run: Run | None) -> None:
    optional = {name.path.rpartition(".")[2] for name in names.ALL if name.since}
    for name, method in vars(ours).items():
        if (callable(method) or isinstance(method, property)) and not (name in optional or hasattr(type(thing), name)):
            raise names.missing(trainer, f"{type(thing).__name__}.{name}")
    patches.graft(thing, ours)
    patches.replace(thing, "lsamplers_run", run)


def _save_checkpoint(trainer: Trainer, run: Run | None, filepath: Any, *args: Any, **kwargs: Any) -> None:
    save = partial(type(trainer).save_checkpoint, trainer, filepath, *args, **kwargs)
    return save() if run is None else run.write_file(filepath, save)


class _FitLoop(Grafted, FitLoop):
    trainer: Trainer
    lsamplers_run: Run

    def setup_data(self) -> None:
        run, old = self.lsamplers_run, names.combined_loader(self)
        if old is not None and not names.should_reload(self.trainer):
            return
        with Patches() as patches:
            source = names.data_source(self)
            patches.replace(source, "dataloader", partial(run.build_loaders, source.dataloader))
            counters.pretend_epoch(self.trainer, run.loader_epoch(), patches)
            super().setup_data()
        if (new := names.combined_loader(self)) is not old:
            names.shown_loaders.set(new, run.feeds.shown(names.shown_loaders(new)))

    def run(self) -> None:
        with self.lsamplers_run.training():
            super().run()

    @property
    def done(self) -> bool:
        return not self.lsamplers_run.must_reenter_epoch() and super().done

    def on_advance_start(self) -> None:
        if self.lsamplers_run.is_training:
            self.lsamplers_run.before_epoch()
        super().on_advance_start()

    def advance(self) -> None:
        if self.lsamplers_run.is_training:
            self.lsamplers_run.after_start_hooks()
        super().advance()

    def on_advance_end(self) -> None:
        if not self.lsamplers_run.is_training:
            return super().on_advance_end()
        with self.lsamplers_run.ending_epoch():
            logged.count_in_floats(self.trainer, names.results(self.trainer))
            super().on_advance_end()
        return self.lsamplers_run.after_epoch()


class _EpochLoop(Grafted, EpochLoop):
    trainer: Trainer
    lsamplers_run: Run

    def on_run_start(self, data_fetcher: Any) -> None:
        run = self.lsamplers_run
        combined.open_epoch(self.trainer, run.begin_epoch() if run.is_training else counters.batches_done(self.trainer))
        if run.is_training:
            run.validations.do_what_is_owed()

    def advance(self, data_fetcher: Any) -> None:
        run = self.lsamplers_run
        if not run.is_training:
            return super().advance(data_fetcher)
        if not run.before_batch():
            raise StopIteration
        try:
            super().advance(data_fetcher)
        except StopIteration:
            run.epoch_cut_short()
            raise
        return run.after_batch()

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if self.lsamplers_run.is_training:
            self.lsamplers_run.after_step()

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        if self.lsamplers_run.is_training:
            self.lsamplers_run.after_fetch()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        ask = partial(super()._should_check_val_fx, data_fetcher)
        return self.lsamplers_run.validations.decide(ask) if self.lsamplers_run.is_training else ask()

    def _broadcast_sigterm_tensor(self) -> None:
        if not self.lsamplers_run.is_training:
            super()._broadcast_sigterm_tensor()


class _EvaluationLoop(Grafted, EvaluationLoop):
    trainer: Trainer
    lsamplers_run: Run | None
    lsamplers_build: Build

    def setup_data(self) -> None:
        source, old, run = names.data_source(self), names.combined_loader(self), self.lsamplers_run
        with Patches() as patches:
            patches.replace(source, "dataloader", partial(self.lsamplers_build, source.dataloader, source.name))
            super().setup_data()
        if run is not None and (new := names.combined_loader(self)) is not old:
            new.flattened = [run.data.seeded_for_validation(loader) for loader in new.flattened]

    def run(self) -> Any:
        results = super().run()
        if self.lsamplers_run is not None and self.skip:
            self.lsamplers_run.validations.sit_out()
        return results

    def _store_dataloader_outputs(self) -> None:
        if self.lsamplers_run is not None:
            self.lsamplers_run.validations.after_loader()
        logged.count_in_floats(self.trainer, names.evaluation_results(self))
        super()._store_dataloader_outputs()

    def on_run_end(self) -> Any:
        if (run := self.lsamplers_run) is None:
            return super().on_run_end()
        run.validations.after_batches()
        results = super().on_run_end()
        run.validations.finished()
        return results


class _Checkpoints(Grafted, Connector):
    lsamplers_run: Run

    def resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        self.lsamplers_run.before_reading(found=bool(checkpoint_path))
        super().resume_start(checkpoint_path, *args, **kwargs)
        self.lsamplers_run.checkpoint_read()

    def resume_end(self) -> None:
        self.lsamplers_run.checkpoint_restored()
        super().resume_end()

    def restore(self, *args: Any, **kwargs: Any) -> None:
        # A fit restores its checkpoint piece by piece. Only the Tuner calls this, to undo its trial.
        with self.lsamplers_run.undoing_trial():
            super().restore(*args, **kwargs)

    def dump_checkpoint(self, weights_only: bool | None = False) -> Any:
        dump = partial(super().dump_checkpoint, weights_only)
        return dump() if weights_only else self.lsamplers_run.dump_checkpoint(dump)
