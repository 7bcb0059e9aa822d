"""A loop of your own, on any number of processes and under any of Fabric's strategies.

torchrun --nproc-per-node=2 examples/fabric_loop.py
"""

import os
import sys
from pathlib import Path

import lightning as L
import torch
from digits import Classifier, Digits
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lsamplers import setup_loader


def main(epochs: int) -> None:
    fabric = L.Fabric(devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    fabric.launch()
    fabric.seed_everything(0)
    net = Classifier().net
    net, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.003))
    loader = setup_loader(fabric, DataLoader(Digits(), batch_size=32, shuffle=True))  # for fabric.setup_dataloaders

    checkpoint = Path("runs/fabric/last.ckpt")
    state = {"net": net, "optimizer": optimizer, "loader": loader, "step": 0}
    if checkpoint.exists():
        fabric.load(checkpoint, state)
    fabric.print(f"starting at step {state['step']}")
    while loader.epoch < epochs:
        for images, digits, _ in loader:
            optimizer.zero_grad()
            fabric.backward(F.cross_entropy(net(images), digits))
            optimizer.step()
            state["step"] += 1
            if state["step"] % 20 == 0:
                fabric.save(checkpoint, state)
    fabric.print(f"{state['step']} steps, sum of weights {sum(each.sum() for each in net.parameters()).item()!r}")
    fabric.barrier()  # a process that exits while gloo still holds its tensors aborts


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
