"""A crash in the middle of a step, whose effects a resume repeats."""

from functools import partial
from pathlib import Path

import pytest

from tests.support.lab import Crash, L, assert_continues, train
from tests.support.matrix import crash, on_call

# With OnExceptionCheckpoint, Lightning looks for a file to resume from.
CRASH_WARNINGS = pytest.mark.filterwarnings("ignore:.*was called without a model", "ignore:.*no last checkpoint")


def crashed(**setup):
    Path("saved.ckpt").unlink(missing_ok=True)
    return train(callbacks=[L.callbacks.OnExceptionCheckpoint(".", "saved")], raises=Crash, **setup)


def assert_survives_a_crash(model):
    whole, first = train(model=model), crashed(model=partial(model, at={"step": on_call(12, crash)}))
    rest = train(model=model, resume="saved.ckpt")
    assert_continues(whole, first, rest)
    return whole, rest
