"""An embedding trained on batches of 8 classes with 4 samples each. Needs `pytorch-metric-learning`."""

import torch
from digits import Classifier, Digits, fit
from pytorch_metric_learning.losses import TripletMarginLoss

from lsamplers import MPerClassSampler, ResumableDataModule


class Embedder(Classifier):
    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = TripletMarginLoss()(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss


if __name__ == "__main__":
    data = ResumableDataModule(Digits(), sampler=MPerClassSampler("targets", m=4), batch_size=32)
    fit(Embedder(), data, "runs/metric_learning", epochs=2)
