"""Stored checkpoints that fill every entry of the format, each with how the run went on when it was written.

`python -m tests.stored.test_scenarios` writes those of the present format that do not exist yet.
"""

import json
from pathlib import Path

import pytest
import torch

from lsamplers.core.stored import FORMAT_VERSION
from tests.stored.scenarios import SCENARIOS, fit
from tests.support.processes import on_ranks

HERE = Path(__file__).resolve().parent
STORED = sorted(HERE.glob("format_*/scenarios/*.ckpt"))
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*which may round differently", "ignore:ReduceLROnPlateau", "ignore:.*in eval mode"
)


def run(name, save=None, resume=None):
    ranks = SCENARIOS[name].ranks
    return [fit(name, save, resume)] if ranks == 1 else on_ranks(ranks, fit, name, save, resume)


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_stored_run_goes_on_as_it_did(path):
    for found, expected in zip(
        run(path.stem, resume=path), json.loads(path.with_suffix(".json").read_text()), strict=True
    ):
        assert found["batches"] == expected["batches"]
        assert found["numbers"] == pytest.approx(expected["numbers"], rel=1e-6)  # CPUs round float32 sums differently


def test_the_stored_runs_of_the_present_format_fill_all_but_six_entries():
    paths = list(HERE.glob(f"format_{FORMAT_VERSION}/scenarios/*.ckpt"))
    states = [torch.load(path, weights_only=True)["lsamplers"] for path in paths]
    assert {path.stem for path in paths} == SCENARIOS.keys()
    assert len({state["point"]["owed"] for state in states}) == 5
    assert {key for key in states[0] if not any(state[key] for state in states)} == {
        "behind",
        "filled_lists",
        "inexact",
        "put_off_saves",
        "saved_step",
        "seconds_since_validation",
    }


if __name__ == "__main__":
    for scenario in SCENARIOS:
        file = HERE / f"format_{FORMAT_VERSION}" / "scenarios" / f"{scenario}.ckpt"
        if not file.exists():
            written = run(scenario, save=file)
            whole, rest = written if SCENARIOS[scenario].saved_at else run(scenario), run(scenario, resume=file)
            assert [each["numbers"] for each in rest] == [each["numbers"] for each in whole], scenario
            file.with_suffix(".json").write_text(json.dumps(rest) + "\n")
