"""DDP sums a process's first step in provisional buckets, and then regroups them as the gradients arrived.

To begin with the groups that an earlier process had, DDP's own regrouping is run on their order before any step.
"""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lsamplers.core import group
from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer, is_a
from lsamplers.trainer.adapter.patches import Patches

WRAPPERS_NAMES = [
    "_build_params_for_reducer",
    "_ddp_init_helper",
    "_build_debug_param_to_name_mapping",
    "_has_rebuilt_buckets",
    "_comm_hooks",
]
REDUCERS_NAMES = [
    "_rebuild_buckets",
    "_push_all_rebuilt_params",
    "_get_zeros_like_grad_buckets",
    "_remove_autograd_hooks",
]
ORDER_IS_LOST = (
    "the order of DDP's gradient buckets could not be saved or restored, so the first step sums in another order "
    "(find_unused_parameters=True keeps it fixed)"
)


def regroups(wrapper: Any) -> bool:
    return isinstance(wrapper, DistributedDataParallel) and (wrapper.static_graph or not wrapper.find_unused_parameters)


def order_matters(wrapper: Any) -> bool:
    """Two numbers have one sum, unless a hook compresses them bucket by bucket."""
    return regroups(wrapper) and group.process_count() > (1 if getattr(wrapper, "_comm_hooks", None) else 2)


def can_keep_order(wrapper: Any) -> bool:
    reducer = getattr(wrapper, "reducer", None)
    return all(hasattr(wrapper, name) for name in WRAPPERS_NAMES) and all(
        hasattr(reducer, name) for name in REDUCERS_NAMES
    )


def has_regrouped(wrapper: Any) -> bool:
    return bool(getattr(wrapper, "_has_rebuilt_buckets", False))


def awaits_second_step(wrapper: Any) -> bool:
    """After its first, the order is not known with a static graph or sparse gradients. Ask only where there is none."""
    return has_regrouped(wrapper) or bool(
        wrapper.static_graph and getattr(wrapper, "_static_graph_delay_allreduce_enqueued", True)
    )


def settled_order(wrapper: Any) -> list[str] | None:
    """The parameters' names, bucket after bucket. It regroups now what the next step would, which is a collective."""
    if not has_regrouped(wrapper):
        wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
    if not has_regrouped(wrapper):
        return None
    name_of = {id(parameter): name for name, parameter in wrapper.module.named_parameters()}
    try:
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    except RuntimeError:  # a sparse bucket has no tensor until its next gradient
        return None
    return [name_of[id(each)] for bucket in buckets for each in bucket.parameters()]


def hook_states(wrapper: Any) -> list[object]:
    return [state for _, state in getattr(wrapper, "_comm_hooks", ()) if state is not None]


def regroup_when_wrapped(trainer: Trainer, saved_order: Callable[[], list[str] | None], patches: Patches) -> None:
    """The checkpoint is read before the model is wrapped, and hooks for communication are registered afterwards."""
    if not is_a(trainer.strategy, "DDPStrategy") or group.process_count() == 1:
        return
    wrap, once = names.wrap_model(trainer.strategy), patches.enter_context(Patches())

    def wrap_and_regroup(model: Any) -> Any:
        once.close()
        regroup(wrapper := wrap(model), saved_order())
        return wrapper

    once.replace(*names.wrap_model.place(trainer.strategy), wrap_and_regroup)


def regroup(wrapper: Any, order: list[str] | None) -> None:
    """Where that is possible, and has not happened yet."""
    if order is None or not (regroups(wrapper) and can_keep_order(wrapper)) or has_regrouped(wrapper):
        return
    name_of = {id(parameter): name for name, parameter in wrapper.module.named_parameters()}
    by_name = {
        name_of[id(each)]: (each, sparse) for each, sparse in zip(*wrapper._build_params_for_reducer(), strict=True)
    }
    if by_name.keys() != set(order):
        return
    parameters, sparse = map(list, zip(*map(by_name.__getitem__, order), strict=True))
    wrapper.reducer._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = None  # so that both sets of buckets never take memory at once
    wrapper._ddp_init_helper(
        parameters, sparse, wrapper._build_debug_param_to_name_mapping(parameters), wrapper.static_graph
    )
    for part in (wrapper.reducer, wrapper.logger) if wrapper.static_graph else ():
        part._set_static_graph()
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:  # they were the old reducer's
        wrapper.register_comm_hook(state, hook)
    wrapper.reducer._push_all_rebuilt_params()  # as if the gradients had arrived in the order of these parameters
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
