"""A Hugging Face dataset, balanced by its "label" column. Needs `datasets`."""

import datasets
import torch
from digits import Classifier, Digits, fit

from lsamplers import ResumableDataModule, WeightedSampler


class FromColumns(Classifier):
    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return super().training_step([batch["pixels"], batch["label"]])


if __name__ == "__main__":
    digits = Digits()
    table = datasets.Dataset.from_dict({"pixels": digits.images.flatten(1).tolist(), "label": digits.targets})
    train = table.train_test_split(0.2, seed=0)["train"].with_format("torch")
    data = ResumableDataModule(train, sampler=WeightedSampler(labels="label"), batch_size=32)
    fit(FromColumns(), data, "runs/hugging_face", epochs=2)
