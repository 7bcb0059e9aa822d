"""The order of DDP's gradient buckets, which decides in which order three or more ranks' gradients are summed."""

from lsamplers.trainer.adapter import ddp
from lsamplers.trainer.checkpoint import Owed, RunState, SafePoint
from lsamplers.trainer.parts.base import Loaded, Part


class DdpBuckets(Part):
    _order: list[str] | None = None

    def attach(self, patches: object) -> None:
        self._wrapper = self.trainer.strategy.model
        self._is_awaited = ddp.order_matters(self._wrapper) and ddp.can_keep_order(self._wrapper)

    @property
    def follows_steps(self) -> bool:
        return self._is_awaited

    def reach(self, point: SafePoint) -> None:
        if self._is_awaited and (point.owed is Owed.VALIDATION or ddp.has_regrouped(self._wrapper)):
            order = ddp.settled_order(self._wrapper)
            self._order, self._is_awaited = order or self._order, order is None

    def record(self, state: RunState) -> None:
        state.bucket_order = self._order

    def load(self, loaded: Loaded) -> str | None:
        if ddp.has_regrouped(self._wrapper):
            self._order = loaded.state.bucket_order
        if loaded.state.point.global_step and ddp.order_matters(self._wrapper) and not ddp.has_regrouped(self._wrapper):
            is_elastic = loaded.state.ranks not in (0, self.trainer.world_size)
            return None if is_elastic or not loaded.from_file else ddp.ORDER_IS_LOST
        return None
