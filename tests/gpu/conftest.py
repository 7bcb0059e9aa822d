import os
import time

import pytest
import torch

from tests.support.lab import Clock

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read once, when cuBLAS starts


@pytest.fixture(autouse=True)
def _cuda(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    monkeypatch.setattr(time, "monotonic", Clock.now)
    yield
    torch.use_deterministic_algorithms(False)
