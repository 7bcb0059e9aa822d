"""What the examples train: a small net with dropout on scikit-learn's digits, with random augmentation."""

from pathlib import Path

import lightning as L
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

Sample = tuple[torch.Tensor, int, int]


class Digits(Dataset[Sample]):
    """(image, digit, index). 1,500 samples to train on and 297 to validate."""

    def __init__(self, train: bool = True) -> None:
        digits, part = load_digits(), slice(1500) if train else slice(1500, None)
        self.images = torch.tensor(digits.images[part] / 16, dtype=torch.float32)
        self.targets = digits.target[part]
        self.lengths = self.images.count_nonzero(dim=(1, 2))  # inked pixels, so that there is something to bucket by
        self.augment = train

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        image = self.images[index]
        if self.augment:
            image = image.roll(np.random.randint(-1, 2), dims=1) + 0.05 * torch.randn(8, 8)
        return image, int(self.targets[index]), index


class Classifier(L.LightningModule):
    def __init__(self, lr: float = 0.003) -> None:
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)


def fit(model: L.LightningModule, data: L.LightningDataModule, folder: str, epochs: int, **options: object) -> None:
    """Train, saving every 20 steps, and continue from the last checkpoint in `folder` if there is one."""
    checkpoints = L.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=20, save_last=True, save_top_k=0)
    last = Path(folder) / "last.ckpt"
    trainer = L.Trainer(max_epochs=epochs, callbacks=[checkpoints], logger=False, **options)
    trainer.fit(model, datamodule=data, ckpt_path=last if last.exists() else None)
