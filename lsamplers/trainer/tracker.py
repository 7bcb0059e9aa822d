"""The last safe point of a run, and the part of a checkpoint that leads back to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lsamplers import ranks
from lsamplers.stored import State, check_format, check_seal, digest, seal
from lsamplers.trainer import averaging, internals
from lsamplers.trainer.buffers import Buffers, Tensors, restore_tensors
from lsamplers.trainer.early_stopping import EarlyStops
from lsamplers.trainer.feeds import Feeds, Marks
from lsamplers.trainer.gradients import PendingGradients
from lsamplers.trainer.safe_point import Owed, SafePoint
from lsamplers.trainer.snapshot import Snapshot
from lsamplers.trainer.switches import Switches

KEY = "lsamplers"
_UNSEALED = ("loaders", "per_rank", "tensors")  # the first two have seals of their own


def check_intact(saved: Any) -> None:
    check_format("run", saved, ("point", *_UNSEALED))
    check_seal("run", saved, *_UNSEALED)


def reseal(saved: Mapping[str, Any], **changes: Any) -> State:
    return seal({key: value for key, value in {**saved, **changes}.items() if key != "seal"}, *_UNSEALED)


@dataclass(frozen=True)
class _Mark:
    point: SafePoint
    feeds: Marks | None  # None between epochs, where the loaders themselves stand still
    gathered: dict[str, Any]
    sums: dict[str, internals.Sum]
    sums_by_rank: list[State]


class _Final(NamedTuple):
    """How training left things."""

    rewound: tuple[Tensors, str | None]
    parameter_versions: int
    datamodule_digest: str


class Tracker:
    def __init__(self, trainer: Any, feeds: Feeds) -> None:
        self.trainer, self.feeds = trainer, feeds
        self.buffers = Buffers(trainer.lightning_module)
        self.switches = Switches(trainer.lightning_module)
        self.early_stops = EarlyStops(trainer)
        self.gradients = PendingGradients(trainer)
        self.mark: _Mark | None = None
        self.moving = False  # the model may have changed since the mark, in a way that a resume repeats
        self.snapshot: Snapshot | None = None
        self.stopped = False  # inside an epoch, whose end Lightning is now acting out
        self._frozen: State = {}
        self._clock: float | None = None
        self._takes_changes = False
        self._unaveraged: Tensors = {}
        self._final: _Final | None = None

    def set(self, owed: Owed, feeds: Marks | None) -> None:
        """The present is a safe point. A collective where ranks have state of their own."""
        point = internals.current_point(self.trainer, owed)
        sums = internals.epoch_sums(self.trainer) if point.inside_epoch else {}
        gathered: dict[str, Any] = {}
        sums_by_rank: list[State] = []
        if ranks.process_count() > 1:
            # Without the other ranks' sums a mean is only estimated, which a scheduler must not act on.
            watched = bool(sums) and internals.plateau_watches_epoch_sum(self.trainer)
            if watched or self.feeds.any_per_rank():
                report = self.feeds.report(feeds or self.feeds.marks()), _sum_states(sums) if watched else None
                reports, all_sums = zip(*ranks.gather(report), strict=True)
                gathered, sums_by_rank = self.feeds.receive(list(reports)), list(all_sums) if watched else []
        if owed is Owed.VALIDATION and self.moving:
            self.gradients.look()
        if owed is not Owed.VALIDATION:
            self.switches.look(modes=True)
        self.mark = _Mark(point, feeds, gathered, sums, sums_by_rank)
        self.moving, self.snapshot, self._takes_changes = False, None, point.inside_epoch

    def owe_less(self, owed: Owed) -> None:
        """Part of what the last step owed has been done."""
        if self.mark is not None and not self.moving and self.mark.point.inside_epoch:
            self.mark = replace(self.mark, point=internals.current_point(self.trainer, owed))

    def keep_what_moved(self) -> None:
        """The round of hooks since the mark is complete, and will not be repeated."""
        self.moving, self.snapshot = False, None

    def begin_moving(self, *hooks: str) -> None:
        """What follows will be repeated by a resume: a step, or Lightning's round of these hooks."""
        if not self.moving:
            if hooks:
                self.take_changes(for_good=False)
            self.buffers.keep()
            self._clock = internals.seconds_since_validation(self.trainer)
            self.moving = True
        if hooks and self.snapshot is None:
            self.snapshot = Snapshot(self.trainer, self.feeds.datamodule, hooks)

    def take_changes(self, for_good: bool) -> None:
        if self.mark is not None and self.mark.feeds and self._takes_changes:
            self.mark = replace(
                self.mark, feeds=self.feeds.with_waiting_changes(self.mark.feeds, skips=not self.moving)
            )
        self._takes_changes &= not for_good

    def stop(self) -> None:
        """The run ends inside an epoch. Lightning now validates and ends it, which a resume must not count."""
        if not self.stopped:
            self._frozen = self._volatile()
            self.begin_moving("on_train_epoch_end")
            assert self.snapshot is not None
            self.snapshot.keep_model()
            self.snapshot.keep_own_entries()
            self.stopped = True

    def undo_hooks(self, checkpoint: State | None) -> bool:
        """Returns whether that was possible."""
        assert self.snapshot is not None
        unsharded = not internals.shards_parameters(self.trainer)
        lost = unsharded and self.buffers.parameters_moved() and not self.snapshot.has_parameters()
        self.snapshot.restore(checkpoint)
        restore_tensors(self.trainer.lightning_module, self.buffers.changed())
        return not lost

    def keep_unaveraged(self) -> None:
        if not self.moving:
            self._unaveraged = averaging.live_weights(self.trainer)

    def finish(self) -> None:
        """Training is over. Whatever happens to the model from here on is the user's doing, and stays."""
        self.take_changes(for_good=True)
        self._final = _Final(self._rewound(), self.buffers.parameter_versions(), self._datamodule_digest())
        if self.snapshot is not None:
            self.snapshot.drop_unchanged()

    def is_untouched(self) -> bool:
        """Whether the model and the DataModule are as training left them."""
        final = self._final
        return final is None or (
            final.parameter_versions == self.buffers.parameter_versions()
            and final.datamodule_digest == self._datamodule_digest()
        )

    def _datamodule_digest(self) -> str:
        return digest(self.feeds.datamodule.state_dict())

    def _rewound(self) -> tuple[Tensors, str | None]:
        """Tensors as they were at the mark, and why that is not enough."""
        if (final := self._final) is not None:
            return final.rewound if final.parameter_versions == self.buffers.parameter_versions() else ({}, None)
        if not self.moving or self.mark is None:
            return self._unaveraged, None
        tensors, snapshot, problem = self.buffers.changed(), self.snapshot, None
        covered = internals.shards_parameters(self.trainer) or (snapshot is not None and snapshot.has_parameters())
        if self.trainer.global_step != self.mark.point.global_step:
            problem = "an optimizer had stepped in a batch that was not finished"
        elif not covered and self.buffers.parameters_moved():
            problem = "parameters had changed in a step or hook that was not finished"
        elif self.gradients.were_added_to():
            problem = "a step that was not finished had added to the gradients of earlier ones"
        elif unsure := self.buffers.unsure_about(tensors):
            problem = f"the large buffer {unsure[0]} had changed through .data after a long time unchanged"
            tensors = {name: tensor for name, tensor in tensors.items() if name not in unsure}
        return tensors | (snapshot.changed_parameters() if snapshot else {}), problem

    def _volatile(self) -> State:
        assert self.mark is not None
        trainer, owed = self.trainer, self.mark.point.owed
        return {
            "metrics": internals.callback_metrics(trainer, owed),
            "validation_due": owed is Owed.VALIDATION and internals.validation_is_scheduled(trainer),
            "seconds_since_validation": self._clock if self.moving else internals.seconds_since_validation(trainer),
            "validation_interval": interval
            if isinstance(interval := getattr(trainer, "val_check_batch", None), int)
            else None,
            "gradients": self.gradients.saved(),
            "early_stops": self.early_stops.decided(),
            "loader_epochs": list(internals.loader_epochs(trainer)),
        }

    def freeze_volatile(self) -> None:
        """Lightning's teardown comes before some saves, and takes with it what they would ask."""
        if not self.stopped and self.mark is not None:
            self._frozen = self._volatile()

    def describe(self, run: State, problem: str | None) -> State:
        self.take_changes(for_good=False)
        mark = self.mark
        assert mark is not None
        if mark.feeds is None:
            self.feeds.refresh(strict=False)
        if not self.moving and self._final is None:
            self.switches.look(modes=False)
        tensors, moved = self._rewound()
        state = {
            **run,
            **(self._frozen or self._volatile()),
            **self.feeds.describe(mark.feeds or self.feeds.marks(), mark.gathered),
            "point": mark.point.state(),
            "stopped": self.stopped,
            "sums": mark.sums_by_rank or [_sum_states(mark.sums)],
            "tensors": tensors,
            "switches": dict(self.switches.changed),
            "inexact": problem or moved or self.feeds.unreported(mark.feeds or {}),
        }
        return reseal(state)


def _sum_states(sums: dict[str, internals.Sum]) -> State:
    return {key: each.state() for key, each in sums.items()}
