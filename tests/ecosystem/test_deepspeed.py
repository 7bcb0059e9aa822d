"""Real DeepSpeed on CPU ranks, with Lightning's checks for CUDA lifted."""

import importlib.util
import os
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lsamplers import ResumableLoader
from tests.support.lab import Crash, Data, L, Net, Saver, assert_continues, train, with_loader
from tests.support.loaders import Items
from tests.support.processes import Job, world_size

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")


class OnCpu(L.strategies.DeepSpeedStrategy):
    setup_environment = L.strategies.DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class Model(Net):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(data, stage=1, **options):
    return train(data, Model, strategy=OnCpu(stage=stage), devices=world_size(), limit_val_batches=0, **options)


def resumed(data, after, **options):
    """The uninterrupted run, the two parts of the other, and what the resume said."""
    whole, first = fit(data, **options), fit(data, callbacks=[Saver(after)], raises=Crash, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rest = fit(data, resume="saved.ckpt", **options)
    return (whole, first, rest), [str(each.message) for each in caught if "not exact" in str(each.message)]


def assert_exact(data, after, **options):
    runs, said = resumed(data, after, **options)
    assert_continues(*runs)
    assert not said and len({str(event.weights) for event in runs[0].events}) > 2


def stages():
    for stage in (1, 2):
        assert_exact(partial(Data, size=64), 11, stage=stage)
        assert_exact(partial(Data, size=64), 12, stage=stage, accumulate_grad_batches=4)


def streams():
    for loader in (DataLoader, ResumableLoader):
        assert_exact(with_loader(lambda _, loader=loader: loader(Items(), 4)), 11)


def uneven_windows():
    data = partial(Data, size=80)  # ten batches an epoch
    assert_exact(data, 4, accumulate_grad_batches=4)  # DeepSpeed's windows are still Lightning's
    return resumed(data, 14, accumulate_grad_batches=4)[1]


def with_deepspeed(check):
    os.environ.update(DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=os.getcwd())
    importlib.import_module("deepspeed.comm.torch")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    return check()


@pytest.mark.parametrize("check", [stages, streams])
def test_deepspeed_resumes_exactly(check):
    Job(2, with_deepspeed, check).wait(200)


def test_deepspeed_says_so_where_accumulation_does_not_divide_the_epoch():
    (said,), _ = Job(2, with_deepspeed, uneven_windows).wait(200)
    assert "accumulate_grad_batches does not divide the epoch" in said
