"""What ModelCheckpoint does not save of itself: that it has saved this step, and a save put off or not finished."""

from typing import Any

from lsamplers.trainer.adapter import early_hooks, names
from lsamplers.trainer.adapter.package import is_a
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part


class ModelCheckpoints(Part):
    def _callbacks(self) -> dict[str, Any]:
        return {each.state_key: each for each in self.trainer.callbacks if is_a(each, "ModelCheckpoint")}

    def record(self, state: RunState) -> None:
        saving = [id(callback) for callback, _ in early_hooks.running(self.trainer)]  # they take note only afterwards
        step, callbacks = state.point.global_step, self._callbacks().items()
        state.saved_step = [key for key, each in callbacks if names.last_saved_step(each) == step or id(each) in saving]
        state.put_off_saves = [key for key, each in callbacks if names.defers_save(each) and id(each) not in saving]

    def load(self, loaded: Loaded) -> None:
        for key, callback in self._callbacks().items() if loaded.from_file else ():
            if key in loaded.state.saved_step:
                names.last_saved_step.set(callback, loaded.state.point.global_step)
            if key in loaded.state.put_off_saves:
                names.defers_save.set(callback, True)
            # This checkpoint was written inside that callback's save, which a kill may have kept from ending.
            for path in filter(callback.best_k_models.__contains__, loaded.state.unwritten):
                if not callback.file_exists(path, self.trainer):
                    self.trainer.save_checkpoint(path, callback.save_weights_only)
