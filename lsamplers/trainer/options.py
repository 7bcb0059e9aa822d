"""What the mixin and the callback have in common."""

from collections.abc import Collection, Sized
from typing import Any, NamedTuple, Protocol

from lsamplers.core.errors import flag, one_of
from lsamplers.samplers.base import ResumableSampler


class Options(NamedTuple):
    on_mismatch: str = "error"
    exact_eval: bool = False
    pad: bool = True
    replay_rng: bool = True
    trust_stream_state: bool = False
    unmanaged_loaders: frozenset[str] = frozenset()


class LiveData(Protocol):
    """The data of the latest fit."""

    def samplers(self) -> dict[str, ResumableSampler]: ...

    def reset(self, new_size: int | Sized | None, name: str, columns: dict[str, Any]) -> bool:
        """Returns whether it is training, so that this reset counts."""


class Controls:
    """The options, which are attributes of the class or the instance:

    - `on_mismatch`: "restart" begins a fresh pass where a checkpoint does not fit the data; "error" raises.
    - `exact_eval`: share validation and test data among the ranks without repeats.
    - `pad`: fill an epoch's last step with repeats, so that all ranks have equal shapes.
    - `replay_rng`: seed the generators from the position before each fetch and each step.
    - `trust_stream_state`: resume a stream from its own `state_dict` and not by fast-forwarding.
    - `unmanaged_loaders`: names of training loaders to pass through as they are.
    """

    on_mismatch: str = "error"
    exact_eval: bool = False
    pad: bool = True
    replay_rng: bool = True
    trust_stream_state: bool = False
    unmanaged_loaders: Collection[str | int] = ()

    _lsamplers_data: LiveData | None = None
    _lsamplers_resets: tuple[tuple[int | Sized | None, str, dict[str, Any]], ...] = ()  # asked for outside a fit

    @property
    def samplers(self) -> dict[str, ResumableSampler]:
        """The live samplers of the training loaders, by name. A single loader is "train"."""
        return {} if self._lsamplers_data is None else self._lsamplers_data.samplers()

    def reset(self, new_size: int | Sized | None = None, name: str = "train", **columns: Any) -> None:
        """Resize a loader or give it new arrays: from `on_train_epoch_start` for that epoch, else for the next."""
        if self._lsamplers_data is None or not self._lsamplers_data.reset(new_size, str(name), columns):
            self._lsamplers_resets += ((new_size, str(name), columns),)


def connect(controls: Controls, data: LiveData) -> None:
    controls._lsamplers_data = data


def repeat_early_resets(controls: Controls) -> None:
    resets, controls._lsamplers_resets = controls._lsamplers_resets, ()
    for new_size, name, columns in resets:
        Controls.reset(controls, new_size, name, **columns)


def options_of(*holders: Controls) -> Options:
    """Each option from the first holder that does not leave it at its default."""
    read = [_checked(holder) for holder in holders]
    chosen = zip(Options(), *read, strict=True)
    return Options._make(next((each for each in given if each != default), default) for default, *given in chosen)


def _checked(holder: Controls) -> Options:
    names = holder.unmanaged_loaders
    return Options(
        one_of("on_mismatch", holder.on_mismatch, "error", "restart"),
        flag("exact_eval", holder.exact_eval),
        flag("pad", holder.pad),
        flag("replay_rng", holder.replay_rng),
        flag("trust_stream_state", holder.trust_stream_state),
        frozenset(map(str, [names] if isinstance(names, str | int) else names)),
    )
