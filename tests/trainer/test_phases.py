import re

import pytest

from lsamplers.trainer.phases import TRANSITIONS, Phase, Phases
from tests.support.lab import L, Net, train
from tests.support.processes import ROOT


def test_a_transition_outside_the_table_raises():
    phases = Phases()
    with pytest.raises(RuntimeError, match="ATTACHED to STEPPING"):
        phases.enter(Phase.STEPPING)
    phases.enter(Phase.FAILED)
    with pytest.raises(RuntimeError, match="FAILED to BETWEEN"):
        phases.enter(Phase.BETWEEN)


def test_the_documented_table_is_the_real_one():
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", (ROOT / "docs" / "architecture.md").read_text(), re.M)
    documented = {name.upper(): set(re.findall(r"`(\w+)`", following.upper())) for name, following in rows}
    for phase, following in TRANSITIONS.items():
        assert documented[phase.name] == {each.name for each in following}


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_train_epoch_end"])
def test_a_hook_may_run_the_validation_loop_itself(hook):
    def validate(trainer, _):
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True

    assert len(train(callbacks=[L.callbacks.LambdaCallback(**{hook: validate})], max_epochs=1).model.validated) == 2


def test_a_hook_may_take_a_stop_back():
    def decide(trainer, *_):
        trainer.should_stop = trainer.global_step == 3 and not trainer.validating

    fickle = L.callbacks.LambdaCallback(on_train_batch_end=decide, on_validation_end=decide)
    assert train(model=Net, callbacks=[fickle]).model.seen == train().model.seen
