from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import lsamplers as ls
from lsamplers.trainer.parts.model.buffers import Buffers
from tests.support.lab import Crash, L, Net, assert_continues, assert_resumes, train, with_loader
from tests.support.matrix import crash, on_call, plateau


def test_a_sweep_of_global_seeds_varies_dropout_even_with_a_fixed_sampler_seed():
    def draws(seed):
        drawn = []
        setup = with_loader(lambda d: DataLoader(d, 4, sampler=ls.RandomSampler(seed=5)))
        outcome = train(setup, partial(Net, at={"step": lambda _: drawn.append(torch.rand(1).item())}), seed=seed)
        return outcome.epoch(0), drawn

    (order_0, drawn_0), (order_1, drawn_1) = draws(0), draws(1)
    assert order_0 == order_1 and len({*drawn_0, *drawn_1}) == 48


def test_large_buffers_are_rewound_if_they_change_and_not_copied_if_they_do_not():
    copies = set()

    class Large(Net):
        def __init__(self, **options):
            super().__init__(**options)
            self.register_buffer("constant", torch.ones(100_000))
            self.register_buffer("codebook", torch.ones(100_000))

        def loss(self, batch):
            if self.training:
                self.codebook.data.add_(1)
                copies.add(self.trainer.callbacks[0]._run.tracker.part(Buffers)._large["constant"]._kept)
            return super().loss(batch)

    whole = train(model=Large)
    assert copies == {None}
    first = train(
        model=partial(Large, at={"step": on_call(12, crash)}),
        callbacks=[L.callbacks.OnExceptionCheckpoint(".", "saved")],
        raises=Crash,
    )
    assert len(copies - {None}) == 1, "one copy for the whole run, where a checkpoint can be expected"
    assert "constant" not in torch.load("saved.ckpt", weights_only=True)["lsamplers"]["tensors"]
    assert_continues(whole, first, train(model=Large, resume="saved.ckpt"))


def test_parameters_changed_by_epoch_hooks_are_changed_once():
    def shrink(trainer):
        trainer.lightning_module.layers[0].weight.data.mul_(0.9)

    model = partial(Net, at={"epoch_start": shrink, "epoch_end": shrink})
    whole, first = assert_resumes(model=model), train(model=model, max_steps=11)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(whole, first, train(model=model, resume="saved.ckpt"))


class Cooling(Net):
    heat = 1.0

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.heat *= 0.5
        for state in self.trainer.optimizers[0].state.values():
            state["momentum_buffer"].zero_()

    def loss(self, batch):
        loss, indices = super().loss(batch)
        return loss * self.heat, indices

    def on_train_epoch_end(self):
        self.heat *= 1.5

    def on_save_checkpoint(self, checkpoint):
        checkpoint["heat"] = self.heat

    def on_load_checkpoint(self, checkpoint):
        self.heat = checkpoint.pop("heat")


def test_what_epoch_hooks_do_to_saved_attributes_and_the_optimizer_counts_once():
    whole, first = assert_resumes(model=Cooling), train(model=Cooling, max_steps=11)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(whole, first, train(model=Cooling, resume="saved.ckpt"))


@pytest.mark.parametrize("kind", ["MeanMetric", "CatMetric"])
def test_plateau_on_a_torchmetrics_object_resumes(kind):
    import torchmetrics

    class Measuring(Net):
        def __init__(self):
            super().__init__(lambda *given: {"scheduler": plateau(*given), "monitor": "measured"})
            base = getattr(torchmetrics, kind)
            self.metric = type("Mean", (base,), {"compute": lambda metric: base.compute(metric).mean()})()

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.metric.update(loss.detach())
            self.log("measured", self.metric, on_step=False, on_epoch=True)
            return loss

    assert_resumes((3, 8), model=Measuring)


def test_fine_tuning_resumes_with_its_layers_unfrozen():
    class Thawing(L.callbacks.BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.layers[:3], train_bn=False)

        def finetune_function(self, model, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(model.layers[:3], optimizer)

    class Tuned(Net):
        def configure_callbacks(self):
            return Thawing()

        def configure_optimizers(self):
            return torch.optim.SGD(self.layers[-1].parameters(), 0.01, momentum=0.9)

    assert_resumes((3, 11, 19), model=Tuned)
