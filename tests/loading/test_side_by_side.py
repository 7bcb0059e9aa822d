from itertools import chain, islice

import pytest
import torch

from lsamplers import ResumableLoader
from tests.support.plain_loops import Augmented


def shuffled(size=100, **options):
    return ResumableLoader(range(size), 10, shuffle=True, **options)


def zipped(*loaders, steps=None):
    return [[batch.tolist() for batch in step] for step in islice(zip(*loaders, strict=False), steps)]


def coincidences(steps):
    return sum(len(set(column)) < len(column) for step in steps for column in zip(*step, strict=False))


@pytest.mark.parametrize("sizes", [(100, 100), (100, 99), (100, 100, 100)])
def test_zipped_loaders_are_not_paired(sizes):
    loaders = [shuffled(size) for size in sizes]
    assert coincidences(zipped(*loaders)) < 15 and coincidences(zipped(*loaders)) < 15


def test_loaders_that_share_a_generator_are_not_paired():
    generator = torch.Generator().manual_seed(3)
    assert coincidences(zipped(shuffled(generator=generator), shuffled(generator=generator))) < 15


@pytest.mark.parametrize("same", [lambda: {"seed": 3}, lambda: {"generator": torch.Generator().manual_seed(3)}])
def test_loaders_given_one_seed_stay_paired(same):
    assert coincidences(zipped(shuffled(**same()), shuffled(**same()))) == 100


def test_ranks_read_side_by_side_still_share_one_order():
    steps = zipped(shuffled(rank=0, world_size=2), shuffled(rank=1, world_size=2))
    assert sorted(index for step in steps for batch in step for index in batch) == list(range(100))


def test_every_zipped_epoch_is_whole():
    loaders = shuffled(seed=1), shuffled(seed=2)
    for _ in range(3):
        seen = [sorted(chain(*batches)) for batches in zip(*zipped(*loaders), strict=True)]
        assert seen == [list(range(100))] * 2


@pytest.mark.parametrize("stop", [0, 1, 4, 10])
def test_zipped_loaders_resume_exactly(stop):
    whole, first = [shuffled(), shuffled()], [shuffled(), shuffled()]
    expected, before = zipped(*whole) + zipped(*whole), zipped(*first, steps=stop)
    torch.manual_seed(1)
    rest = [shuffled(), shuffled()]
    for loader, saved in zip(rest, first, strict=True):
        loader.load_state_dict(saved.state_dict())
    assert before + zipped(*rest) + zipped(*rest) == expected
    assert rest[1].indices_at(0, 0) == expected[0][1]


def test_a_resumed_loader_beside_the_original_keeps_its_order():
    original, resumed = shuffled(), shuffled()
    list(original)
    resumed.load_state_dict(original.state_dict())
    assert coincidences(zipped(original, resumed)) == 100


def test_unshuffled_loaders_keep_one_augmentation():
    images, masks = (ResumableLoader(Augmented(), 4) for _ in range(2))
    assert all(image == mask for image, mask in zipped(images, masks))
