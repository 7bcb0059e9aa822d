"""What ModelCheckpoint does not save of itself: that it has saved this step, put a save off, or not had its turn."""

import warnings
from itertools import product
from typing import Any

from lsamplers.core.stored import State
from lsamplers.core.tensors import copied_to, tensors_on_host
from lsamplers.trainer.adapter import early_hooks, names, saved_files
from lsamplers.trainer.adapter.package import is_a
from lsamplers.trainer.adapter.patches import Patches
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part

_BATCH_END = "on_train_batch_end"


class ModelCheckpoints(Part):
    def _callbacks(self) -> dict[str, Any]:
        return {each.state_key: each for each in self.trainer.callbacks if is_a(each, "ModelCheckpoint")}

    def attach(self, patches: Patches) -> None:
        self._patches = patches

    def record(self, state: RunState) -> None:
        saving = [id(callback) for callback, _ in early_hooks.running(self.trainer)]  # they take note only afterwards
        step, callbacks = state.point.global_step, self._callbacks().items()
        state.savers = [key for key, _ in callbacks]
        state.saved_step = [key for key, each in callbacks if names.last_saved_step(each) == step or id(each) in saving]
        state.put_off_saves = [key for key, each in callbacks if names.defers_save(each) and id(each) not in saving]

    def save(self, state: RunState) -> None:
        """Those behind the callback that saves have their turn after this checkpoint, so a resume owes it to them."""
        trainer, (saver, hook) = self.trainer, next(early_hooks.running(self.trainer), (None, ""))
        if saver is None or (self.phases.past_safe_point and (hook == _BATCH_END or not is_a(saver, "Checkpoint"))):
            return
        turn: State = {"hook": hook, "validation_batches": list(names.validation_batches(trainer))}
        turn["metrics"] = tensors_on_host(names.callback_metrics(trainer)) if state.stopped else {}  # since the stop
        state.owed_turns = {
            each.state_key: {**turn, "folder": str(each.dirpath), "files": saved_files.stamps(each)}
            for each in early_hooks.behind(trainer, saver)
            if is_a(each, "ModelCheckpoint")
        }

    def load(self, loaded: Loaded) -> None:
        state, callbacks = loaded.state, self._callbacks() if loaded.from_file else {}
        for key, callback in callbacks.items():
            if key in state.saved_step:
                names.last_saved_step.set(callback, state.point.global_step)
            if key in state.put_off_saves:
                names.defers_save.set(callback, True)
            if set(callbacks) == set(state.savers):  # else a file of this step may be another callback's
                saved_files.reuse_own_names(self.trainer, callback, self._patches)
        for key, callback in callbacks.items():
            turn = state.owed_turns.pop(key, None)
            if turn is not None and turn["folder"] == str(callback.dirpath):  # in another folder it begins afresh
                state.saved_step.append(key)  # what it saves is this state
                state.put_off_saves = [each for each in state.put_off_saves if each != key]
                self._give_turn(callback, turn)
                self.record(state)

    def _give_turn(self, callback: Any, turn: State) -> None:
        trainer = self.trainer
        arguments = (None, None, names.batch_progress(trainer).current.ready - 1) if turn["hook"] == _BATCH_END else ()
        metrics = names.callback_metrics(trainer) | copied_to(trainer.strategy.root_device, turn["metrics"])
        with Patches() as patches:
            patches.replace(*names.callback_metrics.place(trainer), metrics)
            patches.replace(*names.validation_batches.place(trainer), turn["validation_batches"])  # not yet set up
            saved_files.keep_rewritten(turn["files"], callback, patches)
            for owner, name in product((self.module, callback), ("log", "log_dict")):  # the loggers have that step
                patches.replace(owner, name, _log_nothing)
            try:
                getattr(callback, turn["hook"])(trainer, self.module, *arguments)
            except (OSError, RuntimeError):  # of the save itself, in which other ranks may be waiting
                raise
            except Exception as error:  # a subclass may read the batch, which is gone
                missed = f"{type(callback).__name__} has missed its {turn['hook']} at step {trainer.global_step}"
                warnings.warn(f"{missed} ({error!r}). Put it before the callback that saved.", stacklevel=1)


def _log_nothing(*_: Any, **__: Any) -> None:
    pass
