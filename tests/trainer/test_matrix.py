"""Every origin of a checkpoint under every setting."""

import time

import pytest

from tests.support.lab import (
    Clock,
    Crash,
    L,
    Saver,
    assert_continues,
)
from tests.support.matrix import (
    NEEDS_VALIDATION,
    ORIGINS,
    PATH,
    SETTINGS,
    assert_origin_resumes,
    checkpointed,
    run_under,
    save,
)

pytestmark = pytest.mark.filterwarnings("error:.*not resumable", "error:.*not exact")


def pytest_generate_tests(metafunc):
    if "origin" in metafunc.fixturenames:
        full = metafunc.config.getoption("--full-matrix")
        strides = {"mixin": 1, "callback": 5} if full else {"mixin": 5, "callback": len(ORIGINS)}
        cases = [
            (setting, origin, form)
            for form, stride in strides.items()
            for row, setting in enumerate(SETTINGS)
            for column, origin in enumerate(ORIGINS)
            if (row + column) % stride == 0
            and not (origin in NEEDS_VALIDATION and SETTINGS[setting].get("limit_val_batches") == 0)
            and not (origin == "time" and setting.startswith("manual"))  # Lightning 2.6 never writes that one
        ]
        metafunc.parametrize(("setting", "origin", "form"), cases)


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", Clock.now)


def run(setting, **more):
    return run_under(SETTINGS[setting], **more)


UNINTERRUPTED = {}


def uninterrupted(setting):
    if setting not in UNINTERRUPTED:
        UNINTERRUPTED[setting] = run(setting)
    return UNINTERRUPTED[setting]


def test_resume_is_exact(setting, origin, form):
    assert_origin_resumes({**SETTINGS[setting], "form": form}, origin, uninterrupted(setting))


@pytest.mark.parametrize(
    "setting",
    [
        "accumulation",
        "step_plateau",
        "plateau_on_epoch_mean",
        "reload_every_2_epochs",
        "max_size_cycle",
        "growth_at_epoch_end",
    ],
)
def test_chain_of_six_interruptions(setting):
    events = []
    for number, batches in enumerate((2, 4, 2, 1, 4, 5)):
        events += run(setting, callbacks=[Saver(batches)], raises=Crash, resume=PATH if number else None).events
    events += run(setting, resume=PATH).events
    assert list({event.place(): event for event in events}.values()) == uninterrupted(setting).events
    assert all(event in uninterrupted(setting).events for event in events)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start"])
@pytest.mark.parametrize("after", [8, 10])
@pytest.mark.parametrize("setting", ["accumulation", "epoch_plateau"])
def test_saving_straight_after_loading(setting, after, hook):
    first = run(setting, callbacks=[Saver(after)], raises=Crash)
    again = type("Again", (L.Callback,), {hook: lambda _, trainer, *rest: save(trainer)})()
    first.events += run(setting, callbacks=[again], raises=Crash, resume=PATH).events
    first.saved_after = [len(first.events)]
    assert_continues(uninterrupted(setting), first, run(setting, resume=PATH))


@pytest.mark.parametrize("origin_of_last", ["steps", "epoch_end"])
@pytest.mark.parametrize("setting", ["max_steps", "epoch_plateau"])
def test_checkpoint_of_the_very_last_step_still_gets_its_validation_and_epoch_end(setting, origin_of_last):
    whole = uninterrupted(setting)
    origin = (
        checkpointed(every_n_train_steps=whole.trainer.global_step)
        if origin_of_last == "steps"
        else checkpointed(3, save_on_train_epoch_end=True)
    )
    first, rest = run(setting, **origin), run(setting, resume=PATH)
    if setting == "max_steps" and origin_of_last == "epoch_end":
        assert not rest.model.seen and rest.trainer.global_step == 21
    else:
        assert_continues(whole, first, rest)
