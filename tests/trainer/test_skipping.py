from functools import partial

import pytest

from tests.support.lab import Net, assert_resumes, interrupted, train, with_loader
from tests.support.loaders import LOADERS


def skips(n, *steps):
    return lambda trainer: trainer.train_dataloader.skip(n) if not steps or trainer.global_step in steps else None


@pytest.mark.parametrize("loader", ["resumable", "stream_with_length", "stream"])
@pytest.mark.parametrize("n", [1, 2])
def test_skip_keeps_the_schedule_and_survives_checkpoints(loader, n):
    data, last = with_loader(LOADERS[loader]), 16 - 2 * n
    model = partial(Net, at={"batch_end": skips(n, 2, last)})
    whole, plain = assert_resumes((2, 3, last), data=data, model=model), train(data)
    kept = [*range(2), *range(2 + n, 16 - n), *range(16, 24)]
    assert whole.model.seen == [plain.model.seen[at] for at in kept]
    assert [event.batch for event in whole.events if event.kind == "training"] == [at % 8 for at in kept]
    assert [epoch for epoch, _ in whole.model.validated] == [0, 1, 2]


@pytest.mark.parametrize("loader", ["resumable", "stream"])
def test_skip_at_the_start_of_an_epoch_counts_once(loader):
    model = partial(Net, at={"epoch_start": skips(2)})
    assert len(assert_resumes((1, 5, 6, 8), data=with_loader(LOADERS[loader]), model=model).model.seen) == 18


def test_skip_that_is_new_in_the_resumed_run_counts_once_too():
    model = partial(Net, at={"epoch_start": skips(2)})
    interrupted(2)
    second = interrupted(1, model=model, resume="saved.ckpt")
    rest = train(model=model, resume="saved.ckpt", max_epochs=1)
    assert second.model.seen + rest.model.seen == train().model.seen[4:8]


def test_one_loader_cannot_skip_alone_beside_a_stream_that_is_read_ahead():
    model = partial(Net, at={"batch_end": lambda trainer: trainer.train_dataloader[0].skip(1)})
    with pytest.raises(ValueError, match="same number on every loader"):
        train(with_loader(LOADERS["stream_beside_indices"]), model)
