"""The process that launches `ddp_spawn` or `ddp_fork` never trains, but calls `on_exception` hooks that may save.

Lightning shows it no DataModule. So the mixin finds out here, as it is pickled or the process forks, that it is being
launched, and gives that Trainer the callback, which refuses to save where nothing has been trained.
"""

import inspect
import os
from importlib import import_module

from lsamplers.trainer.options import Controls


def guard_launching_trainer() -> None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "launch" and (trainer := frame.f_locals.get("trainer")) is not None:
            if any(isinstance(each, Controls) for each in frame.f_locals.get("args", ())):
                import_module("lsamplers.trainer.callback").install(trainer, for_launcher=True)
            return
        frame = frame.f_back


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=guard_launching_trainer)
