"""The states of callbacks, as they were before a round of their hooks."""

from lightning.pytorch import Callback

from lsamplers.core.stored import State
from lsamplers.core.tensors import copied
from lsamplers.trainer.adapter.package import hooked_callbacks
from lsamplers.trainer.parts.base import Loaded, Part, Work


class CallbackStates(Part):
    _kept: list[tuple[Callback, State]] | None = None

    def keep(self, work: Work) -> None:
        if work.hooks and self._kept is None:
            watched = [*hooked_callbacks(self.trainer, work.hooks), *self.trainer.early_stopping_callbacks]
            distinct = {id(callback): callback for callback in watched}.values()  # a dataclass has no hash
            self._kept = [(callback, copied(state)) for callback in distinct if (state := callback.state_dict())]

    def forget(self) -> None:
        self._kept = None

    def amend(self, checkpoint: State) -> None:
        checkpoint["callbacks"].update({callback.state_key: state for callback, state in self._kept or ()})

    def rewind(self, loaded: Loaded) -> None:
        for callback, state in self._kept or ():
            callback.load_state_dict(state)
