"""The loops that people write under Fabric, with `setup_loader` in place of `setup_dataloaders`."""

import warnings
from itertools import count, cycle, islice

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

from lsamplers import ResumableLoader, setup_loader
from tests.support.lab import Noisy, shuffled
from tests.support.loaders import OwnStream
from tests.support.processes import Job, on_ranks, world_size

pytestmark = pytest.mark.filterwarnings("error")


def launched():
    fabric = Fabric(accelerator="cpu", devices=world_size(), strategy="ddp")
    fabric.launch()
    fabric.seed_everything(0, verbose=False)
    return fabric


def steps(loader, most=None):
    """Each batch, and what its step would draw."""
    return [(batch["index"].tolist(), torch.rand(()).item()) for batch in islice(loader, most)]


def test_a_seed_that_is_set_after_the_loaders_counts():
    def run(before, after):
        torch.manual_seed(before)
        fabric = Fabric(accelerator="cpu")
        training, validation = (setup_loader(fabric, shuffled(Noisy(size))) for size in (20, 8))
        torch.manual_seed(after)
        return steps(validation), steps(training)

    assert run(1, 5) == run(2, 5)
    assert all(
        a != b for one, other in zip(run(1, 5)[1], run(1, 6)[1], strict=True) for a, b in zip(one, other, strict=True)
    )


def seeded_late(make, stop):
    def run(resume):
        fabric = launched()
        loader = make(fabric)
        torch.manual_seed(100 * resume + fabric.global_rank)
        if resume:
            loader.load_state_dict(fabric.load("saved")["loader"])
            return steps(loader)
        batches = iter(loader)
        first = steps(batches, stop)
        fabric.save("saved", {"loader": loader})
        return first + steps(batches)

    whole = run(False)
    assert run(True) == whole[stop:]
    return whole


def each_rank_seeded_late():
    makers = (
        lambda fabric: setup_loader(fabric, shuffled(Noisy(40))),
        lambda fabric: setup_loader(fabric, DataLoader(OwnStream(), 4)),
    )
    runs = [seeded_late(make, stop) for make in makers for stop in (0, 1, 3)]
    assert runs[0] == runs[1] == runs[2] and runs[3] == runs[4] == runs[5]
    return [*runs[::3], seeded_late(lambda _: ResumableLoader(Noisy(40), 4, shuffle=True), 2)]


def test_ranks_that_are_seeded_apart_after_the_loader_draw_apart_and_resume_by_hand():
    for first, second in zip(*on_ranks(2, each_rank_seeded_late), strict=True):
        assert not {index for batch, _ in first for index in batch} & {index for batch, _ in second for index in batch}
        assert not {draw for _, draw in first} & {draw for _, draw in second}


@pytest.mark.parametrize("other", [20, 24])
def test_loaders_that_take_turns_do_not_repeat_each_others_draws(other):
    fabric = Fabric(accelerator="cpu")
    loaders = [iter(setup_loader(fabric, shuffled(Noisy(size)))) for size in (20, other)]
    assert len({steps(loader, 1)[0][1] for _ in range(4) for loader in loaders}) == 8


def looked_at_by_one_rank():
    def run(looks, saves=False):
        fabric = launched()
        loader = setup_loader(fabric, shuffled(Noisy(40)))
        if looks and fabric.is_global_zero:
            next(iter(loader))
        fabric.save("saved", {"loader": loader}) if saves else fabric.barrier()
        return steps(loader), steps(loader)

    return run(True) == run(False) == run(True, saves=True)


def test_one_rank_may_look_at_the_first_batch_alone():
    assert Job(2, looked_at_by_one_rank).wait(30) == [True, True]


def saved_after(batches):
    """A loader that has loaded that checkpoint, and the steps that followed it."""
    fabric = Fabric(accelerator="cpu")
    first, second = (setup_loader(fabric, shuffled(Noisy(16))) for _ in "ab")
    going = endlessly(first)
    steps(going, batches)
    fabric.save("saved", {"loader": first})
    rest = steps(going, 8)
    fabric.load("saved", {"loader": second})
    return second, rest


def endlessly(loader):
    for epoch in count():
        loader.sampler.set_epoch(epoch)
        yield from loader


@pytest.mark.parametrize("batches", [2, 6, 9])
def test_a_wrapper_that_counts_its_epochs_from_nought_does_not_undo_the_load(batches):
    loader, rest = saved_after(batches)
    assert steps(endlessly(loader), 8) == rest


def test_a_loop_that_the_checkpoint_leaves_empty_says_so_unless_the_loader_was_asked_or_told():
    with pytest.warns(UserWarning, match="last batch of epoch 0, so this loop is empty"):
        assert steps(saved_after(4)[0]) == []
    loader, rest = saved_after(4)
    assert loader.epoch == 0 and steps(loader) == [] and steps(loader) == rest[:4]
    loader, rest = saved_after(4)
    loader.sampler.set_epoch(1)
    assert steps(loader) == rest[:4]


