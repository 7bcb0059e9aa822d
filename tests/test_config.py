import inspect
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch.utils.data import ConcatDataset

import lsamplers as ls
from lsamplers import ConfigError, ResumableDataModule, sampler_from_config
from lsamplers.config.building import EVALUATION_KEYS
from tests.support.damage import damaged
from tests.support.lab import Crash, Net, Noisy, Saver, assert_resumes, train
from tests.support.loaders import Items
from tests.support.processes import ROOT

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
CLEAN = (
    "sampler:\n  type: m_per_class\n  labels: targets\n"
    "  m: 2\n  epoch_size: 1000\nbatch_size: 4\ndrop_last: true\nseed: 2\n"
)


def module(source, *overrides):
    if isinstance(source, str | bytes):
        Path("config.yaml").write_bytes(source if isinstance(source, bytes) else source.encode())
        source = "config.yaml"
    return ResumableDataModule.from_config(source, train=Noisy(30), overrides=overrides)


def result(data):
    loader = data.train_dataloader()
    return repr(loader.sampler), loader.drop_last, loader.num_workers, list(loader.batch_sampler)


class Many(Noisy):
    targets = property(lambda self: [index % 10 for index in range(self.size)])
    lengths = property(lambda self: [300 + index for index in range(self.size)])


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_each_shipped_config_trains_and_resumes(config):
    def data():
        parts = ConcatDataset([Noisy(90), Noisy(9)])
        dataset = {"mixture": parts, "shard": parts, "stream": Items()}.get(config.stem, Many(100))
        return ResumableDataModule.from_config(config, train=dataset, val=Noisy(8))

    whole = assert_resumes((2,), data=data, limit_train_batches=3, max_epochs=2)
    assert type(whole.data.samplers["train"]).__name__.lower() == config.stem.replace("_", "") + "sampler"


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "# é comment\n---\n" + CLEAN.replace("m: 2", "m: 2  # per class"),
        CLEAN.replace("m: 2", "m: &two 2").replace("seed: 2", "seed: *two"),
        CLEAN.replace("m: 2", "m: ${seed}"),
        *(CLEAN.replace("1000", count) for count in ("1e3", "1_000", "'1000'", '"1e3"', "1000.0", "1.0E+3")),
        CLEAN.replace("true", "'True'"),
        CLEAN.replace("m: 2", "m: 2\n  balance:") + "num_workers:\nprefetch_factor: ''\n",
        *(
            CLEAN.replace("m_per_class", name)
            for name in ("MPerClass", "m-per-class", "MPerClassSampler", "M PER CLASS")
        ),
    ],
)
def test_a_file_as_people_write_it_gives_the_clean_result(text):
    assert result(module(text)) == result(module(CLEAN))


def test_paths_dicts_and_dictconfigs_agree_and_are_left_alone():
    values = yaml.safe_load(CLEAN)
    nested = OmegaConf.create({"seed": 2, "data": {**values, "seed": "${seed}"}})
    OmegaConf.set_struct(nested, True)
    changed = result(module(CLEAN.replace("m: 2", "m: 1")))
    assert (
        result(module(values, "sampler.m=1")) == result(module(nested.data, "sampler.m=1", "num_workers=0")) == changed
    )
    assert values == yaml.safe_load(CLEAN) and nested.data.sampler.m == 2


@pytest.mark.parametrize("reference", ["${.batch_size}", "${data.batch_size}", "${alias}"])
def test_an_override_reaches_interpolations_through_the_parent_config(reference):
    whole = OmegaConf.create({"alias": "${data.batch_size}", "data": {"batch_size": 4, "eval_batch_size": reference}})
    OmegaConf.set_readonly(whole, True)
    assert module(whole.data, "batch_size=8").eval_batch_size == 8
    assert whole.data.eval_batch_size == 4


def test_a_changed_copy_of_part_of_a_config_is_read_as_changed():
    whole = OmegaConf.create({"data": {"batch_size": 4}})
    assert module(OmegaConf.merge(whole.data, {"batch_size": 8})).batch_size == 8


def test_shuffle_false_may_stand_beside_a_sampler_as_in_torch():
    assert result(module(CLEAN, "shuffle=false")) == result(module(CLEAN))


def test_sampler_from_config_takes_the_mapping_or_the_whole_file():
    expected = list(ls.RandomSampler(10, seed=3))
    assert list(sampler_from_config({"type": "random", "size": 10, "seed": 3})) == expected
    assert (
        list(sampler_from_config({"sampler": {"type": "random", "size": "1e1"}, "seed": 3, "batch_size": 2}))
        == expected
    )
    with pytest.raises(ConfigError, match="Did you mean 'seed'"):
        sampler_from_config({"sampler": "random", "sed": 3})


