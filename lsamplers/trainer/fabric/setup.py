"""What takes the place of `fabric.setup_dataloaders`."""

from typing import Any, cast

from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from torch.utils.data import DataLoader

from lsamplers.core.errors import flag, one_of
from lsamplers.loading import adoption
from lsamplers.loading.loader import ResumableLoader
from lsamplers.loading.loop import Loop
from lsamplers.trainer.fabric.loader import FabricLoader
from lsamplers.trainer.fabric.saving import save_and_load_loaders


def setup_loader(
    fabric: Any,
    loader: Any,
    *,
    use_distributed_sampler: bool = True,
    move_to_device: bool = True,
    pad: bool = True,
    replay_rng: bool = True,
    on_mismatch: str = "error",
    trust_stream_state: bool = False,
) -> FabricLoader:
    """In place of `fabric.setup_dataloaders`. The result goes into `fabric.save` and `fabric.load` like a model."""
    place = getattr(fabric.strategy, "distributed_sampler_kwargs", None) or {}
    rank, world_size = place.get("rank", 0), place.get("num_replicas", 1)
    around = adoption.Surroundings(
        rank, world_size, flag("use_distributed_sampler", use_distributed_sampler), shuffles=False
    )
    adoption.require_iterable("loader", loader)
    _auto_add_worker_init_fn(loader, fabric.global_rank)
    adopted = loader if isinstance(loader, ResumableLoader) else adoption.adopt(loader, around)
    if adopted is not None:
        adoption.apply_options(adopted, flag("pad", pad), flag("trust_stream_state", trust_stream_state))
        loop, shown = cast(Loop, adopted), adopted
    else:
        if isinstance(loader, DataLoader):
            loader = fabric.setup_dataloaders(loader, use_distributed_sampler=use_distributed_sampler)._dataloader
        loop, shown = Loop(adoption.source_around(loader)), loader
    loop.source.replay_rng &= flag("replay_rng", replay_rng)
    if one_of("on_mismatch", on_mismatch, "error", "restart") != "error":
        loop.source.on_mismatch = on_mismatch
    loop.take_place(rank, world_size, with_all_processes=True)
    loop.agree_early()
    save_and_load_loaders(fabric)
    return FabricLoader(fabric, loop, shown, flag("move_to_device", move_to_device))
