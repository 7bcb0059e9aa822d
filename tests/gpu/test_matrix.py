"""Part of the resume matrix on one GPU."""

from itertools import pairwise

import pytest
import torch.distributed as dist

from tests.support.cuda import CUDA, SETTINGS
from tests.support.lab import L
from tests.support.matrix import assert_origin_resumes, run_under
from tests.support.processes import on_ranks

pytestmark = pytest.mark.filterwarnings("error:.*not exact")
ORIGINS = ("steps", "steps_on_last_batch", "epoch_end", "exception_in_step", "sigterm", "max_steps")


def assert_all_origins_resume(setting):
    whole = run_under(setting)
    for origin in ORIGINS:
        assert_origin_resumes(setting, origin, whole)


@pytest.mark.parametrize("setting", SETTINGS)
def test_resume_is_exact(setting):
    assert_all_origins_resume(CUDA | SETTINGS[setting])


def test_the_scaler_of_these_tests_both_grows_and_overflows():
    scales = []
    watch = {"batch_end": lambda trainer: scales.append(trainer.scaler.get_scale())}
    run_under(CUDA | SETTINGS["16_mixed"], at=watch)
    assert {2.0, 0.5} <= {after / before for before, after in pairwise(scales)}


def under(strategy):
    assert_all_origins_resume(CUDA | {"strategy": getattr(L.strategies, strategy)})
    return dist.get_backend()


def test_resume_is_exact_under_nccl():
    assert on_ranks(1, under, "DDPStrategy") == ["nccl"]
