"""The callback metrics, on which schedulers and callbacks act."""

from lsamplers.core.tensors import tensors_on_host
from lsamplers.trainer.adapter import logged, names
from lsamplers.trainer.checkpoint import Owed, RunState
from lsamplers.trainer.parts.base import Loaded, Part, Work


class CallbackMetrics(Part):
    follows_steps = False

    def keep(self, work: Work) -> None:
        if work.runs_twice:
            self._before_hooks = dict(names.callback_metrics(self.trainer))

    def rewind(self, loaded: Loaded) -> None:
        names.callback_metrics(self.trainer).update(self._before_hooks)

    def record(self, state: RunState) -> None:
        """`trainer.callback_metrics` may start a collective, which is only risked where a scheduler needs it."""
        trainer, metrics = self.trainer, dict(names.callback_metrics(self.trainer))
        if state.point.owed is Owed.VALIDATION:
            metrics |= names.results(trainer).metrics(True)["callback"]
        elif state.point.owed is Owed.EPOCH_PLATEAU and logged.plateau_watches_epoch_sum(trainer):
            metrics |= trainer.callback_metrics
        state.metrics = tensors_on_host(metrics)

    def load(self, loaded: Loaded) -> None:
        device = self.trainer.strategy.root_device
        names.callback_metrics(self.trainer).update(
            {name: each.to(device) for name, each in loaded.state.metrics.items()}
        )
