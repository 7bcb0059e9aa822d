"""After each epoch the 100 samples that the model is least sure of join the training set. No reload flag is needed."""

import lightning as L
import torch
from digits import Classifier, Digits, fit
from torch.utils.data import DataLoader, Subset

from lsamplers import ResumableMixin


class Pool(ResumableMixin, L.LightningDataModule):
    def __init__(self) -> None:
        super().__init__()
        self.digits = Digits()
        self.labelled = Subset(self.digits, list(range(200)))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.labelled, batch_size=16, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(Digits(train=False), batch_size=64)

    # Which samples are labelled is this class's own state, so it saves that itself.
    def state_dict(self) -> dict[str, list[int]]:
        return {"labelled": list(self.labelled.indices)}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        self.labelled.indices = list(state["labelled"])


class Asking(Classifier):
    def on_train_epoch_end(self) -> None:
        pool = self.trainer.datamodule
        with torch.no_grad():
            confidence = self.net(pool.digits.images.to(self.device)).softmax(1).amax(1)
        confidence[pool.labelled.indices] = 2
        pool.labelled.indices += confidence.argsort()[:100].tolist()


if __name__ == "__main__":
    data = Pool()
    fit(Asking(), data, "runs/active_learning", epochs=4, devices=1)
    print(f"{len(data.labelled)} samples are labelled")
