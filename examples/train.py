"""Train on the digits from a config. Kill it and start it again: it continues from its last checkpoint.

python examples/train.py configs/m_per_class.yaml sampler.m=8
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import lightning as L
import torch
from digits import Classifier, Digits, Sample, fit
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, get_worker_info

import lsamplers


class DigitStream(IterableDataset[Sample]):
    def __init__(self) -> None:
        self.digits = Digits()

    def __iter__(self) -> Iterator[Sample]:
        worker = get_worker_info()
        share = range(worker.id, len(self.digits), worker.num_workers) if worker else range(len(self.digits))
        return (self.digits[share[at]] for at in torch.randperm(len(share)))


def training_set(sampler: lsamplers.ResumableSampler) -> Dataset[Sample]:
    """The digits in the form that this sampler needs."""
    if isinstance(sampler, lsamplers.StreamSampler):
        return DigitStream()
    digits = Digits()
    if isinstance(sampler, lsamplers.MixtureSampler | lsamplers.ShardSampler):
        return ConcatDataset([Subset(digits, range(1200)), Subset(digits, range(1200, 1500))])
    return digits


def main(model_class: type[Classifier] = Classifier, arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--out", help="the checkpoint folder (default: runs/ and the config's name and overrides)")
    options = parser.parse_intermixed_args(arguments)

    L.seed_everything(0)
    try:
        train = training_set(lsamplers.sampler_from_config(options.config, options.overrides))
        data = lsamplers.ResumableDataModule.from_config(
            options.config, train=train, val=Digits(train=False), overrides=options.overrides
        )
    except lsamplers.ConfigError as error:
        parser.exit(2, f"{error}\n")
    fit(
        model_class(),
        data,
        options.out or f"runs/{'-'.join([options.config.stem, *options.overrides])}",
        options.epochs,
        devices=1,
    )


if __name__ == "__main__":
    main()