def test_every_key_of_the_datamodule_is_known_to_sampler_from_config():
    own = (
        inspect.signature(ResumableDataModule).parameters.keys()
        - inspect.signature(ls.ResumableLoader).parameters.keys()
    )
    assert own == {"train", "val", "test", "predict", "eval_collate_fn", *EVALUATION_KEYS}


def test_own_sampler_is_found_by_name():
    class CountdownSampler(ls.ResumableSampler):
        def __init__(self, size=None, step: int = 1):
            self.step = step
            super().__init__(size)

        def order(self, epoch, positions):
            return (-1 - positions * self.step) % self.size

    assert list(sampler_from_config({"type": "countdown", "size": 5, "step": "2"})) == [4, 2, 0, 3, 1]


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (CLEAN.replace("batch_size", "batchsize"), (), "batchsize: unknown key. Did you mean 'batch_size'"),
        (CLEAN.replace("labels:", "lables:"), (), "sampler.lables: unknown key. Did you mean 'labels'"),
        (CLEAN.replace("sampler:", "samplr:"), (), "Did you mean 'sampler'"),
        (CLEAN.replace("type:", "typ:"), (), "sampler.typ: unknown key. Did you mean 'type'"),
        (CLEAN.replace("m_per_class", "m_per_clas"), (), "sampler.type: .* Did you mean 'm_per_class'"),
        (CLEAN.replace("m: 2", "m: two"), (), "sampler.m: must be a whole number, but is 'two'"),
        (CLEAN.replace("m: 2", "m: yes"), (), "sampler.m: must be a whole number, but is True"),
        (CLEAN.replace("m: 2", "m: 2.5"), (), "sampler.m: .*2.5"),
        (CLEAN.replace("m: 2", "m: -2"), (), "sampler.m must be .*-2"),
        (CLEAN.replace("m: 2", "m:"), (), "sampler.m: missing"),
        (CLEAN.replace("m: 2", "m: ???"), (), "sampler.m"),
        (CLEAN.replace("m: 2", "m: ${nowhere}"), (), "sampler.m.*nowhere"),
        (CLEAN.replace("true", "1"), (), "drop_last: must be true or false"),
        (CLEAN.replace("seed: 2", "seed: 010"), (), "010"),
        (CLEAN + "seed: 3\n", (), "duplicate key.*seed"),
        (CLEAN + "collate_fn: os.system\n", (), "collate_fn: unknown key"),
        (CLEAN + "_target_: os.system\n", (), "_target_: unknown key"),
        (CLEAN + "timeout: !!python/object/apply:os.getpid []\n", (), "constructor"),
        (CLEAN + "timeout: ${oc.decode:'1'}\n", (), "never runs code"),
        ("", (), "empty"),
        ("# nothing\n", (), "empty"),
        ("- a\n", (), "mapping"),
        ("5\n", (), "int"),
        ("a: [\n", (), "line"),
        (CLEAN, ("sampler.m",), "override 'sampler.m' must look like key=value"),
        (CLEAN, ("sampler.n=3",), "sampler.n: unknown key"),
        (CLEAN, ("seed=[1",), "override 'seed=\\[1'"),
        (CLEAN, ("seed.x=1",), "seed"),
        ("sampler: random", ("shuffle=false",), "shuffle: .*sequential"),
        ("sampler: {type: mixture, sizes: [10, 20], weights: [true, 1]}", (), r"sampler.weights\[0\]"),
    ],
)
def test_mistakes_name_the_file_the_key_and_the_remedy(text, overrides, message):
    with pytest.raises(ConfigError, match=f"^config.yaml: .*{message}"):
        module(text, *overrides)


def test_missing_file_is_a_config_error():
    with pytest.raises(ConfigError, match=r"absent\.yaml"):
        sampler_from_config("absent.yaml")


ANCHORS = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
INTERPOLATIONS = "a0: xx\n" + "".join(f"a{n}: '{f'${{a{n - 1}}}' * 9}'\n" for n in range(1, 12))
LISTS = "a0: [1]\n" + "".join(f"a{n}: {[f'${{a{n - 1}}}'] * 9}\n" for n in range(1, 12))
MAPPINGS = "a0: 1\n" + "".join(f"a{n}: {dict.fromkeys(range(9), f'${{a{n - 1}}}')}\n" for n in range(1, 12))


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "text",
    [
        CLEAN + "#" * 1_000_001,
        ANCHORS,
        INTERPOLATIONS,
        LISTS,
        MAPPINGS,
        "a: &a [*a]",
        f"a: {[1] * 10_001}",
        "a: " + "[" * 500,
    ],
    ids=range(8),
)
def test_huge_configs_are_refused_before_they_expand(text):
    with pytest.raises(ConfigError, match=r"1 MB|10,000 values|levels deep"):
        module(text)


