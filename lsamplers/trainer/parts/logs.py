"""What loggers and the progress bar were last given, and the steps at which validation batches are logged."""

from lsamplers.core.tensors import copied_to, tensors_on_host
from lsamplers.trainer.adapter import combined, names
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.averages import VALIDATION_HOOKS
from lsamplers.trainer.parts.base import Loaded, Part, Work


class Logs(Part):
    follows_steps = False
    _resumed: RunState | None = None  # until a validation has set up its loaders, which clears Lightning's counts
    _at_point: dict[int, int] | None = None

    def _steps(self) -> dict[int, int]:
        trainer, resumed = self.trainer, self._resumed
        if resumed is not None:
            is_same_data = combined.loader_epochs(trainer)[1] == resumed.loader_epochs[1]
            if is_same_data or not trainer.reload_dataloaders_every_n_epochs:
                return dict(resumed.validation_steps)
        return dict(names.validation_steps(trainer))

    def keep(self, work: Work) -> None:
        if work.hooks == VALIDATION_HOOKS and self._at_point is None:
            self._at_point, self._resumed = self._steps(), None
            names.validation_steps(self.trainer).update(self._at_point)

    def forget(self) -> None:
        self._at_point = None

    def record(self, state: RunState) -> None:
        state.logged, shown = tensors_on_host(names.logged_metrics(self.trainer)), names.bar_metrics(self.trainer)
        state.shown = {name: value for name, value in shown.items() if type(value) is float}
        state.validation_steps = self._steps() if self._at_point is None else self._at_point

    def load(self, loaded: Loaded) -> None:
        if loaded.from_file:
            self._resumed = state = loaded.state
            names.logged_metrics(self.trainer).update(copied_to(self.trainer.strategy.root_device, state.logged))
            names.bar_metrics(self.trainer).update(state.shown)
