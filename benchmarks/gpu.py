"""Steps with the mixin and without, on one GPU. Without one, of a GPT so narrow that only the host's work is left."""

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import lightning as L
import torch
from models import GPT, QUIET, Model, resnet18
from torch import nn
from torch.utils import data

from lsamplers import ResumableMixin

WARM_UP = 10


@dataclass(frozen=True)
class Setup:
    name: str
    make_net: Callable[[], nn.Module]
    inputs: torch.Tensor
    targets: torch.Tensor
    batch_size: int
    on_gpu: bool = True
    steps: int = 50
    rounds: int = 15


class Timed(Model):
    def __init__(self, net: nn.Module, steps: int) -> None:
        super().__init__(net)
        self.marks = WARM_UP, WARM_UP + steps

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if self.global_step in self.marks:
            torch.get_device_module(self.device).synchronize()
            self.seconds = time.perf_counter() - getattr(self, "seconds", 0)
        inputs = batch[0] / 255 if batch[0].dtype == torch.uint8 else batch[0]
        return nn.functional.cross_entropy(self.net(inputs).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


class Samples(data.Dataset):
    """Read one by one, so that both sides load in the same way."""

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor, size: int) -> None:
        self.inputs, self.targets, self.size = inputs, targets, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index % len(self.inputs)], self.targets[index % len(self.inputs)]


class Plain(L.LightningDataModule):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.dataset = Samples(setup.inputs, setup.targets, 2 * (WARM_UP + setup.steps) * setup.batch_size)
        self.batch_size, self.options = setup.batch_size, {"num_workers": 4, "pin_memory": True} if setup.on_gpu else {}

    def train_dataloader(self) -> data.DataLoader:
        return data.DataLoader(self.dataset, self.batch_size, shuffle=True, **self.options)


class Resumable(ResumableMixin, Plain):
    pass


def step_seconds(net: nn.Module, datamodule: Plain, setup: Setup) -> float:
    device = {"accelerator": "cuda", "precision": "bf16-mixed"} if setup.on_gpu else {"accelerator": "cpu"}
    trainer = L.Trainer(max_steps=WARM_UP + setup.steps + 1, devices=1, **device, **QUIET)
    trainer.fit(model := Timed(net, setup.steps), datamodule=datamodule)
    return model.seconds / setup.steps


def compare(setup: Setup) -> str:
    """A round is one fit of each side. Their ratio is taken first, because a machine's speed drifts between rounds."""
    net, times = setup.make_net(), {Resumable: [], Plain: []}
    for number in range(setup.rounds):
        for kind in list(times)[:: -1 if number % 2 else 1]:
            times[kind].append(step_seconds(net, kind(setup), setup))
    ours, plain = (1000 * statistics.median(each) for each in times.values())
    ratios = sorted(theirs / own for own, theirs in zip(*times.values(), strict=True))
    ratio, (low, high) = statistics.median(ratios), median_interval(ratios)
    return f"| {setup.name} | {ours:.2f} ms | {plain:.2f} ms | {ratio:.3f}x | {low:.3f} to {high:.3f} |"


def median_interval(ordered: list[float]) -> tuple[float, float]:
    """About 95%, by the sign test."""
    outside = max(0, round((len(ordered) - 1) / 2 - len(ordered) ** 0.5))
    return ordered[outside], ordered[-1 - outside]


def setups() -> list[Setup]:
    few = torch.randint(64, (512, 9))
    narrow = partial(GPT, width=32, words=64, context=8)
    on_cpu = Setup("a GPT of width 32, 2 x 8 tokens, on the CPU", narrow, few[:, :-1], few[:, 1:], 2, False, 20, 200)
    if not torch.cuda.is_available():
        return [on_cpu]
    images, tokens = torch.randint(256, (512, 3, 224, 224), dtype=torch.uint8), torch.randint(8192, (512, 257))
    return [
        Setup("a GPT of 27 million parameters, 64 x 256 tokens", GPT, tokens[:, :-1], tokens[:, 1:], 64, rounds=60),
        Setup("ResNet-18, 256 images of 224 x 224", resnet18, images, torch.randint(10, (512,)), 256, rounds=7),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="for each model")
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{device}, torch {torch.__version__}, Lightning {L.__version__}\n")
    print("| a step of | lsamplers | plain Lightning | ratio | 95% interval |\n|---|---|---|---|---|")
    for setup in setups():
        print(compare(replace(setup, rounds=rounds or setup.rounds)), flush=True)


if __name__ == "__main__":
    main()
