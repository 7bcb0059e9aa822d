"""All training loaders of a run: building them, following the DataModule, saving and loading them."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from lsamplers import ranks
from lsamplers.errors import StateMismatchError
from lsamplers.loading import loader_state
from lsamplers.loading.loader import ResumableLoader
from lsamplers.loading.reader import Reader
from lsamplers.samplers.state import RESTART
from lsamplers.stored import State
from lsamplers.trainer.feed import Feed, FeedMark
from lsamplers.trainer.following import Attributes
from lsamplers.trainer.structure import map_loaders

Marks = dict[str, FeedMark]


class Feeds:
    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        self.by_name: dict[str, Feed] = {}
        self.mode = "max_size_cycle"
        self.attributes = Attributes(datamodule, {})
        self._sent: dict[str, tuple[Any, ...]] = {}
        self._received: dict[tuple[int, str], State] = {}

    def __iter__(self) -> Iterator[Feed]:
        return iter(self.by_name.values())

    def loaders(self) -> dict[str, ResumableLoader]:
        return {name: feed.loader for name, feed in self.by_name.items()}

    def replace(self, structure: Any, loaders: dict[str, ResumableLoader], mode: str, run: Any, follow: bool) -> Any:
        """The structure with a feed for each loader. With `follow`, later changes to the DataModule reach them."""
        for feed in self:
            feed.release()
        self.by_name, self.mode, self._sent = {name: Feed(name, each, run) for name, each in loaders.items()}, mode, {}
        self.attributes = Attributes(self.datamodule, loaders if follow else {})
        return (
            map_loaders(lambda name, loader: self.by_name.get(name, loader), structure, "train")
            if loaders
            else structure
        )

    def shown(self, structure: Any) -> Any:
        if not self.by_name:
            return structure
        return map_loaders(lambda _, feed: feed.loader if isinstance(feed, Feed) else feed, structure, "train")

    def refresh(self, strict: bool) -> None:
        """Take note of changed data. Unless `strict`, a hook may yet bring the arrays that go with it."""
        with suppress(*(() if strict else (ValueError,))):
            self.attributes.pass_on_batch_size()
            for feed in self:
                feed.loader.reader.refresh()

    def replays_rng(self) -> bool:
        return not self.by_name or any(feed.loader.reader.replay_rng for feed in self)

    def marks(self) -> Marks:
        return {name: feed.mark() for name, feed in self.by_name.items()}

    def with_waiting_changes(self, marks: Marks, skips: bool) -> Marks:
        """Marks with the resets that hooks have asked for since, which a resume will not ask for again."""
        self.attributes.pass_on_batch_size()
        for name, mark in marks.items():
            live = self.by_name[name].loader
            if live.reader.sampler.held:
                live.reader.refresh()
            mark.reader.copy_waiting_changes(live.reader)
        return {
            name: mark._replace(skipping=self.by_name[name].loader.skipping) if skips else mark
            for name, mark in marks.items()
        }

    def batch_index(self) -> int | None:
        """Lightning's batch index for where the loaders stand, such that the epoch ends when they do."""
        lengths = [feed.length() for feed in self]
        if None in lengths or not lengths:
            return None
        pick = min if self.mode == "min_size" else max
        left = pick((len(feed) - feed.done for feed in self if not feed.cycles), default=0)
        return max(0, pick(map(len, self)) - left)

    # Saving

    def any_per_rank(self) -> bool:
        return any(feed.loader.reader.per_rank for feed in self)

    def report(self, marks: Marks) -> State:
        """What this rank tells the others about loaders with data of its own. The bulk is sent only when it changed."""
        report = {}
        for name, mark in marks.items():
            reader = mark.reader
            if reader.per_rank:
                same = reader.sampler.held and self._was_sent(name, reader)
                report[name] = (None if same else _state(mark), reader.sampler.cursor, reader.progress())
                self._sent[name] = reader.sampler.held, *reader.revision()
        return report

    def _was_sent(self, name: str, reader: Reader) -> bool:
        return name in self._sent and all(map(_same, self._sent[name], (reader.sampler.held, *reader.revision())))

    def unreported(self, marks: Marks) -> str | None:
        """Why the other ranks' states are out of date, judging by this rank's."""
        for name, mark in marks.items():
            if name in self._sent and mark.reader.sampler.held and not self._was_sent(name, mark.reader):
                return (
                    f"loader {name!r} had just been reset, and each rank's reset is gathered only after the next step"
                )
        return None

    def receive(self, reports: list[State]) -> dict[str, list[tuple[State, int, State]]]:
        received: dict[str, list[tuple[State, int, State]]] = {}
        for process, report in enumerate(reports):
            for name, (state, cursor, progress) in report.items():
                self._received[process, name] = state or self._received[process, name]
                received.setdefault(name, []).append((self._received[process, name], cursor, progress))
        return received

    def describe(self, marks: Marks, gathered: Mapping[str, list[tuple[State, int, State]]]) -> State:
        per_rank = {}
        for name, reports in gathered.items():
            states = [loader_state.moved(*report) for report in reports]
            per_rank[name] = list({state["rank"]: state for state in states}.values())  # one per data-parallel rank
        return {
            "loaders": {name: _state(mark) for name, mark in marks.items()},
            "per_rank": per_rank,
            "passes": {name: list(mark[1:]) for name, mark in marks.items()},
        }

    def load(self, saved: Mapping[str, Any], reloaded: bool, quiet: bool = False) -> bool:
        """Returns whether the batches are cut as they were, so that Lightning's batch index still holds."""
        states = saved["loaders"]
        if states.keys() != self.by_name.keys() and not reloaded and self.datamodule.on_mismatch != "restart":
            raise StateMismatchError(
                f"The checkpoint has the loaders {list(states)}, but there are now {list(self.by_name)}. "
                f"Restore them, {RESTART}"
            )
        unchanged, problem = states.keys() == self.by_name.keys(), None
        try:
            with warnings.catch_warnings():
                if quiet or ranks.process_rank():
                    warnings.simplefilter("ignore")
                for name in (name for name in self.by_name if name in states):
                    unchanged &= self._load_one(self.by_name[name], saved, reloaded)
        except StateMismatchError as error:
            problem = error
        # A rank must not go on alone and wait for one that has failed.
        outcomes = ranks.gather((unchanged, problem and str(problem)))
        if message := next((message for _, message in outcomes if message), None):
            raise problem or StateMismatchError(message)
        self.attributes.show_batch_size()
        if all(fitted for fitted, _ in outcomes):
            return True
        for feed in self:
            feed.done = ranks.largest(feed.loader.reader.batches_done())
        return False

    def _load_one(self, feed: Feed, saved: Mapping[str, Any], reloaded: bool) -> bool:
        loader, by_rank = feed.loader, saved["per_rank"].get(feed.name, ())
        state = next((each for each in by_rank if each["rank"] == loader.rank), saved["loaders"][feed.name])
        fitted = loader.load(state, f"Loader {feed.name!r}", reloaded)
        feed.done, feed.cycles, loader.skipping = saved["passes"][feed.name][:3] if fitted else (0, 0, 0)
        return (
            fitted
            and (state["batch_size"], state["world_size"]) == (loader.reader.batch_size, loader.world_size)
            and (state["batches"] in (None, loader.reader.length()))
        )


def _state(mark: FeedMark) -> State:
    return loader_state.describe(mark.reader, [0], 0)


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is int and one == other)
