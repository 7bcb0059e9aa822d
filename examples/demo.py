"""Train the example in one go, then again with a SIGKILL and a restart. Once with lsamplers and once without."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

CONFIG = Path(__file__).parents[1] / "configs" / "random.yaml"
EPOCHS, KILLED_IN_STEP = 3, 70


def train_once(kind: str, folder: Path, kill: bool) -> None:
    """Runs in a child process, and logs each step's samples."""
    import lightning as L
    import train
    from digits import Classifier, Digits, fit
    from torch.utils.data import DataLoader

    class Logging(Classifier):
        def on_train_batch_start(self, batch: list[torch.Tensor], batch_idx: int) -> None:
            with (folder / "steps.jsonl").open("a") as log:
                print(json.dumps([self.global_step, self.current_epoch, batch_idx, batch[2].tolist()]), file=log)
            if kill and self.global_step == KILLED_IN_STEP:
                os.kill(os.getpid(), signal.SIGKILL)

        def on_train_end(self) -> None:
            torch.save(self.state_dict(), folder / "weights.pt")

    class Plain(L.LightningDataModule):
        def train_dataloader(self) -> DataLoader:
            return DataLoader(Digits(), batch_size=32, shuffle=True)

        def val_dataloader(self) -> DataLoader:
            return DataLoader(Digits(train=False), batch_size=32)

    if kind == "lsamplers":
        train.main(Logging, [str(CONFIG), "--epochs", str(EPOCHS), "--out", str(folder)])
    else:
        L.seed_everything(0)
        fit(Logging(), Plain(), str(folder), EPOCHS, devices=1)


def run_child(kind: str, folder: Path, kill: bool = False) -> list[list]:
    """The steps that a new process logged."""
    folder.mkdir(exist_ok=True)
    done = subprocess.run([sys.executable, __file__, kind, folder, str(int(kill))], capture_output=True, text=True)
    if done.returncode != (-signal.SIGKILL if kill else 0):
        sys.exit(done.stdout + done.stderr)
    steps = [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]
    (folder / "steps.jsonl").unlink()
    return steps


def measure(kind: str, root: Path) -> dict[str, str]:
    whole, interrupted = root / f"{kind}-whole", root / f"{kind}-killed"
    print(f"{kind}: training without a stop, then with SIGKILL and a restart ...", flush=True)
    expected, before, after = (
        run_child(kind, whole),
        run_child(kind, interrupted, kill=True),
        run_child(kind, interrupted),
    )
    # Steps after the last checkpoint died with the process, so the model never kept them.
    kept = [step for step in before if step[0] < after[0][0]] + after
    wanted, got = (
        Counter((epoch, index) for _, epoch, _, batch in steps for index in batch) for steps in (expected, kept)
    )
    first, second = (torch.load(folder / "weights.pt") for folder in (whole, interrupted))
    return {
        "killed at": f"epoch {before[-1][1]}, batch {before[-1][2]}",
        "resumed at": f"epoch {after[0][1]}, batch {after[0][2]}",
        "samples repeated": str((got - wanted).total()),
        "samples missed": str((wanted - got).total()),
        "largest weight difference": f"{max((first[name] - second[name]).abs().max().item() for name in first):.3g}",
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        ours, plain = measure("lsamplers", Path(root)), measure("DataLoader", Path(root))
    print(f"\n{'':<28}{'lsamplers':<22}plain DataLoader")
    for row in ours:
        print(f"{row:<28}{ours[row]:<22}{plain[row]}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train_once(sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "1")
    else:
        main()
