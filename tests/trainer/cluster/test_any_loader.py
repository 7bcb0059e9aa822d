"""Loaders that are read as they are, on two ranks."""

import warnings
from functools import partial

from tests.support.lab import Crash, Saver, assert_continues, ddp, train, with_loader
from tests.support.loaders import UNADOPTED, stateful
from tests.support.processes import on_ranks


def resume_each():
    warnings.filterwarnings("error", "This resume is not exact")
    lengths = []
    for make in (*map(UNADOPTED.get, ("iterable", "wrapper", "stateful")), partial(stateful, shuffle=False)):
        setup = with_loader(make)
        whole = train(setup, max_epochs=2, **ddp())
        for after in (len(whole.model.seen) // 2, len(whole.model.seen) - 2):
            first = train(setup, callbacks=[Saver(after)], raises=Crash, max_epochs=2, **ddp())
            assert_continues(whole, first, train(setup, resume="saved.ckpt", max_epochs=2, **ddp()))
        lengths.append(len(whole.model.seen))
    return lengths


def test_they_resume_on_an_epochs_last_batch_and_in_the_next():
    assert on_ranks(2, resume_each) == [[16, 16, 8, 8]] * 2  # Lightning shards only the DataLoader
