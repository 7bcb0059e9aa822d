"""The plain data that reading changes in a foreign sampler or a stream: counts, cursors, orders and generators."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from enum import Enum
from typing import Any

import numpy as np
import torch

from lsamplers.core.bytecode import is_made_from_itself
from lsamplers.core.errors import warn_not_exact
from lsamplers.core.generators import get_state, kind_of, made, set_state
from lsamplers.core.iteration import kept_iterator
from lsamplers.core.objects import SCALARS, Slot, attributes_of, is_generator, walk
from lsamplers.core.stamps import CONTAINERS, NOT_PLAIN, stamp
from lsamplers.core.stored import State, pack, unpack

MOST_VALUES = 5_000_000  # in all that is saved of one object
_POINTER = "->"  # ends the key of such an entry


class Attributes:
    """Generators are always saved, and other data once it has been seen to change. The rest is the user's to set."""

    def __init__(self, root: object, avoid: frozenset[str] = frozenset()) -> None:
        self._root, self._avoid = root, avoid
        self._first: dict[str, tuple[str | None, Any]] | None = None  # each value's stamp, and the value
        self._changed: set[str] = set()
        self._moved: set[str] = set()  # names for other objects, also where they are back at their first
        self._follows_all = False
        self._too_large: str | None = None
        self._unsearched: str | None = None  # a container with state beyond the search's limits
        self._old_iterator: str | None = None  # that was there before any reading
        self._open_iterator: str | None = None  # at the last save

    @property
    def kept_iterator(self) -> str | None:
        path = self._old_iterator or self._open_iterator
        return path and f"keeps an iterator from one pass to the next, in {path}"

    @property
    def out_of_reach(self) -> str | None:
        """What has changed, cannot be saved, and is no cache."""
        beyond = self._unsearched and f"keeps state in more objects than are searched, in {self._unsearched}"
        return self.kept_iterator or beyond

    @property
    def unsaved(self) -> str | None:
        """What has changed and cannot be saved."""
        return self.out_of_reach or self._too_large

    def __getstate__(self) -> State:
        """For a spawned worker. The user's objects leave out what cannot be pickled, and so must this."""
        first = self._first and {
            path: (stamped, ... if stamped is NOT_PLAIN else value) for path, (stamped, value) in self._first.items()
        }
        return {**vars(self), "_first": first}

    def _slots(self, cut: set[str] | None = None) -> Iterator[tuple[Slot, str | None]]:
        """With their stamps. What lies inside plain data belongs to that."""
        plain: set[str] = set()
        for slot in walk(self._root, self._avoid, wide=True, cut=cut):
            if slot.parent in plain:
                plain.add(slot.path)
                continue
            stamped = stamp(slot.value) if slot.is_writable else NOT_PLAIN
            plain.update([slot.path] if stamped is not NOT_PLAIN else ())
            yield slot, stamped

    def _look(self) -> dict[str, tuple[str | None, Any]]:
        now = {slot.path: (stamped, slot.value) for slot, stamped in self._slots()}
        self._first = now if self._first is None else self._first
        return now

    def follow_all_changes(self) -> None:
        """From here on, whoever makes them."""
        if not self._follows_all:
            self._follows_all = True
            self._look()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Take note of what changes in this block."""
        before = None if self._follows_all else self._look()
        yield
        if before is not None:
            self._note(before, self._look())

    def _note(self, before: Mapping[str, tuple[str | None, Any]], now: Mapping[str, tuple[str | None, Any]]) -> None:
        for path, (stamped, value) in now.items():
            then, old = before.get(path, (NOT_PLAIN, None))
            if stamped is not NOT_PLAIN and stamped != then:
                self._changed.add(path)
            elif value is old and path and type(value).__module__ in ("itertools", "builtins") and _is_iterator(value):
                self._old_iterator = path
        tables = {path: value for path, (_, value) in now.items() if hasattr(type(value), "iloc")}
        replaced = [path for path, table in tables.items() if _is_another(before.get(path, (None, None))[1], table)]
        for path in replaced:
            parent, _, name = path.rpartition(".")
            owner = now[parent][1] if parent in now else self._root
            # Beside one that stays, a table is otherwise most likely made from that in each pass.
            if len(replaced) == len(tables) or is_made_from_itself(type(owner), name):
                self._too_large = f"replaces a table, which is not saved, in {path}"

    def save(self) -> State:
        cut: set[str] = set()
        slots = list(self._slots(cut))
        if self._follows_all:
            self._note(self._first or {}, {slot.path: (stamped, slot.value) for slot, stamped in slots})
        self._open_iterator = kept_iterator(self._root)
        pointers, room, generators = self._pointers(slots), MOST_VALUES, set()
        saved: State = {path + _POINTER: {"place": place} for path, place in pointers.items() if place}
        self._moved |= {path for path, place in pointers.items() if place}
        # Through a name whose object has no other place, a load would hit the object that it named first.
        astray = tuple(path + end for path, place in pointers.items() if not place for end in ".[")
        # A flag or a generator may say that such an object is there, which after a resume it is not.
        others = (slot for slot, stamped in slots if stamped is NOT_PLAIN and not pointers.get(slot.path))
        unready = {slot.parent for slot in others if self._was_made(slot)}
        for slot, stamped in (each for each in slots if not each[0].path.startswith(astray)):
            value, (first, held) = slot.value, (self._first or {}).get(slot.path, (None, None))
            if is_generator(value) and id(value) not in generators:
                generators.add(id(value))
                kind = None if slot.parent in unready else kind_of(value)
                saved[slot.path] = {"generator": pack(get_state(value)), "kind": kind}
            elif type(value) is bool and slot.parent in unready:
                continue
            elif slot.path in self._changed and stamped is not NOT_PLAIN:
                if (count := _count(value, room)) > room:
                    self._too_large = f"changes more than {MOST_VALUES:,} plain values, or other things, in {slot.path}"
                    continue
                entry = {
                    "value": pack(value),
                    "first": first,
                    "in_place": value is held,
                }
                saved[slot.path], room = {**entry, "parent": slot.parent, "key": pack(slot.key)}, room - int(count)
        # One that each pass builds anew carries nothing over.
        lasting = (slot.path for slot, _ in slots if slot.path in cut and slot.value is self._first_value(slot))
        self._unsearched = next((path for path in lasting if _items_with_state(path, saved) > 1), None)
        return saved

    def _pointers(self, slots: list[tuple[Slot, str | None]]) -> dict[str, str | None]:
        """The names that were moved to another object, each with a fixed place of that object if it has one."""
        objects = [slot for slot, stamped in slots if stamped is NOT_PLAIN and self._first is not None]
        shuffled = {
            id(at.value) for at in objects if at.path[-1] == "]" and _is_another(self._first_value(at), at.value)
        }
        names = [slot for slot in objects if slot.path[-1] != "]"]
        # A list's new order is saved as its items' values, and this item's are found only through the name.
        through = {at.path for at in names if id(at.value) in shuffled}
        self._moved |= through
        self._changed |= {slot.path for slot, stamped in slots if slot.parent in through and stamped is not NOT_PLAIN}
        moved = {at.path: at for at in names if at.value is not self._first_value(at) or at.path in self._moved}
        homes = {id(at.value): at.path for at in objects if at.path not in moved and at.parent not in moved}
        return {
            path: homes.get(id(slot.value))
            for path, slot in moved.items()
            if id(slot.value) in homes or id(self._first_value(slot)) in homes
        }

    def _first_value(self, slot: Slot) -> Any:
        return (self._first or {}).get(slot.path, (None, None))[1]

    def _was_made(self, slot: Slot) -> bool:
        was_empty = self._first is not None and self._first_value(slot) is None
        return was_empty and slot.value is not None and not is_generator(slot.value)

    def load(self, saved: Mapping[str, Any]) -> None:
        if not saved:
            return
        self._look()
        slots = self._point(
            {key.removesuffix(_POINTER): each["place"] for key, each in saved.items() if "place" in each}
        )
        for path, entry in (each for each in saved.items() if "place" not in each[1]):
            if "generator" in entry:
                if path in slots and is_generator(slots[path].value):
                    set_state(slots[path].value, unpack(entry["generator"]))
                elif entry.get("kind") and (empty := slots.get(path)) and empty.value is None and empty.is_writable:
                    empty.table[empty.key] = made(entry["kind"], unpack(entry["generator"]))
            elif (slot := slots.get(path) or self._new_slot(path, entry, slots)) and self._fits(slot, entry):
                slot.table[slot.key] = _filled(slot.value, unpack(entry["value"]), entry["in_place"])
                self._changed.add(path)
                self._first = {**(self._first or {}), path: (entry["first"], slot.value if entry["in_place"] else None)}
            elif slot is not None and entry["in_place"]:  # one that each pass replaces may begin as anything
                warn_not_exact(
                    f"{type(self._root).__name__}{path} began with other values", "Build it from a fixed seed"
                )

    def _point(self, pointers: Mapping[str, str]) -> dict[str, Slot]:
        """Move those names first, so that each path leads where it did. Returns the slots as they then are."""
        slots = {slot.path: slot for slot in walk(self._root, self._avoid, wide=True)}
        self._moved |= pointers.keys()
        for path, place in pointers.items():
            parent, _, name = path.rpartition(".")
            slot = slots.get(path) or self._new_slot(path, {"parent": parent, "key": pack(name)}, slots)
            if slot is not None and slot.is_writable and place in slots:
                slot.table[slot.key] = slots[place].value
        return self._point({}) if pointers else slots

    def _new_slot(self, path: str, entry: Mapping[str, Any], slots: Mapping[str, Slot]) -> Slot | None:
        """For a value that reading has added."""
        parent, key = entry["parent"], unpack(entry["key"])
        owner = self._root if parent == "" else slots[parent].value if parent in slots else None
        table = attributes_of(owner) if path.endswith(f".{key}") else owner
        return Slot(path, table, key, parent) if owner is not None and isinstance(table, dict) else None

    def _fits(self, slot: Slot, entry: Mapping[str, Any]) -> bool:
        """A list that began otherwise than it did then is other data, of which at most the order comes back."""
        value, first = unpack(entry["value"]), (self._first or {}).get(slot.path, (None,))[0]
        if not slot.is_writable or isinstance(value, (*SCALARS, Enum)) or first == entry["first"]:
            return slot.is_writable
        return sorted(map(repr, _members(value))) == sorted(map(repr, _members(slot.value)))


def _items_with_state(container: str, saved: State) -> int:
    """Where several that were searched have some, so will those that were not."""
    return len({path[: path.index("]", len(container))] for path in saved if path.startswith(container + "[")})


def _is_another(old: object, new: object) -> bool:
    return old is not None and old is not new


def _is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


def _count(value: Any, most: int) -> float:
    """How many values it holds. What is not plain counts as too many."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return float(np.prod(value.shape))
    if not isinstance(value, CONTAINERS):
        return 1 if isinstance(value, (*SCALARS, Enum)) else np.inf
    if len(value) > most or set(map(type, items := [*value.items()] if isinstance(value, dict) else value)) <= {
        int,
        str,
    }:
        return len(value)
    return sum(_count(item, most) for item in items)


def _members(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if not isinstance(value, CONTAINERS):
        yield value
        return
    for item in value.values() if isinstance(value, dict) else value:
        yield from _members(item)


def _filled(live: Any, value: Any, in_place: bool) -> Any:
    """The value, in the container that is there if reading changed that in place: the user may hold it too."""
    if isinstance(live, dict) and isinstance(value, dict):
        items = {key: _filled(live.get(key), item, in_place) for key, item in value.items()}
        target = live if in_place else copy(live)
        target.clear()
        target.update(items)
        return target
    if isinstance(value, torch.Tensor) and isinstance(live, torch.Tensor):
        value = value.to(live.device)
    same_shape = type(live) is type(value) and getattr(live, "shape", None) == getattr(value, "shape", None)
    if in_place and same_shape and isinstance(live, list | np.ndarray | torch.Tensor) and getattr(live, "ndim", 1):
        live[:] = value
        return live
    return value
