"""Lightning calls the LightningModule's hook after all callbacks, so `ModelCheckpoint` would save before it has run.

An average of the weights that is updated in `on_train_batch_end` would then miss a step on every resume.
"""

from collections.abc import Callable
from typing import Any

from lsamplers.trainer import internals
from lsamplers.trainer.internals import overrides


class ModuleHook:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._owed: tuple[str, tuple[Any, ...]] | None = None
        self._replaced: tuple[str, Any] | None = None

    def is_coming(self, name: str, arguments: tuple[Any, ...]) -> None:
        self._owed = name, arguments

    def is_next(self) -> None:
        self._owed = None

    def owed(self) -> str | None:
        """The name of the user's hook that Lightning has yet to call in this round."""
        return self._owed[0] if self._owed and overrides(self.trainer.lightning_module, self._owed[0]) else None

    def run_early(self, lightning_will_call: bool) -> None:
        if self._owed is None or not self.owed():
            return
        (name, arguments), self._owed, failure = self._owed, None, None
        try:
            internals.call_module_hook(self.trainer, name, *arguments)
        except BaseException as error:  # raised in its usual turn, after the checkpoint is written
            failure = error

        def already_done(*_: Any) -> None:
            if failure is not None:
                raise failure

        if lightning_will_call:
            self._replace_once(name, lambda _: already_done)

    def follow(self, name: str, after: Callable[[], None]) -> None:
        """Call `after` when the hook that is next has returned."""

        def followed(hook: Callable[[], None]) -> Callable[[], None]:
            def both() -> None:
                hook()
                after()

            return both

        self._replace_once(name, followed)

    def _replace_once(self, name: str, wrap: Callable[[Any], Callable[..., None]]) -> None:
        module = self.trainer.lightning_module
        replacement = wrap(getattr(module, name))

        def once(*arguments: Any) -> None:
            self.put_back()
            replacement(*arguments)

        self._replaced = name, vars(module).get(name)
        vars(module)[name] = once

    def put_back(self) -> None:
        if self._replaced is not None:
            (name, own), self._replaced = self._replaced, None
            attributes = vars(self.trainer.lightning_module)
            attributes.pop(name)
            if own is not None:
                attributes[name] = own
