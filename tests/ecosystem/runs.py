"""Training on batches of any kind, and comparing a run with its resumes."""

import logging
from pathlib import Path

import torch

from lsamplers import ExactResume
from lsamplers.core.contents import content_digest
from tests.support.lab import QUIET, L


def numbers_in(batch):
    """Libraries' containers also hold histories and caches, which a model does not see."""
    if isinstance(batch, torch.Tensor):
        return [batch.as_subclass(torch.Tensor).flatten().tolist()]
    parts = batch.to_dict() if hasattr(batch, "to_dict") else batch
    parts = parts.values() if hasattr(parts, "keys") else parts if isinstance(parts, list | tuple) else ()
    return [numbers for part in parts for numbers in numbers_in(part)]


class Model(L.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.build, self.weight, self.seen = build, torch.nn.Parameter(torch.ones(8)), []

    def train_dataloader(self):
        return self.build()

    def transfer_batch_to_device(self, batch, *_):
        return batch

    def training_step(self, batch):
        self.seen.append((self.current_epoch, numbers := numbers_in(batch)))
        assert numbers
        return torch.dropout(self.weight, 0.5, True).sum() * int(content_digest(numbers)[:2], 16)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


class Saver(L.callbacks.Checkpoint):
    """Inside each epoch, on its first and last batch, and at its end. It lists them with the batches before each."""

    def __init__(self):
        self.saved = {}

    def save(self, trainer, name):
        trainer.save_checkpoint(path := f"{name}-{trainer.current_epoch}.ckpt")
        self.saved[path] = len(trainer.lightning_module.seen)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.is_last_batch or index in (0, 2):
            self.save(trainer, "last" if trainer.is_last_batch else f"batch{index}")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "end")


def fit(build, resume=None, callbacks=(), model=Model, **options):
    L.seed_everything(int(bool(resume)), verbose=False)
    trainer = L.Trainer(callbacks=[ExactResume(), *callbacks], **QUIET | {"max_epochs": 3} | options)
    trainer.fit(model := model(build), ckpt_path=resume)
    return model


class Lines(logging.Handler):
    def emit(self, record):
        Path("log").write_text(record.getMessage())


def assert_resumes_everywhere(build, options=dict, model=Model):
    """Returns the whole run's batches."""
    logger, saver = logging.getLogger("lightning.pytorch.lsamplers"), Saver()
    logger.setLevel(logging.INFO), logger.addHandler(Lines())
    whole = fit(build, callbacks=[saver], model=model, **options())
    for path in ("last-0.ckpt", "end-0.ckpt", "batch0-1.ckpt", "end-1.ckpt", "batch2-0.ckpt", "batch2-1.ckpt"):
        if path in saver.saved or not path.startswith("batch2"):
            rest = fit(build, path, enable_checkpointing=False, model=model, **options())
            assert rest.seen == whole.seen[saver.saved[path] :], path
            assert torch.equal(rest.weight, whole.weight), path
    return whole.seen
