"""Packs through transformers' flattening collator, into a model that keeps their documents apart."""

import numpy as np
import pytest
import torch

import lsamplers as ls
from tests.support.lab import QUIET, Crash, L, Saver

transformers = pytest.importorskip("transformers")

LENGTHS = np.random.RandomState(0).randint(2, 30, 60).tolist()
ROWS = [{"input_ids": [number] * length, "length": length} for number, length in enumerate(LENGTHS)]


class Llama(L.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=len(ROWS), attention_dropout=0.1, use_cache=False, **sizes)
        self.net, self.packs = transformers.LlamaForCausalLM(config), []

    def training_step(self, batch):
        self.packs.append((batch["input_ids"][0].tolist(), batch["position_ids"][0].tolist()))
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def fit(model, resume=None, callbacks=()):
    data = ls.ResumableDataModule.from_config(
        {"sampler": {"type": "packing", "lengths": "length", "max_tokens": 64}},
        train=ROWS,
        collate_fn=transformers.DataCollatorWithFlattening(),
    )
    trainer = L.Trainer(max_epochs=2, callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **QUIET)
    trainer.fit(model, datamodule=data, ckpt_path=resume)
    return model


def seeded(seed):
    L.seed_everything(seed, verbose=False)
    return Llama()


def test_flattened_packs_hold_whole_documents_and_resume_exactly():
    whole = fit(seeded(0))
    documents = []
    for tokens, places in whole.packs[: len(whole.packs) // 2]:
        assert len(tokens) <= 64
        documents += [part.tolist() for part in np.split(tokens, np.flatnonzero(np.array(places) == 0)[1:])]
    assert sorted(documents) == [row["input_ids"] for row in ROWS]
    with pytest.raises(Crash):
        fit(seeded(0), callbacks=[Saver(5)])
    resumed = fit(seeded(1), "saved.ckpt")
    assert resumed.packs == whole.packs[5:]
    assert all(map(torch.equal, resumed.parameters(), whole.parameters()))
