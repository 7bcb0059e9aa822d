"""A callback that saves does so in the middle of a round of hooks, and a resume does not repeat that round.

So the hooks that are still to come, and that change what is saved, run first: an average of the weights would
otherwise miss a step on every resume. That changes their order, so it is only done where a resume cannot run them.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import dropwhile
from typing import Any

from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer, is_a, lightning_module, overrides
from lsamplers.trainer.adapter.patches import Patches

_ROUNDS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


def running(trainer: Trainer) -> Iterator[tuple[Any, str]]:
    """The callbacks from whose hooks this is called, innermost first. Lightning keeps no record of that."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_call_callback_hooks" or frame.f_code is _call_early.__code__:
            callback, hook = frame.f_locals.get("callback"), frame.f_locals["hook_name"]
            if hook in _ROUNDS and any(each is callback for each in trainer.callbacks):
                yield callback, hook


def _call_early(trainer: Trainer, callback: object, hook_name: str, arguments: tuple[Any, ...]) -> None:
    """With the names of Lightning's own caller, for `running`."""
    getattr(callback, hook_name)(trainer, trainer.lightning_module, *arguments)


def behind(trainer: Trainer, callback: object) -> list[Any]:
    return list(dropwhile(lambda each: each is not callback, trainer.callbacks))[1:]


def left_in_round(trainer: Trainer, saver: object, hook: str) -> list[Any]:
    """The callbacks behind the saver whose hook a checkpoint must not miss. A resume runs ModelCheckpoint's."""
    later = (each for each in behind(trainer, saver) if not is_a(each, "Timer", "ModelCheckpoint"))
    return [each for each in later if overrides(each, hook) and _may_matter(each)]


def _called_last(error: BaseException) -> object:
    """The callback whose hook the error came from, if one did."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return next(
        (each.f_locals.get("callback") for each in frames if each.f_code.co_name == "_call_callback_hooks"), None
    )


class EarlyHooks:
    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self.trainer = trainer
        self.batch_end: tuple[Any, ...] | None = None  # its arguments, until the LightningModule's hook is called
        self._batch_arguments: tuple[Any, ...] = ()
        self._patches = patches.enter_context(Patches())
        self._done: set[tuple[int, str]] = set()
        self._missed: list[Any] = []  # callbacks whose `on_train_batch_end` an earlier one's failure has cut off

    def failed(self, error: BaseException) -> None:
        later = left_in_round(self.trainer, _called_last(error), _ROUNDS[0]) if self.batch_end is not None else []
        self._missed = [
            each for each in later if (id(each), _ROUNDS[0]) not in self._done and not is_a(each, "Checkpoint")
        ]

    def owes_batch_end(self) -> bool:
        module = self.trainer.lightning_module
        return self.batch_end is not None and (bool(self._missed) or overrides(module, _ROUNDS[0]))

    def run_callbacks(self) -> None:
        trainer, (saver, hook) = self.trainer, next(running(self.trainer), (None, ""))
        arguments = self.batch_end or self._batch_arguments if hook == _ROUNDS[0] else ()
        if not arguments and hook != _ROUNDS[1]:
            return
        self._batch_arguments = arguments
        for callback in left_in_round(trainer, saver, hook):
            if (id(callback), hook) not in self._done:
                self._run(callback, hook, partial(_call_early, trainer, callback, hook, arguments))
        self._batch_arguments = ()

    def finish_batch(self, lightning_will_call: bool) -> bool:
        """The module's `on_train_batch_end`, after any that a failure has cut off. Returns whether one was owed."""
        if self.batch_end is None or not self.owes_batch_end():
            return False
        trainer, package, arguments, self.batch_end = self.trainer, lightning_module(self.trainer), self.batch_end, None
        with Patches() as patches:
            patches.replace(trainer, "callbacks", self._missed)
            self._run(None, _ROUNDS[0], partial(names.call_callbacks(package), trainer, _ROUNDS[0], *arguments), False)
        call = partial(names.call_module_hook(package), trainer, _ROUNDS[0], *arguments)
        self._run(trainer.lightning_module, _ROUNDS[0], call, lightning_will_call)
        return True

    def _run(self, owner: object, hook: str, call: Callable[[], object], lightning_will_call: bool = True) -> None:
        failure = None
        try:
            call()
        except BaseException as error:  # raised in its usual turn, after the checkpoint is written
            failure = error

        def already_done(*_: Any) -> None:
            self._done.discard((id(owner), hook))
            if failure is not None:
                raise failure

        if lightning_will_call:
            self._done.add((id(owner), hook))
            self._replace_once(owner, hook, already_done)

    def follow(self, hook: str, after: Callable[[], None]) -> None:
        """Call `after` when the LightningModule's hook, which is next, has returned."""
        module = self.trainer.lightning_module

        def both(*arguments: Any) -> None:
            getattr(module, hook)(*arguments)
            after()

        self._replace_once(module, hook, both)

    def _replace_once(self, owner: object, hook: str, replacement: Callable[..., None]) -> None:
        def once(*arguments: Any) -> None:
            patches.close()
            replacement(*arguments)

        if not self._done - {(id(owner), hook)}:
            self._patches.close()  # so that spent ones do not pile up
        patches = self._patches.enter_context(Patches())
        patches.replace(owner, hook, _Once(once, owner, hook))


def is_users(callback: object) -> bool:
    is_stock = type(callback).__module__.startswith(("lightning.", "pytorch_lightning."))
    return is_a(callback, "LambdaCallback") or not (is_stock or is_a(callback, "Checkpoint", "ProgressBar"))


def _may_matter(callback: object) -> bool:
    """A user's may change the model, even if it saves nothing itself."""
    return is_users(callback) or overrides(callback, "state_dict") or overrides(callback, "on_save_checkpoint")


class _Once:
    """Stands in for a hook, and is pickled as that hook, because the user may save the whole model meanwhile."""

    def __init__(self, call: Callable[..., Any], owner: object, hook: str) -> None:
        self._call, self._theirs = call, getattr(owner, hook)
        self.__wrapped__ = inspect.unwrap(self._theirs)  # by which Lightning tells whether a hook is overridden

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)

    def __reduce__(self) -> Any:
        return self._theirs.__reduce__()
