"""A damaged state is a StateMismatchError, unless the change is to what has no seal: a position or a weight."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric import Fabric

import lsamplers as ls
from lsamplers.core.stored import digest
from lsamplers.trainer import checkpoint
from tests.support.damage import STATE_JUNK, damaged
from tests.support.lab import Noisy, interrupted, with_loader
from tests.support.loaders import LOADERS


def sealed_part(value):
    if isinstance(value, dict):
        is_open = ("cursor", "epoch") if "permutation" in value else ()
        inner = {key: sealed_part(item) for key, item in value.items() if key not in is_open}
        return {**inner, "tensors": sorted(value["tensors"])} if "tensors" in value else inner
    return list(map(sealed_part, value)) if isinstance(value, list) else value


def assert_damage_is_refused(state, load, examples):
    load(state)

    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        changed = data.draw(damaged(state, STATE_JUNK))
        with suppress(ls.StateMismatchError):
            load(changed)
            assert digest(sealed_part(changed)) == digest(sealed_part(state))

    check()


def test_a_damaged_run_state_is_refused():
    interrupted(data=with_loader(lambda data: {name: LOADERS[name](data) for name in ("stream", "hierarchical")}))
    state, written = checkpoint.read(torch.load("saved.ckpt")), {}
    per_rank = {"stream": [state.loaders["stream"]] * 2}
    checkpoint.write(written, replace(state, per_rank=per_rank, tensors={"average": torch.ones(1)}))
    saved = written["lsamplers"]
    assert_damage_is_refused(saved, lambda each: checkpoint.read({"lsamplers": each}), 100)
    for lost in ({"per_rank": {}}, {"per_rank": {"stream": per_rank["stream"][:1]}}, {"tensors": {}}):
        with pytest.raises(ls.StateMismatchError, match="damaged"):
            checkpoint.read({"lsamplers": saved | lost})


@pytest.mark.parametrize("name", ["stream", "stream_sampler", "hierarchical"])
def test_a_damaged_state_of_a_fabric_loader_is_refused(name):
    loader = ls.setup_loader(Fabric(accelerator="cpu", devices=1), LOADERS[name](Noisy(30)))
    next(iter(loader))
    assert_damage_is_refused({"per_rank": [loader.state_dict()]}, loader.load_state_of_all_ranks, 40)
    for junk in (None, [], 3):
        with pytest.raises(ls.StateMismatchError):
            loader.load_state_of_all_ranks({"per_rank": junk})