@settings(max_examples=150)
@given(st.data())
def test_damaged_config_is_refused_or_means_what_it_says(data):
    values = data.draw(damaged({"type": "random", "size": 10, "seed": 3, "replacement": False, "epoch_size": 7}))
    try:
        sampler = sampler_from_config(values)
    except ConfigError:
        return
    for name in ("size", "epoch_size", "seed", "replacement"):
        if (said := values.get(name)) not in (None, ""):
            assert getattr(sampler, name) == (said if isinstance(said, bool) else Decimal(str(said)))
            assert isinstance(said, bool) == (name == "replacement")


def test_datasets_stay_out_of_the_checkpoint_and_missing_ones_are_skipped():
    class Saving(ResumableDataModule):
        def __init__(self, samples, batch_size):
            super().__init__(samples, batch_size=batch_size)
            self.save_hyperparameters()

    train(lambda: Saving(Noisy(30), 4), callbacks=[Saver(3)], raises=Crash)
    assert torch.load("saved.ckpt", weights_only=True)["datamodule_hyper_parameters"] == {"batch_size": 4}
    assert not re.search(b"Noisy", Path("saved.ckpt").read_bytes())


def test_an_override_reaches_a_sampler_given_by_its_name_alone():
    assert len(sampler_from_config({"sampler": "random"}, ["sampler.size=9", "sampler.epoch_size=5"])) == 5


def test_keywords_give_what_yaml_cannot_hold():
    labels = np.arange(30) % 2
    data = ResumableDataModule.from_config(
        yaml.safe_load(CLEAN), train=range(30), val=range(5), labels=labels, collate_fn=tuple, eval_collate_fn=sum
    )
    batch = next(iter(data.train_dataloader()))
    assert type(batch) is tuple and sorted(labels[list(batch)]) == [0, 0, 1, 1]
    assert list(data.val_dataloader()) == [6, 4]


@pytest.mark.parametrize(("config", "message"), [(CLEAN, "Did you mean 'labels'"), ("seed: 1", "config's sampler")])
def test_a_keyword_that_nothing_takes_is_refused(config, message):
    with pytest.raises(ConfigError, match=f"lables was passed as a keyword.*{message}"):
        ResumableDataModule.from_config(yaml.safe_load(config), train=range(30), lables=[0] * 30)


ROWS = [{"index": index, "x": torch.ones(4)} for index in range(6)]


@pytest.mark.parametrize(
    ("val", "sizes"),
    [
        ({"a": Noisy(3), "b": ROWS[:2]}, [(0, 3), (1, 2)]),
        ([Noisy(3), Noisy(2)], [(0, 3), (1, 2)]),
        ([ROWS[:3], ROWS[:2]], [(0, 3), (1, 2)]),
        (ROWS, [(0, 4), (0, 2)]),
    ],
)
def test_validation_sets_may_be_a_list_or_a_dict(val, sizes):
    seen = []

    class Validating(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            seen.append((dataloader_idx, len(batch["index"])))

    data = ResumableDataModule(ROWS, val, batch_size=4)
    train(lambda: data, Validating, max_epochs=1, num_sanity_val_steps=0)
    assert seen == sizes


def test_a_list_of_conversations_is_one_validation_set():
    conversations = [[{"role": "user"}, {"role": "assistant"}]] * 3
    data = ResumableDataModule(conversations, conversations, batch_size=2, collate_fn=len)
    assert list(data.val_dataloader()) == [2, 1]


SCHEDULED = (
    "sampler:\n  type: mixture\n  sizes: [10, 20]\n  names: [a, b]\n  schedule:\n    1e3: [1, 0]\n    2_000: [1, 1]\n"
)


def test_a_schedule_is_read_and_its_stages_can_be_overridden():
    assert module(SCHEDULED).sampler.schedule == {1000: [1, 0], 2000: [1, 1]}
    sampler = module(
        SCHEDULED, "sampler.schedule.1000=null", "sampler.schedule.2000=[0, 1]", "sampler.schedule.5=[2, 1]"
    ).sampler
    assert (sampler.schedule, sampler.names) == ({5: [2, 1], 2000: [0, 1]}, ["a", "b"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampler.schedule.late=[1, 1]", "sampler.schedule's number of samples .*'late'"),
        ("sampler.schedule.5=[1, x]", r"sampler.schedule\[5\] must be numbers"),
        ("sampler.names=a", "sampler.names: must be a list"),
    ],
)
def test_a_bad_schedule_names_its_key(override, message):
    with pytest.raises(ConfigError, match=message):
        module(SCHEDULED, override)
