"""A sampler's state: writing it, and deciding whether it fits."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lsamplers.core.errors import RESTART, StateMismatchError, whole_number
from lsamplers.core.stored import State, check_format, check_seal, digest, seal
from lsamplers.samplers import moves
from lsamplers.samplers.inputs import Reset
from lsamplers.samplers.order import Order
from lsamplers.samplers.settings import differences, is_collection, is_digest

_KEYS = ("sampler", "rng", "permutation", "cursor", "epoch", "size")
# Any position within the epoch is a valid one, and tools may set it.
_POSITION = ("cursor", "epoch")


def describe(sampler: Order) -> State:
    known = sampler.size is not None
    data, check = _digests(sampler) if known else (None, None)
    inputs, pending = sampler._inputs, sampler._position.changes.reset
    permutation = {"algorithm": sampler.algorithm, "settings": sampler.settings(), "data": data, "check": check}
    state = {
        "sampler": type(sampler).__name__,
        "rng": {"seed": sampler.seed},
        "permutation": {**permutation, **sampler.extra_state()},
        "cursor": sampler.cursor,
        "epoch": sampler.epoch,
        "size": sampler.size,
        "length": len(sampler) if sampler._position.has_begun else None,
        "dataset_size": _dataset_size(sampler),
        "reset": inputs.given.state(),
        "next_reset": None if pending is None else pending.state(),
        "ordered_since": sampler.ordered_since,
    }
    return seal(state, *_POSITION)


def check_intact(state: Any) -> None:
    check_format("sampler", state, _KEYS)
    try:
        for key in _POSITION if state["size"] is None else (*_POSITION, "size"):
            whole_number(key, state[key])
    except ValueError as error:
        raise StateMismatchError(f"The sampler's state is damaged: {error} Use an earlier checkpoint.") from None
    check_seal("sampler", state, *_POSITION)
    if state["length"] is not None:
        _check_cursor(state["cursor"], state["length"])


def restored(sampler: Order, state: Mapping[str, Any]) -> Order:
    """A copy of `sampler` that stands where `state` does."""
    check_intact(state)
    saved, cursor = state["permutation"], state["cursor"]
    _require_same("sampler", state["sampler"], type(sampler).__name__)
    if not _knows(sampler, saved["algorithm"]):
        _require_same("algorithm version", saved["algorithm"], sampler.algorithm)
    _require_settings(sampler, saved["settings"], but=is_collection)
    if difference := sampler.other_history(saved):
        _require_same(*difference)
    if sampler.seed_is_explicit:
        _require_same("seed", state["rng"]["seed"], sampler.seed)

    twin = _with_saved_inputs(sampler, state)
    _use_algorithm(twin, saved["algorithm"])
    twin._seed = state["rng"]["seed"]
    twin._position.move_to(state["epoch"], cursor)
    twin._position.queue(reset=state["next_reset"] and Reset.from_state(state["next_reset"]))
    twin.ordered_since = state["ordered_since"]
    if twin.size == state["size"] and _dataset_fits(sampler, state):
        twin.load_extra_state(saved)
        _require_settings(twin, saved["settings"])  # collections only now: a sampler may bring them back itself
        if twin.size is not None:
            _check_order(twin, state)
    elif twin.size is None:
        raise StateMismatchError(
            f"The state is of {state['size']:,} samples, but this sampler has not read its dataset's columns yet. "
            "Give it to a ResumableLoader first."
        )
    elif cursor in (0, state["length"]):
        twin.ordered_since = twin.epoch + (cursor > 0)
        twin.carry_on(saved)
        _require_settings(twin, saved["settings"], but=is_digest)  # a long array changes with the dataset's size
        twin._position.move_to(twin.epoch, len(twin) if cursor else 0)
    else:
        raise StateMismatchError(
            f"The state was saved at position {cursor:,} in an epoch over {state['size']:,} samples, but the dataset "
            f"now has {twin.size:,}. Restore the dataset, {RESTART}"
        )
    return twin


def restart(sampler: Order, state: Mapping[str, Any], keep_reset: bool = False) -> None:
    """Begin the epoch of a state that does not fit afresh, on the present data."""
    moves.become(sampler, _restarted(sampler, state, keep_reset), restarted=True)


def _restarted(sampler: Order, state: Mapping[str, Any], keep_reset: bool) -> Order:
    check_intact(state)
    twin, saved = moves.trial_copy(sampler), state["permutation"]
    twin._position.move_to(state["epoch"], 0)
    twin._position.queue(reset=None)
    twin.ordered_since = twin.epoch
    moves.suggest_seed(twin, state["rng"]["seed"])
    given = Reset.from_state(state["reset"])
    same_kind = state["sampler"] == type(sampler).__name__
    if keep_reset and given and same_kind and not twin._inputs.given and _dataset_size(twin) == state["dataset_size"]:
        twin._use(twin._inputs.changed(given))
    if not same_kind or twin.size is None:
        return twin
    if _knows(twin, saved["algorithm"]):
        _use_algorithm(twin, saved["algorithm"])
    differs = state["cursor"] or differences(saved["settings"], twin.settings()) or twin.other_history(saved)
    if not differs and _digests(twin) == (saved["data"], saved["check"]):
        twin.ordered_since = state["ordered_since"]
        twin.load_extra_state(saved)
    else:
        twin.carry_on(saved)
    return twin


def _knows(sampler: Order, algorithm: int) -> bool:
    return algorithm in (sampler.algorithm, type(sampler).algorithm, *sampler.older_algorithms)


def _use_algorithm(twin: Order, algorithm: int) -> None:
    if algorithm != twin.algorithm:
        twin.algorithm = algorithm
        twin._use(twin._inputs)


def _require_settings(sampler: Order, saved: State, but: Callable[[Any], bool] = lambda setting: False) -> None:
    present = sampler.settings()
    for name in differences(saved, present):
        if not but(saved.get(name)) and not but(present.get(name)):
            _require_same(name, saved.get(name), present.get(name))


def _dataset_size(sampler: Order) -> int | None:
    """The size before any reset."""
    return sampler._built_size if sampler._inputs.dataset_size is None else sampler._inputs.dataset_size


def _dataset_fits(sampler: Order, state: Mapping[str, Any]) -> bool:
    return _dataset_size(sampler) in (None, state["dataset_size"], state["size"])


def _with_saved_inputs(sampler: Order, state: Mapping[str, Any]) -> Order:
    inputs, given = sampler._inputs, Reset.from_state(state["reset"])
    twin = moves.trial_copy(sampler)
    if not _dataset_fits(sampler, state):
        # The dataset has another size, which ends what reset() said about its samples.
        given = Reset(None, {slot: array for slot, array in given.columns.items() if not inputs.per_sample(slot)})
        inputs = inputs if inputs.dataset_size is None else replace(inputs, size=None)
    elif state["size"] is not None:
        if not sampler.column_kinds and _dataset_size(sampler) in (None, state["size"]):
            inputs = replace(inputs, size=state["size"])
        twin._built_size = state["dataset_size"]
    inputs = replace(inputs, given=given)
    if given or sampler._inputs.given or inputs.size != sampler._inputs.size or sampler.size is None:
        try:
            twin._use(inputs)
        except ValueError as error:
            raise StateMismatchError(f"The state does not fit: {error} Restore the dataset, {RESTART}") from error
    return twin


def _digests(sampler: Order) -> tuple[str, str]:
    """Of the columns and of the order. Kept, because they can cost as much as an epoch's set-up."""
    key = repr((sampler.seed, sampler.settings()))
    if key not in sampler._digests:
        sampler._digests = {key: (digest(sampler.columns), digest([sampler.size, sampler.order_check()]))}
    return sampler._digests[key]


def _check_order(twin: Order, state: Mapping[str, Any]) -> None:
    saved = state["permutation"]
    data, check = _digests(twin)
    if data != saved["data"]:
        what = " or ".join(twin.columns)
        raise StateMismatchError(
            f"The state was saved with other {what} (digest {saved['data']}, now {data}). Restore them, {RESTART}"
        )
    if check != saved["check"]:
        raise StateMismatchError(
            f"{state['sampler']} no longer gives the saved order (check value {saved['check']}, now {check}). "
            f"Restore its code and arguments, {RESTART}"
        )
    if twin.cursor:
        _check_cursor(twin.cursor, len(twin))


def _check_cursor(cursor: int, length: int) -> None:
    if cursor > length:
        raise StateMismatchError(
            f"The sampler's state is damaged: cursor is {cursor}, in an epoch of {length}. Use an earlier checkpoint."
        )


def _require_same(name: str, saved: object, present: object) -> None:
    if saved != present:
        raise StateMismatchError(
            f"The state was saved with {name} {saved!r}, but it is now {present!r}. Reset it back, {RESTART}"
        )
