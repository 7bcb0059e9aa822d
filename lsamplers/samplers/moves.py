"""How a sampler is moved and changed. Each change is made on a trial copy, so that a failure leaves it as it was."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from lsamplers.samplers.columns import DatasetView
from lsamplers.samplers.inputs import Inputs, Reset
from lsamplers.samplers.order import Order
from lsamplers.samplers.position import Position

S = TypeVar("S", bound=Order)


def position_of(sampler: Order) -> Position:
    return sampler._position


def trial_copy(sampler: S) -> S:
    """A copy that moves on its own. Arrays are shared."""
    twin = object.__new__(type(sampler))
    vars(twin).update(vars(sampler), _position=sampler._position.copy())
    return twin


def become(sampler: Order, trial: Order, restarted: bool = False) -> None:
    position = sampler._position
    position.move_to(trial.epoch, trial.cursor)
    position.changes = trial._position.changes
    vars(sampler).update(vars(trial), _position=position)
    sampler.commit(restarted)


def suggest_seed(sampler: Order, seed: int) -> None:
    """Use this seed unless the user chose one."""
    if not sampler.seed_is_explicit and seed != sampler._seed:
        sampler._position.move_to(sampler.epoch, sampler.cursor)
        sampler._seed = seed


def finish_epoch(sampler: Order) -> None:
    """Move to the start of the next epoch, with any reset that was waiting for it."""
    if (waiting := sampler._position.changes.reset) is not None:
        become(sampler, _after_reset(sampler, waiting, sampler.epoch + 1))
        return
    if 0 < sampler.cursor < len(sampler):
        sampler.leave_early()
    sampler._position.move_to(sampler.epoch + 1, 0)


def reset(sampler: Order, asked: Reset) -> None:
    position = sampler._position
    sampler.check_reset(asked)
    if position.changes.reset is not None:
        asked = replace(sampler._inputs, given=position.changes.reset).changed(asked).given
    trial = _after_reset(sampler, asked, position.epoch + position.has_begun)
    if position.is_open:
        position.queue(reset=asked)
    else:
        become(sampler, trial)


def attach(sampler: Order, dataset: DatasetView, reread: bool = False) -> None:
    """Take the size and any named columns from a dataset, between epochs."""
    changed = reread or sampler._inputs.dataset_size != len(dataset)
    sampler.meet_dataset(dataset, changed)
    sampler._dataset = dataset
    if changed:
        trial = _with_inputs(sampler, sampler._inputs.following(dataset), sampler.epoch)
        trial._position.move_to(sampler.epoch, sampler.cursor)
        become(sampler, trial)


def attach_for_loading(sampler: Order, dataset: DatasetView) -> None:
    """Like `attach`, for a sampler whose arrays only fit the dataset once a state has brought newer ones."""
    sampler._dataset, sampler._inputs, sampler._size = dataset, sampler._inputs.following(dataset), None


def _after_reset(sampler: S, asked: Reset, epoch: int) -> S:
    inputs, dataset = sampler._inputs, sampler._dataset
    if dataset is not None and len(dataset) != inputs.dataset_size:
        inputs = inputs.following(dataset)
    trial = _with_inputs(sampler, inputs.changed(asked) if asked else inputs, epoch)
    trial._position.queue(reset=None)
    return trial


def _with_inputs(sampler: S, inputs: Inputs, epoch: int) -> S:
    trial = trial_copy(sampler)
    if epoch > sampler.epoch and 0 < sampler.cursor < len(sampler):
        trial.leave_early()
    trial._position.move_to(epoch, 0)
    if inputs is not sampler._inputs:
        trial._use(inputs)
        if sampler.size is not None and not _have_equal_inputs(trial, sampler):
            trial.ordered_since = epoch
            trial.carry_on(sampler.extra_state())
    return trial


def _have_equal_inputs(one: Order, other: Order) -> bool:
    return (one.size, one.columns.keys()) == (other.size, other.columns.keys()) and all(
        np.array_equal(array, other.columns[slot]) for slot, array in one.columns.items()
    )
