"""EarlyStopping's decisions. Lightning saves what led to one, but not that the run is to stop."""

import logging
from operator import gt
from typing import Any

from lsamplers.trainer.checkpoint import RunState
from lsamplers.trainer.parts.base import Loaded, Part

log = logging.getLogger("lightning.pytorch.lsamplers")


def _signs(callback: Any) -> tuple[int, bool, bool]:
    """One of these rises when the callback decides to stop. `stopped_epoch` alone cannot show that in epoch 0."""
    has_reason = bool(callback.state_dict().get("stopping_reason"))
    return callback.stopped_epoch, callback.wait_count >= max(1, callback.patience), has_reason


class EarlyStops(Part):
    """Other stops, such as by `max_time`, are interruptions, and a resume trains on."""

    def attach(self, patches: object) -> None:
        self._at_start = [(callback, _signs(callback)) for callback in self.trainer.early_stopping_callbacks]
        self._restored: list[str] = []

    def record(self, state: RunState) -> None:
        state.early_stops = [
            callback.state_key
            for callback, before in (self._at_start if self.trainer.should_stop else ())
            if callback.state_key in self._restored or any(map(gt, _signs(callback), before))
        ]

    def load(self, loaded: Loaded) -> None:
        decided = loaded.state.early_stops if loaded.from_file else []
        self._restored = [callback.state_key for callback, _ in self._at_start if callback.state_key in decided]
        if self._restored:
            self.trainer.should_stop = True
            if self.trainer.is_global_zero:
                log.warning(f"lsamplers: {self._restored[0]} had ended this run. Leave that callback out to train on.")
