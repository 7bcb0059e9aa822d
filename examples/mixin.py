"""An existing DataModule, made resumable by one more base class."""

import lightning as L
from digits import Classifier, Digits, fit
from torch.utils.data import DataLoader

from lsamplers import ResumableMixin


class Data(ResumableMixin, L.LightningDataModule):  # the only changed line
    def train_dataloader(self) -> DataLoader:
        return DataLoader(Digits(), batch_size=32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(Digits(train=False), batch_size=32)


if __name__ == "__main__":
    fit(Classifier(), Data(), "runs/mixin", epochs=2)
