"""Datasets, sizes, batch sizes and weights that change while the Trainer runs."""

from functools import partial

import numpy as np
import pytest
from torch.utils.data import DataLoader, WeightedRandomSampler

import lsamplers as ls
from tests.support.lab import (
    Chosen,
    Crash,
    Data,
    L,
    Net,
    Noisy,
    Saver,
    assert_continues,
    assert_resumes,
    shuffled,
    train,
)
from tests.support.matrix import CrashAfterSaving, Growing

SIZES = [100, 150, 60, 60]
AROUND_THE_CHANGE = (4, 10, 11, 25, 27)

pytestmark = pytest.mark.filterwarnings("ignore:.*waits for the next epoch")  # these resize in the last epoch too


def loaders(**options):
    return lambda module: shuffled(module.dataset, module.batch_size, **options)


def set_size(trainer, size):
    trainer.datamodule.dataset.size = size


def replace_dataset(trainer, size):
    trainer.datamodule.dataset = Noisy(size)


def reset_module(trainer, size):
    trainer.datamodule.reset(size)


def reset_sampler(trainer, size):
    trainer.datamodule.samplers["train"].reset(size)


def changing(hook, change, values=SIZES):
    """From on_train_epoch_start for this epoch, from anywhere else for the next."""

    def act(trainer):
        if hook != "batch_end" or trainer.fit_loop.batch_idx == 3:
            change(trainer, values[trainer.current_epoch + (hook != "epoch_start")])

    return partial(Net, at={hook: act})


