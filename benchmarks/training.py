"""`Trainer.fit` with the mixin and without. Times are per step."""

from collections.abc import Callable, Iterator
from pathlib import Path

import lightning as L
import torch
from harness import Case, Side
from loading import Ordinary
from torch import nn
from torch.utils import data

from lsamplers import ResumableMixin


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            *convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*convolution(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.main(x) + self.shortcut(x)).relu()


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(
        *stem, *map(Residual, widths, widths[1:]), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    )


class Model(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.001)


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
        quiet = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        L.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(Model(make_net()), datamodule=module(dataset, batch))

    steps = 2 * -(-len(dataset) // batch)
    return Case(
        f"`Trainer.fit`, {name}",
        Side(lambda: fit(Resumable), steps),
        "DataLoader",
        Side(lambda: fit(Plain), steps),
        target,
        seconds,
    )


class Idle(nn.Module):
    """ResNet-18's parameters and buffers with none of its arithmetic, which leaves what a step spends on them."""

    def __init__(self) -> None:
        super().__init__()
        self.unused, self.head = resnet18(), nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(x)


def training(_: Path | None) -> Iterator[Case]:
    def mlp() -> nn.Module:
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    tensors = data.TensorDataset(torch.randn(200_000, 64), torch.randint(10, (200_000,)))
    yield fit_case("small MLP on tensors, batches of 1,024", mlp, tensors, 1024, 2, 6)
    yield fit_case("small MLP on an ordinary dataset, batches of 32", mlp, Ordinary(8000), 32, None, 6)
    yield fit_case("ResNet-18's buffers without its arithmetic", Idle, data.Subset(tensors, range(1500)), 1, None, 6)
    yield fit_case(
        "ResNet-18 on an ordinary dataset, batches of 32", resnet18, Ordinary(640, (3, 32, 32)), 32, 0.98, 45
    )
