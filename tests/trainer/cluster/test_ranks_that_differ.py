"""What differs between the ranks of a DDP run comes back on each, or the resume says that it has not."""

import os
import time
import warnings
from collections import defaultdict, deque
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.lab import Crash, Data, L, Net, Noisy, Saver, Unlogged, assert_continues, ddp, train
from tests.support.matrix import CrashAfterSaving, crash, on_call
from tests.support.processes import Job, on_ranks, terminate


def resumed(saver, setup):
    """The whole run, the resumed one, and that one's warnings. `setup` makes the options, which hold state."""
    whole = train(**ddp(**setup()))
    options = ddp(**setup())
    first = train(callbacks=[*options.pop("callbacks", []), saver], raises=Crash, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rest = train(resume="saved.ckpt", **ddp(**setup()))
    return whole, first, rest, [str(each.message) for each in caught if "not exact" in str(each.message)]


def assert_exact(saver, setup):
    whole, first, rest, said = resumed(saver, setup)
    assert_continues(whole, first, rest)
    assert said == [] and all(map(torch.equal, whole.model.buffers(), rest.model.buffers()))
    return whole, rest


class Watching(Unlogged):
    """Its score is not synced. It keeps improving on rank 0, and on rank 1 only once."""

    def validation_step(self, batch, batch_idx):
        score = [100.0 - self.current_epoch, 1.0][self.global_rank]
        L.LightningModule.log(self, "score", score, batch_size=1)


def plateau(patience):
    def scheduler(optimizer, _):
        return {
            "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience),
            "monitor": "score",
        }

    return lambda: {"model": partial(Watching, scheduler), "max_epochs": 5}


class Observer(nn.Module):
    """It goes on observing during a validation, as fake quantization does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.ones(()))

    def forward(self, x):
        self.largest.lerp_(x.detach().abs().max(), 0.5)
        return x / self.largest.clone()


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(13, 8))
        self.at = 0

    def forward(self, x):
        for row in x.detach()[: 1 + dist.get_rank()] if self.training else ():
            self.rows[self.at], self.at = row, (self.at + 1) % 13
        return x + self.rows.mean(0)


def with_layer(kind):
    def model():
        net = Net()
        net.layers.insert(1, kind())
        return net

    return model


class LogsOnSome(Unlogged):
    def __init__(self, **logging):
        super().__init__()
        self.logging, self.means = logging, []

    def on_train_batch_end(self, outputs, *_):
        if self.global_rank == 0:
            L.LightningModule.log(self, "own", outputs["loss"], on_epoch=True, sync_dist=True, **self.logging)

    def on_train_epoch_end(self):
        self.means.append(self.trainer.callback_metrics.get("own_epoch"))


class Talkative(L.Callback):
    """Its state differs by rank, and both saving and loading it take every rank."""

    def __init__(self):
        self.total = (0,)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.total = (self.total[0] + int(batch["index"].sum()),)

    def state_dict(self):
        dist.barrier()
        return {"total": self.total}

    def load_state_dict(self, state):
        dist.barrier()
        self.total = state["total"]


def exact_cases():
    whole, rest = assert_exact(Saver(3), lambda: {"callbacks": [Talkative()]})
    assert whole.trainer.callbacks[2].total == rest.trainer.callbacks[2].total
    unpicklable = type("Counts", (L.Callback,), {"state_dict": lambda _: {"counts": defaultdict(lambda: 0)}})
    train(callbacks=[unpicklable()], max_steps=1, **ddp())

    def stopping():
        return {"model": Watching, "callbacks": [L.callbacks.EarlyStopping("score", patience=3)], "max_epochs": 8}

    assert assert_exact(Saver(10), stopping)[1].trainer.current_epoch == 4
    assert_exact(Saver(6), plateau(2))
    assert_exact(CrashAfterSaving(3, save_on_train_epoch_end=True), plateau(1))
    for saver in (Saver(5), CrashAfterSaving(1, save_on_train_epoch_end=True)):
        assert_exact(saver, lambda: {"model": with_layer(Observer)})
    unshared = partial(L.strategies.DDPStrategy, broadcast_buffers=False)
    assert_exact(Saver(3), lambda: {"model": with_layer(Queue), "strategy": unshared()})
    for logging in ({"rank_zero_only": True}, {"sync_dist_group": dist.new_group([0])}):
        model = partial(LogsOnSome, batch_size=1, **logging)
        whole, rest = assert_exact(Saver(4), lambda: {"model": model, "limit_val_batches": 0})  # noqa: B023
        assert whole.model.means == rest.model.means


def test_each_ranks_counts_buffers_cursors_and_logged_means_come_back():
    on_ranks(2, exact_cases)


class Compressing(Net):
    def on_train_start(self):
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        self.trainer.strategy.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


class Bank(L.Callback):
    def __init__(self):
        self.rows = torch.zeros(5000)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.rows[batch["index"]] += 1

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


class Recent(Bank):
    def __init__(self):
        self.rows = deque(maxlen=5)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.rows.append(int(batch["index"].sum()))


def loud_cases():
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    callbacks = [lambda kind=kind: {"callbacks": [kind()]} for kind in (Bank, Recent)]
    setups = plateau(0), lambda: {"model": Compressing}, *callbacks
    return [resumed(Saver(11), setup)[-1] for setup in setups]


def test_weights_that_drifted_apart_a_comm_hooks_state_and_large_own_states_warn_once():
    first, second = on_ranks(2, loud_cases)
    assert second == [[]] * 4
    for (message,), cause in zip(first, ("drifted apart", "PowerSGD", "callback Bank", "callback Recent"), strict=True):
        assert cause in message


class ValidatesOnRankZero(Data):
    def __init__(self):
        super().__init__(lambda data: DataLoader(data.dataset, 4, sampler=DistributedSampler(data.dataset)))
        self.allow_zero_length_dataloader_with_multiple_devices = True

    def val_dataloader(self):
        return DataLoader(Noisy(24 if dist.get_rank() == 0 else 0), 4)


def uneven_validation():
    def setup(**options):
        strategy = L.strategies.DDPStrategy(broadcast_buffers=False)  # or plain Lightning would wait for rank 1 too
        return {
            "data": ValidatesOnRankZero,
            "model": Unlogged,
            "use_distributed_sampler": False,
            "strategy": strategy,
        } | options

    whole = assert_exact(Saver(5), setup)[0]
    signalled = partial(Unlogged, at={"validation": on_call(3, partial(terminate, 0))})
    saver = L.callbacks.OnExceptionCheckpoint(".", "signalled")
    first = train(callbacks=[saver], raises=SystemExit, **ddp(**setup(model=signalled)))
    assert_continues(whole, first, train(resume=saver.ckpt_path, **ddp(**setup())))
    return len(whole.model.validated), len(first.model.validated)


def test_a_rank_without_validation_data_waits_for_the_others_and_heeds_their_signal():
    assert on_ranks(2, uneven_validation) == [(3, 0), (0, 0)]


class Zero(Unlogged):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam)


def fails_alone(rank):
    moments = []

    def fail(trainer):
        moments.append(time.perf_counter())
        return trainer.global_rank == rank and crash(trainer)

    model = partial(Zero, at={"batch_start": on_call(3, fail)})
    outcome = train(model=model, callbacks=[L.callbacks.OnExceptionCheckpoint(".", "saved")], raises=Exception, **ddp())
    return type(outcome.error), time.perf_counter() - moments[0]


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_rank_that_fails_alone_does_not_wait_for_a_sharded_optimizers_state(rank):
    errors, seconds = zip(*Job(2, fails_alone, rank).wait(40), strict=True)
    assert errors[rank] is Crash and max(seconds) < 10 and not Path("saved.ckpt").exists()
