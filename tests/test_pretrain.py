import os
import runpy
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

from lsamplers import sampler_from_config
from tests.support.processes import ROOT, Job, on_ranks, world_size

EXAMPLE = ROOT / "examples" / "pretrain.py"
SHORT = ["sampler.epoch_size=384", "sampler.schedule.50=[1, 1, 0]"]
LATE = "sampler.schedule.300=[0, 0, 1]"


def pretrain(overrides, killed_at=None):
    """Returns the windows of tokens in each step, and the losses."""
    example, steps, losses = runpy.run_path(str(EXAMPLE)), {}, []
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    class Watched(example["GPT"]):
        def training_step(self, batch):
            if self.global_step == killed_at:
                self.trainer.strategy.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            steps[self.global_step], loss = batch.tolist(), super().training_step(batch)
            losses.append(loss.item())
            return loss

    example["main"](Watched, [f"--devices={world_size()}", "--save-every=5", *overrides])
    return steps, losses


@pytest.mark.slow
def test_killed_on_two_ranks_it_anneals_on_three_with_the_samples_that_were_left():
    assert Job(2, pretrain, [*SHORT, "batch_size=12"], 7).wait(killed=True) == []
    assert torch.load("runs/pretrain/last.ckpt", weights_only=True)["global_step"] == 5
    ranks = on_ranks(3, pretrain, [*SHORT, LATE, "batch_size=8"])
    seen = [window for step in range(5, 16) for steps, _ in ranks for window in steps[step]]
    assert all(list(steps) == list(range(5, 16)) and losses[6] < losses[0] for steps, losses in ranks)

    files = [runpy.run_path(str(EXAMPLE))["TokenFile"](f"runs/tokens/{name}.bin") for name in ("prose", "code", "sums")]
    data = ConcatDataset(files)
    sizes = f"sampler.sizes={[len(file) for file in files]}"
    order = list(sampler_from_config(EXAMPLE.with_suffix(".yaml"), [*SHORT, LATE, sizes]))
    assert seen == [data[index].tolist() for index in order[120:]] and len(set(order)) == 384
    sources = np.searchsorted(data.cumulative_sizes, order, side="right")
    assert set(sources[50:300]) == {0, 1} and set(sources[300:]) == {2}