def test_a_loop_can_count_from_where_it_resumes():
    loader, _ = saved_after(6)
    assert [number for number, _ in enumerate(loader, loader.batches_done)] == [2, 3]
    assert loader.batches_done == 0


def test_a_resume_into_itertools_cycle_warns_that_it_repeats_only_the_rest():
    plain = ResumableLoader(Noisy(16), 4)
    next(cycle(plain))
    plain.load_state_dict(plain.state_dict())
    for loader in (plain, saved_after(2)[0]):
        with pytest.warns(UserWarning, match="not exact: itertools.cycle"):
            next(cycle(loader))


@pytest.mark.parametrize("batches", [2, 4])
def test_a_cycle_of_ones_own_and_a_single_last_step_are_no_cause_to_warn(batches):
    def cycle(loader):
        while True:
            yield from loader

    def restarted(loader):
        try:
            return [next(iter(loader))]
        except StopIteration:
            return [next(iter(loader))]

    for wrap in (cycle, restarted, endlessly):
        loader, rest = saved_after(batches)
        assert steps(wrap(loader), 1) == rest[:1]


def attributes():
    def of(loader):
        sampler = loader.sampler
        return loader.device, len(sampler), sampler.num_replicas, sampler.total_size, len(loader), loader.batch_size

    fabric = launched()
    return of(setup_loader(fabric, shuffled(Noisy(21)))) == of(fabric.setup_dataloaders(shuffled(Noisy(21))))


def test_it_shows_the_sampler_and_the_device_that_fabrics_loader_does():
    assert on_ranks(2, attributes) == [True, True]


def loaded_by_hand():
    fabric = launched()
    net, loader = fabric.setup_module(nn.Linear(4, 1)), setup_loader(fabric, shuffled(Noisy(36)))
    for batch in loader:
        fabric.backward(net(batch["x"]).sum())
    fabric.save("saved", {"net": net, "loader": loader})
    with warnings.catch_warnings(record=True) as caught:
        loader.load_state_dict(fabric.load("saved")["loader"])
    return sum("not exact: the order of DDP's gradient buckets" in str(each.message) for each in caught)


def test_a_load_by_hand_on_three_ranks_warns_that_the_buckets_order_is_lost():
    assert on_ranks(3, loaded_by_hand) == [1, 0, 0]


def two_stages(resume, make, rank, after_load):
    """The second stage's loader is unread when rank 0 saves by hand, after the first step."""
    torch.manual_seed(0)
    first, second = (make(Noisy(size)) for size in (24, 16))
    torch.manual_seed(7 + rank)
    if resume:
        saved = torch.load("saved")
        first.load_state_dict(saved[0]), second.load_state_dict(saved[1])
        after_load(saved[2])
    batches = iter(first)
    if not resume:
        steps(batches, 1)
        if not rank:
            torch.save((first.state_dict(), second.state_dict(), torch.get_rng_state()), "saved")
            torch.manual_seed(1234)  # to draw samples
        torch.distributed.barrier()
    return steps(batches), steps(second)


def second_stages():
    fabric = launched()
    makers = (lambda data: ResumableLoader(data, 4, shuffle=True), lambda data: setup_loader(fabric, shuffled(data)))
    for make in makers:
        whole = two_stages(False, make, fabric.global_rank, None)
        for after_load in (lambda _: None, torch.set_rng_state):
            assert two_stages(True, make, fabric.global_rank, after_load) == whole
            fabric.barrier()


def test_a_loader_that_is_first_read_after_a_resume_has_the_seeds_that_training_began_with():
    on_ranks(2, second_stages)


def test_a_look_does_not_count_as_a_batch_done():
    loader = setup_loader(Fabric(accelerator="cpu"), shuffled(Noisy(8)))
    next(iter(loader))
    assert [number for number, _ in enumerate(loader, loader.batches_done)] == [0, 1]


def grown_apart():
    fabric = launched()
    loader = setup_loader(fabric, shuffled(dataset := Noisy(16)))
    dataset.size += 8 * fabric.global_rank
    with pytest.raises(ValueError, match="ranks disagree about the loader"):
        steps(loader)


def test_data_that_the_ranks_change_apart_after_the_setup_is_still_an_error():
    on_ranks(2, grown_apart)


def unseeded_second_stage():
    def built():
        torch.seed()
        return [ResumableLoader(Noisy(size), 4) for size in (8, 16)]

    fabric, (first, second) = launched(), built()
    steps(first)
    state, resumed = fabric.broadcast(second.state_dict()), built()[1]
    resumed.load_state_dict(state)
    return steps(resumed) == steps(second)


def test_an_unread_loaders_state_has_every_ranks_seed_in_a_run_that_was_never_seeded():
    assert on_ranks(2, unseeded_second_stage) == [True, True]
