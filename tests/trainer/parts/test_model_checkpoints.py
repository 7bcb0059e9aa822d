import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.support.lab import Crash, Data, L, Net, Plain, train
from tests.support.matrix import crash, on_call


class Scripted(Net):
    def validation_step(self, batch, batch_idx):
        self.log("score", [0.5, 0.1, 0.3, 0.4][self.current_epoch], batch_size=4)


def outcome(folder, order, resume=False, latest=(), best=(), model=Scripted, **options):
    make = partial(L.callbacks.ModelCheckpoint, folder, enable_version_counter=False)
    callbacks = [make("latest", **dict(latest)), make("{step}", monitor="score", save_top_k=2, **dict(best))]
    resume = f"{folder}/latest.ckpt" if resume else None
    train(model=model, callbacks=callbacks[::order], resume=resume, max_epochs=4, **options)
    scores = {Path(path).name: float(score) for path, score in callbacks[1].best_k_models.items()}
    return Path(callbacks[1].best_model_path).name, scores, sorted(os.listdir(folder))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("latest", "best"),
    [
        ({}, {}),
        ({"save_on_train_epoch_end": False}, {"save_on_train_epoch_end": False}),
        ({"every_n_train_steps": 8}, {}),
    ],
    ids=["epoch end", "validation end", "by steps"],
)
def test_the_best_models_survive_a_resume(order, latest, best):
    run = partial(outcome, order=order, latest=latest, best=best)
    run("parts", model=partial(Scripted, at={"step": on_call(18, crash)}), raises=Crash)
    scores = {"step=16.ckpt": pytest.approx(0.1), "step=24.ckpt": pytest.approx(0.3)}
    assert run("parts", resume=True) == ("step=16.ckpt", scores, ["latest.ckpt", *scores])


@pytest.mark.skipif(not hasattr(L.callbacks.ModelCheckpoint(), "_defer_save_until_validation"), reason="Lightning 2.6")
def test_a_save_that_was_put_off_until_validation_still_happens():
    best = {"every_n_train_steps": 5, "save_on_train_epoch_end": False}
    run = partial(outcome, order=1, latest={"every_n_train_steps": 6}, best=best)
    whole = run("whole", max_steps=9)
    run("parts", model=partial(Scripted, at={"step": on_call(7, crash)}), raises=Crash)
    assert run("parts", resume=True, max_steps=9) == whole and "step=8.ckpt" in whole[1]


