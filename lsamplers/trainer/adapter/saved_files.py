"""What a ModelCheckpoint wrote between a checkpoint and the kill, which the resumed run meets again."""

import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.core import url_to_fs

from lsamplers.core import group
from lsamplers.core.stored import digest
from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer, is_a
from lsamplers.trainer.adapter.patches import Patches

_WRITTEN_LAST = ("meta.pt", "latest")  # in a sharded checkpoint: Lightning's and DeepSpeed's
_SCALAR = 8  # bytes. The scores that callbacks keep differ between the files of one step


def reuse_own_names(trainer: Trainer, callback: Any, patches: Patches) -> None:
    """Until the next step, a file that holds the resumed weights is its own, and no cause for a name with `-v1`."""
    patches.replace(callback, "file_exists", partial(_is_taken, callback.file_exists, trainer.global_step))


def _is_taken(exists: Callable[[str, Trainer], bool], step: int, filepath: str, trainer: Trainer) -> bool:
    found = exists(filepath, trainer)
    if not found or trainer.global_step != step:
        return found
    savers: list[Any] = [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint")]
    claimed = {path for each in savers for path in (*each.best_k_models, each.best_model_path, each.last_model_path)}
    resumed = str(trainer.ckpt_path)
    looks = trainer.is_global_zero and filepath not in claimed and url_to_fs(filepath)[1] != url_to_fs(resumed)[1]
    tensors = _tensors_in(filepath) if looks else set()
    return not trainer.strategy.broadcast(bool(tensors) and tensors <= _tensors_in(resumed))


def _tensors_in(path: str) -> set[tuple[int, int]]:
    """Their sizes and checksums, from the directory at the end of torch's archive. Empty if it was cut short."""
    system, bare = url_to_fs(path)
    try:
        with system.open(bare) as file:
            entries = zipfile.ZipFile(file).infolist()
    except (OSError, zipfile.BadZipFile):
        return set()
    return {(each.file_size, each.CRC) for each in entries if "/data/" in each.filename and each.file_size > _SCALAR}


def stamps(callback: Any) -> dict[str, str]:
    """Of the files that its next save may write over. Rank 0 alone looks."""
    paths = {callback.best_model_path, callback.kth_best_model_path, callback.last_model_path} - {""}
    return {} if group.process_rank() else {path: _stamp(path) for path in sorted(paths)}


def _stamp(path: str) -> str:
    """By its contents where those can be told, because a copy of the folder has other times."""
    system, bare = url_to_fs(path)
    return digest(str(sorted(_tensors_in(path)) or system.find(bare, detail=True)))


def _is_whole(path: str) -> bool:
    system, bare = url_to_fs(path)
    if not system.isdir(bare):
        return bool(_tensors_in(path))
    written = sorted(system.find(bare), key=lambda each: (system.modified(each), each.endswith(_WRITTEN_LAST)))
    return bool(written) and written[-1].endswith(_WRITTEN_LAST)


def keep_rewritten(before: dict[str, str], callback: Any, patches: Patches) -> None:
    """Such a file is of the save that is being made up for, or of a later one."""
    changed = (path for path, now in stamps(callback).items() if now != before.get(path))
    kept = group.from_first(set(filter(_is_whole, changed)))
    patches.replace(*names.save_file.place(callback), partial(_save, callback, names.save_file(callback), kept))


def _save(callback: Any, save: Callable[..., None], kept: set[str], trainer: Trainer, filepath: str) -> None:
    if filepath in kept:
        names.last_saved_step.set(callback, trainer.global_step)
        names.last_saved_file.set(callback, filepath)
    else:
        save(trainer, filepath)
