"""What DDP's replicas have of their own, and no checkpoint holds."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lsamplers.core import group
from lsamplers.core.errors import warn_not_exact
from lsamplers.core.stored import digest
from lsamplers.core.tensors import sample_of
from lsamplers.loading.indexed.witness import outside_settings
from lsamplers.trainer.adapter import ddp
from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part, Work


class Replicas(Part):
    follows_steps = False
    _hook_states: str | None = None  # loaded, until the hooks are sure to be registered

    def attach(self, patches: object) -> None:
        wrapper = self.trainer.strategy.model
        is_replicated = isinstance(wrapper, DistributedDataParallel) and group.process_count() > 1
        self._wrapper: Any = wrapper if is_replicated else None

    def _described_hooks(self) -> str | None:
        settings = outside_settings(states) if (states := ddp.hook_states(self._wrapper)) else None
        return digest(settings) if settings else None

    def save(self, state: RunState) -> None:
        if self._wrapper is not None:
            rates = [each.get("lr") for own in self.trainer.optimizers for each in getattr(own, "param_groups", ())]
            state.replicas = [digest([sample_of(self.module.parameters()), rates])]
            state.hook_states = self._described_hooks()

    def load(self, loaded: Loaded) -> None:
        if not (loaded.from_file and self.trainer.is_global_zero):
            return
        self._hook_states = loaded.state.hook_states if loaded.state.ranks == group.process_count() else None
        if loaded.state.replicas:
            warn_not_exact(
                "the ranks' weights or learning rates had drifted apart, and only rank 0's are saved",
                "Log what a scheduler watches with sync_dist=True, and let DDP wrap the model before you freeze "
                "layers that will train later",
            )

    def keep(self, work: Work) -> None:
        saved, self._hook_states = self._hook_states, None
        if saved is not None and saved != self._described_hooks():
            warn_not_exact(
                "DDP's communication hook had a state, such as PowerSGD's, that has not come back",
                "Save each rank's in on_save_checkpoint, or use a hook without one",
            )
