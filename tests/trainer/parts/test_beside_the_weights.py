from functools import partial
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.support.crashes import CRASH_WARNINGS, assert_survives_a_crash
from tests.support.generators import KINDS, Jitter, LazyJitter, Transformed
from tests.support.lab import (
    Crash,
    Data,
    L,
    Net,
    Saver,
    assert_continues,
    assert_resumes,
    ddp,
    interrupted,
    train,
)
from tests.support.matrix import on_call
from tests.support.processes import on_ranks

pytestmark = CRASH_WARNINGS


class Bank(nn.Module):
    """MoCo's queue, which is made on first use if it is lazy."""

    def __init__(self, lazy):
        super().__init__()
        self.register_buffer("queue", None if lazy else torch.zeros(5), persistent=False)
        self.register_buffer("constant", torch.ones(3), persistent=False)
        self.pointer = 0

    def forward(self, loss):
        self.queue = torch.zeros(5) if self.queue is None else self.queue
        if self.training:
            self.queue[self.pointer] = loss.detach()
            self.pointer = (self.pointer + 1) % 5
        return loss / (1 + self.queue @ torch.arange(5.0))


class Banked(Net):
    def __init__(self, lazy=False, **options):
        super().__init__(**options)
        self.bank = Bank(lazy)

    def loss(self, batch):
        loss, indices = super().loss(batch)
        return self.bank(loss), indices


@pytest.mark.parametrize("lazy", [False, True])
def test_a_non_persistent_queue_and_its_pointer_come_back(lazy):
    assert_resumes((11,), model=partial(Banked, lazy))
    saved = torch.load("saved.ckpt", weights_only=True)["lsamplers"]["tensors"]
    assert "bank.queue" in saved and "bank.constant" not in saved


def test_the_queue_is_rewound_after_a_crash():
    assert_survives_a_crash(Banked)


def test_a_buffer_may_be_deleted_while_training():
    def delete(trainer):
        del trainer.lightning_module.bank.constant

    model = partial(Banked, at={"step": on_call(3, delete)})
    assert train(model=model).events == train(model=Banked).events


class CountsSteps(Net):
    steps = 0

    def loss(self, batch):
        self.steps += self.training
        loss, indices = super().loss(batch)
        return loss / (1 + self.steps), indices

    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps"] = self.steps

    def on_load_checkpoint(self, checkpoint):
        self.steps = checkpoint["steps"]


def test_a_number_that_the_module_saves_is_rewound_for_a_replayed_step():
    assert_resumes((1, 10), model=CountsSteps, accumulate_grad_batches=3, max_epochs=2)


class Longest(nn.Module):
    """As transformers' rotary embeddings do, it replaces a number by a tensor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.longest = 0

    def forward(self, x):
        if (length := x.max()) > self.longest:
            self.longest, self.scale = length.detach(), self.scale * 0.9
        return x * self.scale


class Rotary(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.layers.insert(1, Longest())


def test_a_number_that_became_a_tensor_comes_back():
    whole, first = assert_resumes((8, 11, 19), model=Rotary), train(model=Rotary, max_steps=11)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(whole, first, train(model=Rotary, resume="saved.ckpt"))


def test_what_only_the_sanity_check_changed_comes_back():
    class Longer(Data):
        def val_dataloader(self):
            return DataLoader([{"index": 0, "x": 50 * torch.arange(4.0)}] * 4, 4)

    assert_resumes((3,), model=Rotary, data=Longer, max_epochs=1)


def test_a_finished_run_that_trains_on_has_no_second_sanity_check():
    class Counting(Net):
        def on_validation_start(self):
            self.average += 1

    first = train(model=Counting, max_epochs=1)
    first.trainer.save_checkpoint("saved.ckpt")
    assert_continues(train(model=Counting), first, train(model=Counting, resume="saved.ckpt"))


def test_a_pointer_comes_back_beside_objects_that_the_sanity_check_made():
    class Cached(Longest):
        pointer = tables = None

        def forward(self, x):
            self.tables, self.pointer = (
                self.tables or (torch.ones(1), torch.ones(1)),
                (self.pointer or 0) + self.training,
            )
            return x * (1 + self.pointer / 100)

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.layers.insert(1, Cached())

    assert_resumes((3,), model=Model, max_epochs=1)


class Wrapping(torch.optim.Optimizer):
    """As the usual code for sharpness-aware minimisation does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, 0.01, momentum=0.9)
        self.param_groups = self.base.param_groups

    def step(self, closure):
        return self.base.step(closure)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


