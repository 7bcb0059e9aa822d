"""Where a checkpoint stands."""

import pickle
from pathlib import Path
from typing import Any

import torch

from lsamplers.core.stored import State
from lsamplers.loading import state as loader_state
from lsamplers.trainer import checkpoint, hparams


def inspect_checkpoint(path: Path) -> State:
    file = path / "meta.pt" if (path / "meta.pt").is_file() else path  # a sharded checkpoint is a folder
    if not file.is_file():
        raise ValueError(f"{path}: no such file.")
    hparams.allow_config_classes()
    try:
        # Mapped, so that the weights stay on disk.
        loaded: Any = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds objects that only running its code would load, so it was not opened.") from None
    except (RuntimeError, OSError, EOFError):
        raise ValueError(f"{path} is cut off, or is not a torch checkpoint.") from None
    if not isinstance(loaded, dict) or (saved := checkpoint.read(loaded)) is None:
        raise ValueError(f"{path} has no lsamplers state: it was written without ResumableMixin, or with weights only.")
    return {
        "format": checkpoint.format_of(loaded),
        "epoch": saved.point.epoch,
        "batch": saved.point.batch,
        "global_step": saved.point.global_step,
        "exact": saved.inexact is None,
        "inexact_because": saved.inexact,
        "loaders": {name: _describe(loader_state.read(state)) for name, state in saved.loaders.items()},
    }


def _describe(state: State) -> State:
    sampler, batch, batches = state["sampler"], state["batch"], state["batches"]
    length = sampler and sampler["length"]
    return {
        "sampler": state["kind"] if sampler is None else sampler["sampler"],
        "seed": state["seed"],
        "epoch": state["epoch"],
        "position": batch * (state["batch_size"] or 1) if sampler is None else sampler["cursor"],
        "length": length,
        "share_done": sampler["cursor"] / length if length else batch / batches if batches else None if batch else 0.0,
        "size": sampler["size"] if state["kind"] == "indexed" else None,
        "world_size": state["world_size"],
        "batch_size": state["batch_size"],
        "per_rank": state["rank"] is not None,
    }


def as_text(report: State) -> str:
    lines = [f"epoch {report['epoch']}, batch {report['batch']:,}, global step {report['global_step']:,}"]
    if not report["exact"]:
        lines.append(f"not exact: {report['inexact_because']}")
    for name, loader in report["loaders"].items():
        of = f" of {loader['length']:,}" if loader["length"] else ""
        share = "" if loader["share_done"] is None else f" ({loader['share_done']:.1%} done)"
        lines += [
            f"{name}: {loader['sampler']}, seed {loader['seed']}",
            f"  epoch {loader['epoch']}, position {loader['position']:,}{of}{share}",
            f"  written by {loader['world_size']} rank(s) with batch size {loader['batch_size']}",
        ]
    return "\n".join(lines)
