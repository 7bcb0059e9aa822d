"""A sampler chosen by `class_path`. Needs `jsonargparse[signatures]`.

python examples/lightning_cli.py fit --config examples/lightning_cli.yaml
"""

from digits import Classifier, Digits
from lightning.pytorch.cli import LightningCLI

from lsamplers import ResumableDataModule, ResumableSampler


class Data(ResumableDataModule):
    def __init__(self, sampler: ResumableSampler | None = None, batch_size: int = 32) -> None:
        super().__init__(Digits(), Digits(train=False), sampler=sampler, batch_size=batch_size)


if __name__ == "__main__":
    LightningCLI(Classifier, Data)
