"""Batches of a few classes with m samples each, for metric learning."""

from typing import Any, ClassVar

import numpy as np

from lsamplers.core.errors import one_of, optional_count, whole_number
from lsamplers.core.permutation import Indices, random_bits, runs_of
from lsamplers.samplers import moves
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.columns import Column, Groups, read_labels
from lsamplers.samplers.families.class_deals import Deal, deal_by_halving, deal_equally, fill_turns
from lsamplers.samplers.families.passes import in_hands


class MPerClassSampler(ResumableSampler):
    """Single indices. Each run of `batch_size` holds `batch_size / m` distinct classes with `m` samples each.

    Classes and their samples are dealt like cards, not drawn, so every sample appears within `coverage_batches`, which
    is the default epoch. With `balance="classes"` all classes come equally often, and on long-tailed data that epoch is
    many times the dataset. With `balance="samples"` large classes come more often, and it is as short as it can be.
    """

    column_kinds: ClassVar = {"labels": Column("labels", read_labels)}

    def __init__(
        self,
        labels: Any,
        m: int,
        batch_size: int | None = None,
        epoch_size: int | None = None,
        *,
        balance: str = "classes",
        seed: int | None = None,
    ) -> None:
        self.m = whole_number("m", m, low=1)
        self.batch_size = optional_count("batch_size", batch_size)
        self.epoch_size = optional_count("epoch_size", epoch_size)
        self.balance = one_of("balance", balance, "classes", "samples")
        self._batch_size_is_explicit = batch_size is not None
        if labels is None:
            raise ValueError("labels is None. Pass one label per sample, or the name of a dataset column.")
        self._check_batch_size()
        super().__init__(seed=seed, labels=labels)

    def prepare(self) -> None:
        self._classes = Groups.of(self.columns["labels"])
        self._count_batches()

    @property
    def coverage_batches(self) -> int:
        """The number of batches after which every sample is sure to have appeared."""
        self._known_size()
        return self._coverage

    def epoch_length(self) -> int:
        batch = self._per_batch * self.m
        self._check_epoch_size(batch)
        return (self.epoch_size // batch if self.epoch_size else self._coverage) * batch

    def positions_per_batch(self, batch_size: int | None) -> int | None:
        if batch_size is not None and batch_size != self.batch_size:
            if self._batch_size_is_explicit:
                raise ValueError(
                    f"The loader's batch_size is {batch_size}, but MPerClassSampler's is {self.batch_size}. "
                    "Make them equal, or leave the sampler's out."
                )
            if self.cursor:
                raise ValueError(
                    f"batch_size cannot become {batch_size} inside an epoch, whose order depends on it. Reset first."
                )
            trial = moves.trial_copy(self)
            trial.batch_size = batch_size
            trial._check_batch_size()
            if trial.size is not None:
                trial._count_batches()
            moves.become(self, trial)
        return self.batch_size

    def order(self, epoch: int, positions: Indices) -> Indices:
        groups = positions // self.m
        member = positions - groups * self.m
        first_of_group, group_of = runs_of(groups)
        groups = groups[first_of_group]
        batches = groups // self._per_batch
        first, row = runs_of(batches)
        per_epoch = len(self) // (self._per_batch * self.m)
        # An epoch long enough to cover everything needs a deal of its own to be sure of it.
        key, skipped = (self.key(epoch), 0) if per_epoch >= self._coverage else (self.key("run"), epoch * per_epoch)
        classes, turns, deals = self._deal(batches[first] + skipped, key)
        cell = groups + (row - batches) * self._per_batch
        classes, slots = classes.ravel()[cell], (turns.ravel()[cell] * self.m)[group_of] + member
        keys = random_bits(random_bits(key ^ 1, deals)[row], classes)
        within = in_hands(slots, self._classes.sizes[classes][group_of], keys[group_of], self.m)
        within += self._classes.starts[classes][group_of]
        return self._classes.members[within]

    def order_check(self) -> Any:
        # Planning a whole deal only for this would double the cost of a resume.
        return super().order_check() if self.balance == "classes" else [self.key("run"), self._coverage]

    def _deal(self, batches: Indices, key: int) -> tuple[Indices, Indices, Indices]:
        """Classes and turns, and the number of the deal that each batch belongs to."""
        if self.balance == "classes":
            return *deal_equally(batches, len(self._classes.sizes), self._per_batch, key), np.zeros_like(batches)
        deals, batches = np.divmod(batches, self._coverage)
        classes, turns = np.empty((2, len(batches), self._per_batch), np.int64)
        for deal in np.unique(deals).tolist():
            chosen = deals == deal
            classes[chosen], turns[chosen] = (part[batches[chosen]] for part in self._planned(key ^ (deal << 1)))
        return classes, turns, deals

    def _planned(self, key: int) -> Deal:
        if key not in self._plans:
            self._plans.clear()
            turns = fill_turns(self._groups_needed(), self._coverage, self._per_batch)
            self._plans[key] = deal_by_halving(turns, self._coverage, self._per_batch, key)
        return self._plans[key]

    def _groups_needed(self) -> Indices:
        return -(-self._classes.sizes // self.m)

    def _check_batch_size(self) -> None:
        if self.batch_size is not None and self.batch_size % self.m:
            raise ValueError(f"batch_size is {self.batch_size}, which m={self.m} does not divide. Choose a multiple.")
        self._check_epoch_size(self.batch_size or self.m)

    def _check_epoch_size(self, batch: int) -> None:
        if self.epoch_size is not None and self.epoch_size < batch:
            raise ValueError(f"epoch_size is {self.epoch_size}, less than one batch of {batch}. Raise it.")

    def _count_batches(self) -> None:
        needed = self._groups_needed()
        classes, most = len(needed), int(needed.max())
        self._per_batch = self.batch_size // self.m if self.batch_size else classes
        if classes < self._per_batch:
            raise ValueError(
                f"A batch_size of {self.batch_size} with m={self.m} needs {self._per_batch} classes, but the labels "
                f"have {classes}. Lower batch_size or raise m."
            )
        groups = most * classes if self.balance == "classes" else int(needed.sum())
        self._coverage = max(most, -(-groups // self._per_batch))
        self._plans: dict[int, Deal] = {}
