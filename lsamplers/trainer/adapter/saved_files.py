"""A ModelCheckpoint's files, so that a save that a resume makes up for writes only what the first run did not."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.core import url_to_fs

from lsamplers.core import group
from lsamplers.core.stored import digest
from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer, is_a
from lsamplers.trainer.adapter.patches import Patches


def listed(callback: Any) -> dict[str, str]:
    """The checkpoints in its folder, with a stamp of those that its next save may write over. Rank 0 alone looks."""
    if group.process_rank():
        return {}
    system, folder = url_to_fs(str(callback.dirpath))
    found = system.find(folder, maxdepth=1 + (callback.filename or "").count("/"), withdirs=True)
    replaced = set(map(_bare, (callback.best_model_path, callback.kth_best_model_path, callback.last_model_path)))
    return {
        path: digest(str(system.find(path, detail=True))) if path in replaced else ""
        for path in found
        if path.endswith(callback.FILE_EXTENSION)
    }


def _bare(path: object) -> str:
    return str(url_to_fs(str(path))[1])


def adopt_written_since(before: dict[str, str], callback: Any, patches: Patches) -> None:
    """The callback then takes such a file for its own, and neither writes over it nor picks another name."""
    now = group.from_first(listed(callback))
    new = now.keys() - before.keys()
    written = new | {path for path, stamp in now.items() if before.get(path) not in ("", stamp)}
    patches.replace(callback, "file_exists", partial(_is_taken, callback.file_exists, new))
    patches.replace(*names.save_file.place(callback), partial(_save, callback, names.save_file(callback), written))


def _is_taken(exists: Callable[[str, Trainer], bool], new: set[str], filepath: str, trainer: Trainer) -> bool:
    savers: list[Any] = [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint")]
    claimed = {path for each in savers for path in (*each.best_k_models, each.best_model_path, each.last_model_path)}
    return exists(filepath, trainer) and (filepath in claimed or _bare(filepath) not in new)


def _save(callback: Any, save: Callable[..., None], written: set[str], trainer: Trainer, filepath: str) -> None:
    if _bare(filepath) in written:
        names.last_saved_step.set(callback, trainer.global_step)
        names.last_saved_file.set(callback, filepath)
    else:
        save(trainer, filepath)
