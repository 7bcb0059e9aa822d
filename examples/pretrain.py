"""Pretrain a tiny GPT on token files in an annealed mixture. Kill it, and start it again on any number of ranks.

python examples/pretrain.py --devices 2
python examples/pretrain.py --devices 4 batch_size=8 "sampler.schedule.9000=[0, 1, 1]"
"""

import argparse
import inspect
import os
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, Dataset

import lsamplers

CONTEXT, VOCABULARY = 32, 256
STAND_INS = {
    "prose": lambda: "".join(topics.values()),
    "code": lambda: inspect.getsource(argparse),
    "sums": lambda: "".join(f"{a}+{b}={a + b} " for a in range(100) for b in range(100)),
}


class TokenFile(Dataset[torch.Tensor]):
    """A file of 16-bit tokens, as windows that are one token longer than the context."""

    def __init__(self, path: Path) -> None:
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // CONTEXT

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.tokens[index * CONTEXT : (index + 1) * CONTEXT + 1].astype(np.int64))


def corpus(folder: Path, name: str) -> TokenFile:
    """`name`.bin. If it is missing, it is made from the bytes of text that comes with Python."""
    path = folder / f"{name}.bin"
    if not path.exists() and name in STAND_INS:
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")  # so that no other rank reads half a file
        np.frombuffer(STAND_INS[name]().encode(), np.uint8).astype(np.uint16).tofile(draft)
        draft.replace(path)
    return TokenFile(path)


class GPT(L.LightningModule):
    def __init__(self, width: int = 32, layers: int = 2) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(batch[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, self.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        loss = F.cross_entropy(self.head(hidden).transpose(1, 2), batch[:, 1:])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.003)


def main(model_class: type[GPT] = GPT, arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--tokens", type=Path, default=Path("runs/tokens"), help="a folder with NAME.bin for each name")
    parser.add_argument("--out", type=Path, default=Path("runs/pretrain"), help="the checkpoint folder")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    options = parser.parse_intermixed_args(arguments)

    L.seed_everything(0)
    try:
        names = lsamplers.sampler_from_config(options.config, options.overrides).names
        train = ConcatDataset([corpus(options.tokens, name) for name in names])
        data = lsamplers.ResumableDataModule.from_config(options.config, train=train, overrides=options.overrides)
    except (lsamplers.ConfigError, FileNotFoundError) as error:
        parser.exit(2, f"{error}\n")
    checkpoints = L.pytorch.callbacks.ModelCheckpoint(
        options.out, every_n_train_steps=options.save_every, save_last=True, save_top_k=0
    )
    last = options.out / "last.ckpt"
    trainer = L.Trainer(max_epochs=1, devices=options.devices, callbacks=[checkpoints], logger=False)
    trainer.fit(model_class(), datamodule=data, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
