"""The one owner of whatever we replace on somebody else's objects."""

from contextlib import ExitStack
from functools import cache
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """Closing it puts everything back, last first."""

    def replace(self, owner: object, name: str, value: object) -> None:
        attributes = vars(owner)
        self.callback(_put_back, attributes, name, attributes.get(name, _ABSENT))
        attributes[name] = value

    def graft(self, thing: object, ours: type) -> None:
        """Make `thing` an instance of `ours` too, whose methods then come first."""
        theirs: type = type(thing)
        self.callback(setattr, thing, "__class__", theirs)
        thing.__class__ = subclass(ours, theirs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, ()


def _put_back(attributes: dict[str, Any], name: str, value: object) -> None:
    attributes.pop(name, None)
    if value is not _ABSENT:
        attributes[name] = value


@cache
def subclass(ours: type, theirs: type) -> type:
    # Python only swaps an object's class for one whose first base leads to its own.
    return type(theirs.__name__, (type("Layout", (theirs,), {}), ours, theirs), {})


class Grafted:
    """Pickled as Lightning's own class, without our attributes. The process that takes it attaches again."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        theirs = {name: value for name, value in vars(self).items() if not name.startswith("lsamplers_")}
        return _bare, (lightnings_class(self),), theirs


def lightnings_class(grafted: object) -> Any:
    return type(grafted).__bases__[-1]


def _bare(cls: type) -> Any:
    return object.__new__(cls)
