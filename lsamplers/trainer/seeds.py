"""A run's global seeds, from which those of its loaders and steps are derived."""

import torch

from lsamplers import ranks
from lsamplers.permutation import derive_key
from lsamplers.seeding import distinct_seeds, own_seed, seed_step
from lsamplers.stored import State


def _of_all_ranks() -> list[int]:
    return distinct_seeds(ranks.gather(torch.initial_seed()))


class Seeds:
    def __init__(self, saved: State | None = None) -> None:
        self._data: list[int] = saved["data_seeds"] if saved else []
        self._steps: list[int] = saved["step_seeds"] if saved else []
        self._own: int | None = None

    def for_data(self) -> list[int]:
        self._data = self._data or _of_all_ranks()
        return self._data

    def settle_steps(self, only_if_saved: bool = False) -> None:
        """Later than the data's, because users give each rank its own seed as late as `on_train_start`."""
        if self._steps or not only_if_saved:
            self._steps = self._steps or _of_all_ranks()
            self._own = own_seed(self._steps, ranks.process_rank())

    def apply(self, *place: int | str) -> None:
        if self._own is not None:
            seed_step(derive_key(self._own, *place))

    def state(self) -> State:
        return {"data_seeds": self._data, "step_seeds": self._steps}