def test_a_callback_after_the_one_that_saves_misses_no_batch():
    class Saving(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                trainer.save_checkpoint("saved.ckpt")

    class Averaging(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.average += 1

    whole = train(callbacks=[Saving(), Averaging()], max_epochs=1)
    assert train(callbacks=[Averaging()], resume="saved.ckpt", max_epochs=1).model.average == whole.model.average


@pytest.mark.parametrize(
    "kinds",
    [
        [{"monitor": "score"}, {}],
        [{"monitor": "score", "save_last": True}, {"save_top_k": -1}],
        [{"monitor": "score", "save_last": True}, {"save_last": True}, {"every_n_epochs": 2, "save_last": True}],
        [{"every_n_train_steps": 4, "save_last": True}, {"every_n_train_steps": 2}, {"monitor": "score"}],
        [{"monitor": "score"}, {"monitor": "score", "mode": "max", "save_last": True}, {"save_top_k": -1}],
    ],
)
def test_several_that_save_in_one_round_write_what_they_do_in_plain_lightning(kinds):
    def files(data):
        folder = Path(data.__name__)
        savers = [L.callbacks.ModelCheckpoint(folder, **options) for options in kinds]
        train(data, Scripted, callbacks=savers)
        return sorted(os.listdir(folder)), [
            Path(at).name for each in savers for at in (each.best_model_path, each.last_model_path)
        ]

    assert files(Data) == files(Plain)


class KilledWriting(L.plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, **_):
        if "best" in path and checkpoint["global_step"] == 16:
            raise Crash
        super().save_checkpoint(checkpoint, path)


def steps_in(folder):
    return {str(at.relative_to(folder)): torch.load(at)["global_step"] for at in Path(folder).rglob("*.ckpt")}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ["best", "best-{step}", "best/{step}"])
@pytest.mark.parametrize("kill", ["while writing", "later"])
def test_a_resume_leaves_the_files_of_a_run_that_was_not_killed(order, name, kill):
    def run(folder, model=Scripted, **options):
        make = partial(L.callbacks.ModelCheckpoint, folder)
        savers = [make(name, monitor="score"), make("latest")]
        train(model=model, callbacks=savers[::order], max_epochs=4, **options)
        return steps_in(folder), os.path.relpath(savers[0].best_model_path, folder), savers[0].best_model_score

    how = {"plugins": KilledWriting()} if kill == "while writing" else {}
    run("parts", partial(Scripted, at={"step": on_call(18, crash)}), raises=Crash, **how)
    assert run("parts", resume="parts/latest.ckpt") == run("whole")


def test_a_resume_from_an_early_checkpoint_does_not_begin_by_writing_over_a_later_one():
    def run(**options):
        savers = [L.callbacks.ModelCheckpoint("run", monitor="score"), L.callbacks.ModelCheckpoint("run", "latest")]
        train(model=Scripted, callbacks=savers, **options)
        return steps_in("run")

    assert run(max_epochs=4) == {"epoch=1-step=16.ckpt": 16, "latest.ckpt": 32}
    assert run(resume="run/epoch=1-step=16.ckpt", max_epochs=2) == {"epoch=1-step=16.ckpt": 16, "latest.ckpt": 32}


def test_another_runs_file_is_not_taken_for_the_one_that_was_owed():
    Path("parts").mkdir()
    torch.save({"global_step": -1}, "parts/step=16.ckpt")
    for options in ({"max_epochs": 2}, {"max_epochs": 4, "resume": "parts/latest.ckpt"}):
        make = partial(L.callbacks.ModelCheckpoint, "parts")
        train(model=Scripted, callbacks=[make("latest"), make("{step}", monitor="score")], **options)
        assert steps_in("parts").items() >= {"step=16.ckpt": -1, "step=16-v1.ckpt": 16}.items()
        assert len(steps_in("parts")) == 3


def test_a_later_ones_save_at_a_stop_is_known_to_the_resume():
    def run(**options):
        savers = [
            L.callbacks.ModelCheckpoint("run", "latest", mode="max"),
            L.callbacks.ModelCheckpoint("run", "{step}"),
        ]
        train(callbacks=savers, **options)
        return steps_in("run")

    assert run(max_steps=11) == {"latest.ckpt": 11, "step=11.ckpt": 11}
    assert run(resume="run/latest.ckpt") == {"latest.ckpt": 24, "step=24.ckpt": 24}


def test_a_subclass_that_needs_the_batch_makes_the_resume_warn():
    class ReadsTheLoss(L.callbacks.ModelCheckpoint):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.loss = outputs["loss"]

    def savers():
        return [L.callbacks.ModelCheckpoint("run", "latest", every_n_train_steps=3), ReadsTheLoss("run")]

    train(callbacks=savers(), max_steps=4)
    with pytest.warns(UserWarning, match="ReadsTheLoss has missed its on_train_batch_end"):
        train(callbacks=savers(), resume="run/latest.ckpt", max_steps=5)


def pair(name="{step}", **options):
    make = partial(L.callbacks.ModelCheckpoint, "run")
    return [make("latest"), make(name, monitor="score", **options)]


class KilledHalfway(L.plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, **_):
        super().save_checkpoint(checkpoint, path)
        if "best" in path and checkpoint["global_step"] == 16:
            os.truncate(path, 1000)
            raise Crash


@pytest.mark.parametrize("name", ["best", "best-{step}"])
@pytest.mark.parametrize("counts", [True, False])
def test_a_file_that_a_kill_cut_short_is_not_taken_for_the_best_model(name, counts):
    train(model=Scripted, callbacks=pair(name, enable_version_counter=counts), plugins=KilledHalfway(), raises=Crash)
    train(model=Scripted, callbacks=(savers := pair(name, enable_version_counter=counts)), resume="run/latest.ckpt")
    assert torch.load(savers[1].best_model_path)["global_step"] == 16


def test_a_file_that_another_run_has_written_since_is_left_alone():
    train(model=Scripted, callbacks=pair(), max_epochs=1)
    train(model=Scripted, callbacks=[L.callbacks.ModelCheckpoint("other", "{step}")], max_epochs=1, seed=1)
    theirs = Path("other/step=8.ckpt").replace("run/step=8.ckpt").read_bytes()
    train(model=Scripted, callbacks=pair(), resume="run/latest.ckpt")
    assert Path("run/step=8.ckpt").read_bytes() == theirs


def test_a_subclass_that_logs_gets_its_turn():
    class Logs(L.callbacks.ModelCheckpoint):
        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            module.log("best", self.best_model_score)

    for options in ({"max_epochs": 2}, {"resume": "run/latest.ckpt"}):
        train(model=Scripted, callbacks=[pair()[0], Logs("run", "{step}", monitor="score")], **options)
    assert steps_in("run") == {"latest.ckpt": 24, "step=16.ckpt": 16}


class Unchanging(Scripted):
    """Its hooks change no buffer, so the files of one step hold the same tensors."""

    def on_validation_end(self):
        pass

    on_train_epoch_end = on_validation_end


def saves(trainer, *_):
    if trainer.global_step == 16:
        trainer.save_checkpoint("own.ckpt")


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("interval", [1.0, 4])
def test_a_round_that_follows_the_users_own_save_leaves_no_second_file(hook, stops_early, interval):
    def run(folder, **options):
        stopping = [L.callbacks.EarlyStopping("score", patience=9)] if stops_early else []
        best = L.callbacks.ModelCheckpoint(folder, "{step}", monitor="score", save_top_k=2)
        callbacks = [L.callbacks.LambdaCallback(**{hook: saves}), *stopping, best]
        train(model=Unchanging, callbacks=callbacks, val_check_interval=interval, **options)
        return steps_in(folder), Path(best.best_model_path).name

    whole = run("whole")
    run("parts", max_epochs=2)
    assert run("parts", resume="own.ckpt") == whole


def test_a_callback_that_is_new_to_the_resume_takes_no_file_for_its_own():
    train(
        model=Unchanging, callbacks=[L.callbacks.ModelCheckpoint("run", "{step}", every_n_train_steps=8)], max_epochs=1
    )
    before = Path("run/step=8.ckpt").read_bytes()
    best = L.callbacks.ModelCheckpoint("run", "{step}", monitor="score", save_weights_only=True)
    train(model=Unchanging, callbacks=[best], resume="run/step=8.ckpt")
    assert Path("run/step=8.ckpt").read_bytes() == before


def test_a_stale_file_is_not_taken_for_a_new_one_because_its_folder_was_copied():
    train(model=Scripted, callbacks=pair("best"), plugins=KilledWriting(), raises=Crash)
    shutil.copytree(Path("run").rename("backup"), "run", copy_function=shutil.copy)
    train(model=Scripted, callbacks=pair("best"), resume="run/latest.ckpt")
    assert steps_in("run")["best.ckpt"] == 16
