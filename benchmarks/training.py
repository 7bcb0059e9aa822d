"""`Trainer.fit` with the mixin and without. Times are per step."""

from collections.abc import Callable, Iterator
from pathlib import Path

import lightning as L
import torch
from harness import Case, Side
from loading import Ordinary
from models import QUIET, Model, resnet18
from torch import nn
from torch.utils import data

from lsamplers import ResumableMixin


class Plain(L.LightningDataModule):
    def __init__(self, dataset: data.Dataset, batch_size: int) -> None:
        super().__init__()
        self.dataset, self.batch_size = dataset, batch_size

    def train_dataloader(self) -> data.DataLoader:
        return data.DataLoader(self.dataset, self.batch_size, shuffle=True)


class Resumable(ResumableMixin, Plain):
    pass


def fit_case(
    name: str,
    make_net: Callable[[], nn.Module],
    dataset: data.Dataset,
    batch: int,
    target: float | None,
    seconds: float,
) -> Case:
    def fit(module: type[Plain]) -> None:
        L.Trainer(max_epochs=2, accelerator="cpu", **QUIET).fit(Model(make_net()), datamodule=module(dataset, batch))

    steps = 2 * -(-len(dataset) // batch)
    return Case(
        f"`Trainer.fit`, {name}",
        Side(lambda: fit(Resumable), steps),
        "DataLoader",
        Side(lambda: fit(Plain), steps),
        target,
        seconds,
    )


def training(_: Path | None) -> Iterator[Case]:
    def mlp() -> nn.Module:
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    tensors = data.TensorDataset(torch.randn(200_000, 64), torch.randint(10, (200_000,)))
    yield fit_case("small MLP on tensors, batches of 1,024", mlp, tensors, 1024, 2, 6)
    yield fit_case("small MLP on an ordinary dataset, batches of 32", mlp, Ordinary(8000), 32, None, 6)
    yield fit_case(
        "ResNet-18 on an ordinary dataset, batches of 32", resnet18, Ordinary(640, (3, 32, 32)), 32, 0.98, 30
    )
