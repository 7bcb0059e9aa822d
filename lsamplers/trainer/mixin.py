"""The one line that a DataModule needs."""

from typing import Any

from lsamplers.trainer.launcher import guard_launching_trainer
from lsamplers.trainer.options import Controls


class ResumableMixin(Controls):
    """Makes a LightningDataModule's training resume exactly. It needs no `__init__`, callback or Trainer flag.

    Its options are attributes, set on the class or the instance: see `Controls`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(base.__name__ == "LightningModule" for base in cls.__mro__):
            raise TypeError(
                f"{cls.__name__} is a LightningModule, and ResumableMixin goes on the LightningDataModule. "
                "Without one, pass callbacks=[lsamplers.ExactResume()] to the Trainer."
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        guard_launching_trainer()
        return super().__reduce_ex__(protocol)

    @property
    def trainer(self) -> Any:
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        vars(self)["trainer"] = trainer
        if getattr(trainer, "datamodule", None) is self:
            from lsamplers.trainer.callback import install  # late, because it imports Lightning

            install(trainer)