def test_the_state_of_an_optimizer_inside_another_comes_back():
    class Model(Net):
        def configure_optimizers(self):
            optimizer = Wrapping(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    assert_resumes((3, 11), model=Model)
    Model.on_load_checkpoint = lambda _, checkpoint: checkpoint.update(optimizer_states=[])
    assert not train(model=Model, resume="saved.ckpt", max_steps=11).trainer.optimizers[0].base.state


class Shaking(L.Callback):
    def __init__(self):
        self.jitter = Jitter("python")

    def shake(self, trainer, module, *_):
        module.average += self.jitter()

    on_train_batch_end = on_train_epoch_start = on_train_epoch_end = shake


class Drawing(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.jitters = [make(kind) for make in (Jitter, LazyJitter) for kind in KINDS]

    def configure_callbacks(self):
        return Shaking()

    def loss(self, batch):
        loss, indices = super().loss(batch)
        return loss * sum(jitter() for jitter in self.jitters) / 8, indices


def test_generators_of_modules_and_callbacks_come_back():
    assert_resumes((8, 11), model=Drawing)
    assert_survives_a_crash(Drawing)


@pytest.mark.parametrize(("depth", "layers_before"), [(10, 0), (3, 3500)])
def test_a_generator_comes_back_from_any_layer_of_a_large_model(depth, layers_before):
    class Large(Net):
        def __init__(self, **options):
            super().__init__(**options)
            self.idle = nn.Sequential(*(nn.MaxPool2d((2, 2), (2, 2), (0, 0), (1, 1)) for _ in range(layers_before)))
            self.deep = nn.Identity()
            self.deep.jitter = Jitter()
            for _ in range(depth):
                self.deep = nn.Sequential(self.deep)

        def loss(self, batch):
            loss, indices = super().loss(batch)
            return loss * [*self.deep.modules()][-1].jitter(), indices

    assert_resumes((11,), model=Large)


class Composed(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.pretrained, jitter = L.LightningModule(), Jitter(seed=1)
        self.pretrained.jitter = Jitter()
        self.layers[0].register_forward_hook(lambda layer, inputs, output: output + jitter())

    def loss(self, batch):
        loss, indices = super().loss(batch)
        return loss * self.pretrained.jitter(), indices


def test_generators_of_an_inner_lightning_module_and_of_a_forward_hook_come_back():
    assert_resumes((11,), model=Composed)


class Scripted(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.layers[0] = torch.jit.script(nn.Sequential(self.layers[0], nn.BatchNorm1d(self.layers[0].out_features)))

    def on_load_checkpoint(self, checkpoint):
        pass


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_trains_and_its_buffers_are_rewound():
    assert_resumes((11,), model=Scripted)
    assert_survives_a_crash(Scripted)


def test_generators_of_validation_data_come_back():
    class Validating(Data):
        def val_dataloader(self):
            return DataLoader(Transformed(Jitter(), size=8), 4)

    class Reporting(Net):
        def validation_step(self, batch, batch_idx):
            self.average += batch["x"].sum()

    assert_resumes((11,), data=Validating, model=Reporting)


class Measuring(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.logged, self.listed = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.unregistered = {"best": torchmetrics.MinMetric()}
        self.grouped = torchmetrics.MetricCollection(
            [torchmetrics.classification.BinaryPrecision(), torchmetrics.classification.BinaryRecall()]
        )
        self.reports = {}

    def loss(self, batch):
        loss, indices = super().loss(batch)
        if self.training:
            self.logged(loss.detach())
            self.log("logged", self.logged, on_step=False, on_epoch=True)
            self.listed.update(batch["index"].float())
            self.unregistered["best"].update(loss.detach())  # never reset
            self.grouped.update(batch["x"][:, 0] > 0, batch["index"] % 2)
        return loss, indices

    def on_train_epoch_end(self):
        found = {"listed": self.listed.compute(), "best": self.unregistered["best"].compute()}
        found |= {**self.grouped.compute()}
        found |= {name: self.trainer.callback_metrics[name] for name in ("logged", "train_loss_epoch")}
        self.reports[self.current_epoch] = {name: value.tolist() for name, value in found.items()}
        self.listed.reset()
        self.grouped.reset()


def reports_after(after, options=dict):
    interrupted(after, model=Measuring, **options())
    return train(model=Measuring, resume="saved.ckpt", **options()).model.reports


def test_torchmetrics_objects_cover_the_whole_epoch():
    whole, rest = assert_survives_a_crash(Measuring)
    later = {epoch: whole.model.reports[epoch] for epoch in (1, 2)}
    assert rest.model.reports == reports_after(11) == reports_after(16) == later


def test_a_metric_that_is_reset_between_two_fits_stays_reset():
    first = train(model=Measuring, max_epochs=1)
    first.model.unregistered["best"].reset()
    first.trainer.fit_loop.max_epochs = 2
    first.trainer.fit(first.model, first.data)
    assert first.model.unregistered["best"].update_count == 8


def on_two_ranks():
    whole = train(model=Measuring, max_epochs=2, **ddp()).model.reports
    assert reports_after(6, partial(ddp, max_epochs=2)) == {1: whole[1]}

    if not torch.distributed.get_rank():
        Path("saved.ckpt").rename("metrics.ckpt")

    def setup():
        strategy = L.strategies.DDPStrategy(broadcast_buffers=False)
        return {"model": Banked, "max_epochs": 2, **ddp(strategy=strategy)}

    uninterrupted, first = train(**setup()), train(callbacks=[Saver(6)], raises=Crash, **setup())
    rest = train(resume="saved.ckpt", **setup())
    assert_continues(uninterrupted, first, rest)
    return rest.model.bank.queue.tolist()


def test_each_rank_gets_its_own_metrics_and_buffers_back():
    first, second = on_ranks(2, on_two_ranks)
    assert first != second
    on_one_rank = train(model=Measuring, resume="metrics.ckpt", max_epochs=2)
    assert sorted(on_one_rank.model.reports[1]["listed"]) == list(range(30))


def test_64_bit_weights_are_not_rounded():
    whole = assert_resumes((3,), precision="64-true", max_epochs=1)
    assert whole.model.layers[0].weight.dtype == torch.float64


class Pool(Data):
    pool = frozenset()

    def state_dict(self):
        return {"pool": set(self.pool)}

    def load_state_dict(self, state):
        self.pool = frozenset(state["pool"])


def test_a_set_in_the_datamodules_state_counts_each_hook_once():
    def add(trainer):
        trainer.datamodule.pool |= {len(trainer.datamodule.pool)}

    setup = {"data": Pool, "model": partial(Net, at={"epoch_start": add})}
    interrupted(11, **setup)
    assert train(resume="saved.ckpt", **setup).data.pool == {0, 1, 2}


def test_the_progress_bars_rate_counts_only_this_processes_batches():
    shown = []

    class Bar(L.callbacks.TQDMProgressBar):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)
            bar = self.train_progress_bar
            shown.append((bar.n, bar.n - bar.initial))

    interrupted(6)
    train(resume="saved.ckpt", callbacks=[Bar()], enable_progress_bar=True, max_epochs=2)
    assert shown[:4] == [(7, 1), (8, 2), (1, 1), (2, 2)]