def check_epochs(outcome, sizes=SIZES[:3]):
    assert [sorted(outcome.epoch(epoch)) for epoch in range(3)] == [list(range(size)) for size in sizes]
    assert [done for _, done in outcome.model.validated] == np.cumsum([size // 10 for size in sizes]).tolist()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize(
    ("hook", "change"), [("epoch_end", set_size), ("epoch_start", set_size), ("epoch_end", replace_dataset)]
)
def test_a_dataset_that_grows_or_shrinks_is_noticed(hook, change, options):
    setup = {"data": partial(Growing, loaders(**options), 100, batch_size=10), "model": changing(hook, change)}
    check_epochs(assert_resumes((11,) if options else AROUND_THE_CHANGE, **setup))


def test_size_that_follows_the_epoch_needs_no_saved_state():
    check_epochs(
        assert_resumes(
            AROUND_THE_CHANGE,
            data=partial(Data, loaders(), 100, batch_size=10),
            model=changing("epoch_start", set_size),
        )
    )


def test_growth_inside_an_epoch_counts_from_the_next():
    setup = {
        "data": partial(Growing, loaders(), 100, batch_size=10),
        "model": changing("batch_end", set_size, [100, 120, 150, 150]),
    }
    check_epochs(assert_resumes((4, 10, 15), **setup), [100, 120, 150])


@pytest.mark.parametrize("reload", [0, 1])
@pytest.mark.parametrize("hook", ["epoch_start", "batch_end", "epoch_end"])
@pytest.mark.parametrize("change", [reset_module, reset_sampler])
def test_reset_makes_a_curriculum(change, hook, reload):
    setup = {
        "data": partial(Data, loaders(), 150, batch_size=10),
        "model": changing(hook, change, [150, 100, 60, 60]),
        "reload_dataloaders_every_n_epochs": reload,
    }
    whole = assert_resumes((3, 4, 15, 17), **setup)
    check_epochs(whole, [150, 100, 60])
    first = train(callbacks=[CrashAfterSaving(save_on_train_epoch_end=True)], raises=Crash, **setup)
    assert_continues(whole, first, train(resume="saved.ckpt", **setup))


def test_reset_before_fit_applies_to_the_first_epoch():
    def early():
        module = Data()
        module.reset(10)
        return module

    assert sorted(assert_resumes((2, 4), data=early).epoch(0)) == list(range(10))


def set_on_module(trainer, size):
    trainer.datamodule.batch_size = size


def set_on_loader(trainer, size):
    trainer.train_dataloader.batch_size = size


@pytest.mark.parametrize("hook", ["epoch_start", "batch_end", "epoch_end"])
@pytest.mark.parametrize("change", [set_on_module, set_on_loader])
def test_a_new_batch_size_works_like_a_new_size(change, hook):
    whole = assert_resumes(
        (3, 4, 6, 8), data=partial(Data, loaders(), 60, batch_size=10), model=changing(hook, change, [10, 15, 10, 10])
    )
    assert [len(batch) for _, batch in whole.model.seen] == [10] * 6 + [15] * 4 + [10] * 6
    assert [done for _, done in whole.model.validated] == [6, 10, 16]


def test_progress_bar_and_fractional_validation_follow_the_length():
    bar, totals = L.callbacks.TQDMProgressBar(), []
    watch = L.callbacks.LambdaCallback(on_train_batch_end=lambda *_: totals.append(bar.train_progress_bar.total))
    setup = partial(Data, loaders(), 100, batch_size=10), changing("epoch_start", set_size, [100, 140, 60])
    outcome = train(*setup, callbacks=[bar, watch], enable_progress_bar=True, val_check_interval=0.5)
    assert totals == [10] * 10 + [14] * 14 + [6] * 6
    assert [done for _, done in outcome.model.validated] == [5, 10, 17, 24, 27, 30]


def mined_weights(trainer):
    return (trainer.lightning_module.layers[0].weight.detach().flatten()[:30] * 1000).sin().abs().double()


@pytest.mark.parametrize("hook", ["epoch_start", "epoch_end"])
@pytest.mark.parametrize("ours", [True, False])
def test_weights_mined_from_the_model_resume(ours, hook):
    def loader(module):
        module.mined = ls.WeightedSampler(np.ones(30)) if ours else WeightedRandomSampler(np.ones(30), 30)
        return DataLoader(module.dataset, 4, sampler=module.mined)

    def mine(trainer):
        sampler, weights = trainer.datamodule.mined, mined_weights(trainer)
        sampler.reset(weights=weights) if ours else setattr(sampler, "weights", weights)

    whole = assert_resumes((3, 8, 11), data=partial(Data, loader), model=partial(Net, at={hook: mine}))
    assert whole.epoch(1) != train(partial(Data, loader)).epoch(1)


def test_labels_that_grow_with_the_dataset_resume_with_the_old_constructor_arrays():
    def grow(trainer):
        set_size(trainer, trainer.datamodule.dataset.size + 5)
        trainer.datamodule.reset(labels=trainer.datamodule.dataset.targets)

    def loader(module):
        return DataLoader(module.dataset, 4, sampler=ls.MPerClassSampler(np.arange(30) % 5, 2))

    assert set(
        assert_resumes(data=partial(Growing, loader), model=partial(Net, at={"epoch_end": grow})).epoch(2)
    ) == set(range(40))


def test_another_size_inside_an_epoch_is_a_mismatch_that_restart_gets_over():
    train(callbacks=[Saver(11)], raises=Crash)
    with pytest.raises(ls.StateMismatchError, match=r"30 samples.*40.*restart"):
        train(partial(Data, size=40), resume="saved.ckpt")
    with pytest.warns(UserWarning, match="fresh pass"):
        rest = train(partial(Data, size=40, on_mismatch="restart"), resume="saved.ckpt")
    assert sorted(rest.epoch(1)) == sorted(rest.epoch(2)) == list(range(40)) and rest.trainer.global_step == 31


@pytest.mark.parametrize(("done", "batch_size"), [(1, 32), (3, 5), (7, 50), (13, 3), (12, 7)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_another_batch_size_sees_the_rest_and_validates_at_the_end(done, batch_size, drop_last):
    first = train(partial(Data, loaders(drop_last=drop_last), 104, batch_size=8), callbacks=[Saver(done)], raises=Crash)
    rest = train(
        partial(Data, loaders(drop_last=drop_last), 104, batch_size=batch_size), resume="saved.ckpt", max_epochs=2
    )
    seen, dropped = first.epoch(0) + rest.epoch(0), (104 - 8 * done) % batch_size if drop_last else 0
    assert len(set(seen)) == len(seen) == 104 - dropped
    assert [epoch for epoch, _ in rest.model.validated] == [0, 1] and rest.model.validated[1][1] == len(rest.model.seen)


def test_reloaded_loaders_see_the_epoch_of_their_last_reload():
    epochs = []
    setup = {
        "data": partial(Data, lambda m: epochs.append(m.trainer.current_epoch) or shuffled(m.dataset)),
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 5,
    }
    train(callbacks=[Saver(27)], raises=Crash, **setup), train(resume="saved.ckpt", **setup)
    assert epochs == [0, 2, 2, 4]


class HomeMadeSplit(Data):
    def setup(self, stage):
        self.dataset = Chosen(np.random.permutation(40)[:20])  # the resumed process has another seed


class SavedSplit(HomeMadeSplit):
    def state_dict(self):
        return {"indices": self.dataset.indices.tolist()}

    def load_state_dict(self, state):
        self.dataset.indices = np.array(state["indices"])


@pytest.mark.parametrize("stop", [{"max_steps": 3}, {"max_epochs": 1}])
def test_a_home_made_split_that_comes_out_differently_is_a_mismatch(stop):
    train(HomeMadeSplit, **stop).trainer.save_checkpoint("saved.ckpt")
    with pytest.raises(ls.StateMismatchError, match="other indices of its own"):
        train(HomeMadeSplit, resume="saved.ckpt")
    with pytest.warns(UserWarning, match="fresh pass"):
        train(partial(HomeMadeSplit, on_mismatch="restart"), resume="saved.ckpt").trainer.save_checkpoint("later.ckpt")
    with pytest.raises(ls.StateMismatchError, match="other indices of its own"):
        train(HomeMadeSplit, resume="later.ckpt", seed=1, max_epochs=4)


def test_a_home_made_split_that_the_datamodule_saves_resumes():
    assert_resumes(data=SavedSplit)


def test_a_home_made_subset_may_be_drawn_anew_for_each_epoch():
    def redraw(trainer):
        trainer.datamodule.dataset.indices = np.arange(20) + trainer.current_epoch

    setup = {"data": lambda: Data(dataset=Chosen(np.arange(20))), "model": partial(Net, at={"epoch_start": redraw})}
    whole = assert_resumes(after=(3, 5, 8), **setup)
    train(max_epochs=2, **setup).trainer.save_checkpoint("between.ckpt")
    assert train(resume="between.ckpt", **setup).epoch(2) == whole.epoch(2)
