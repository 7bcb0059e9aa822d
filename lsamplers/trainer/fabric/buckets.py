"""The order of DDP's gradient buckets, for each model in Fabric's state."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lsamplers.core import group
from lsamplers.core.errors import warn_not_exact
from lsamplers.core.stored import State
from lsamplers.trainer.adapter import ddp
from lsamplers.trainer.adapter.package import is_a


def _wrappers_in(state: State) -> dict[str, Any]:
    models = {key: model for key, model in state.items() if isinstance(model, nn.Module)}
    return {
        f"{key}/{number}": wrapper
        for key, model in models.items()
        for number, wrapper in enumerate(each for each in model.modules() if isinstance(each, DistributedDataParallel))
    }


def orders_in(state: State) -> State:
    """None for a model that has had no gradient. Every rank must ask."""
    orders = {}
    for name, wrapper in _wrappers_in(state).items():
        if ddp.order_matters(wrapper) and ddp.can_keep_order(wrapper):
            order = ddp.settled_order(wrapper)
            if order is not None or not ddp.awaits_second_step(wrapper):
                orders[name] = order
    return orders


def order_matters_under(strategy: Any) -> bool:
    is_ddp = is_a(strategy, "DDPStrategy") and not is_a(strategy, "DeepSpeedStrategy")
    return is_ddp and group.process_count() > 2 and not strategy._ddp_kwargs.get("find_unused_parameters")


def _trains_another_model(state: State, wrappers: Iterable[nn.Module]) -> bool:
    known = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
    optimizers = (each for each in state.values() if isinstance(each, Optimizer))
    return any(
        known.isdisjoint(id(parameter) for each in optimizer.param_groups for parameter in each["params"])
        for optimizer in optimizers
    )


def warn_of_lost_order(remedy: str) -> None:
    if not group.process_rank():
        warn_not_exact(ddp.ORDER_IS_LOST, remedy)


def restore(strategy: Any, state: State, orders: State) -> bool:
    """Returns whether the next step sums as it would have."""
    wrappers = _wrappers_in(state)
    for name, wrapper in wrappers.items():
        ddp.regroup(wrapper, orders.get(name))
    if order_matters_under(strategy) and (not wrappers or _trains_another_model(state, wrappers.values())):
        return False
    return all(
        ddp.has_regrouped(each) or not ddp.order_matters(each) or orders.get(name, ()) is None
        for name, each in wrappers.items()
    )
