"""Lightning calls the LightningModule's hook after all callbacks, so `ModelCheckpoint` would save before it has run.

An average of the weights that is updated in `on_train_batch_end` would then miss a step on every resume.
"""

from collections.abc import Callable
from typing import Any

from lsamplers.trainer.adapter import names
from lsamplers.trainer.adapter.package import Trainer, lightning_module, overrides
from lsamplers.trainer.adapter.patches import Patches


class ModuleHook:
    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self.trainer = trainer
        self.coming: tuple[str, tuple[Any, ...]] | None = None  # its name and arguments, while callbacks have theirs
        self._once = patches.enter_context(Patches())

    def owed(self) -> str | None:
        """The name of the user's hook that Lightning has yet to call in this round."""
        return self.coming[0] if self.coming and overrides(self.trainer.lightning_module, self.coming[0]) else None

    def run_early(self, lightning_will_call: bool) -> None:
        if self.coming is None or not self.owed():
            return
        (name, arguments), self.coming, failure = self.coming, None, None
        try:
            names.call_module_hook(lightning_module(self.trainer))(self.trainer, name, *arguments)
        except BaseException as error:  # raised in its usual turn, after the checkpoint is written
            failure = error

        def already_done(*_: Any) -> None:
            self._once.close()
            if failure is not None:
                raise failure

        if lightning_will_call:
            self._once.replace(self.trainer.lightning_module, name, already_done)

    def follow(self, name: str, after: Callable[[], None]) -> None:
        """Call `after` when the hook that is next has returned."""
        module = self.trainer.lightning_module

        def both(*arguments: Any) -> None:
            self._once.close()
            getattr(module, name)(*arguments)
            after()

        self._once.close()
        self._once.replace(module, name, both)
