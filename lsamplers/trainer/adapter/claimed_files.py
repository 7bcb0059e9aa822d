"""A ModelCheckpoint that runs early, inside another's save, must not take a name that the other has yet to write."""

from collections.abc import Callable
from functools import partial
from itertools import chain, count
from typing import Any

from lsamplers.trainer.adapter.package import Trainer, is_a
from lsamplers.trainer.adapter.patches import Patches


def keep_clear(trainer: Trainer, later: Any, saver: Any, writing: list[str], patches: Patches) -> None:
    """Of the files that are being written, and of the saver's first `last.ckpt`, which comes after them."""
    if is_a(later, "ModelCheckpoint"):
        claimed = {*writing, *_next_last(trainer, saver)} if later.save_last else set(writing)
        patches.replace(later, "file_exists", partial(_is_taken, later.file_exists, claimed))


def _is_taken(exists: Callable[[str, Trainer], bool], claimed: set[str], filepath: str, trainer: Trainer) -> bool:
    return exists(filepath, trainer) or str(filepath) in claimed


def _next_last(trainer: Trainer, saver: Any) -> list[str]:
    if not (is_a(saver, "ModelCheckpoint") and saver.save_last) or saver.last_model_path:
        return []
    versions = chain([None], count(saver.STARTING_VERSION))
    paths = (saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST, ver=version) for version in versions)
    return [next(path for path in paths if not saver.file_exists(path, trainer))]
