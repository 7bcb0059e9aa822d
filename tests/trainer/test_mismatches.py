import pytest
from torch.utils import data

from lsamplers import ResumableLoader, StateMismatchError
from tests.support.lab import ALL, Data, L, Noisy, Plain, assert_continues, interrupted, shuffled, train, with_loader


def test_split_that_comes_out_differently_is_a_mismatch():
    setup = with_loader(lambda d: shuffled(data.random_split(d, [24, 6])[0]))
    interrupted(data=setup)
    with pytest.raises(StateMismatchError, match=r"'train'.*random_split"):
        train(setup, resume="saved.ckpt")


def test_other_loader_names_are_a_mismatch():
    interrupted()
    with pytest.raises(StateMismatchError, match=r"\['train'\].*\['a'\]"):
        train(with_loader(lambda d: {"a": shuffled(d)}), resume="saved.ckpt")


def test_checkpoint_from_before_the_mixin_resumes_with_a_warning_only_inside_an_epoch(recwarn):
    interrupted(data=Plain)
    with pytest.warns(UserWarning, match="without lsamplers"):
        rest = train(resume="saved.ckpt")
    assert rest.trainer.global_step == 24 and sorted(rest.epoch(1)) == ALL
    train(Plain, max_epochs=1).trainer.save_checkpoint("ended.ckpt")
    assert len(train(resume="ended.ckpt").model.seen) == 16
    assert not [each for each in recwarn if "without lsamplers" in str(each.message)]


def test_state_loads_into_loaders_that_already_exist():
    class RestoresLate(L.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = True

        def setup(self, trainer):
            super().setup(trainer)
            assert trainer.estimated_stepping_batches == 24
            assert trainer.datamodule.train_dataloader().batch_sampler.batch_size == 4  # as DeepSpeed asks

    def setup():
        loader = ResumableLoader(Noisy(30), 4, shuffle=True)
        return Data(lambda _: loader)

    first = interrupted(11, data=setup, strategy=RestoresLate())
    assert_continues(train(setup), first, train(setup, resume="saved.ckpt", strategy=RestoresLate()))
