"""What the user's methods do with attributes, as far as their bytecode tells. None of them is run."""

import dis
from collections.abc import Iterable, Iterator
from functools import lru_cache
from inspect import unwrap
from types import CodeType, FunctionType

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_VALUE")  # a statement, or its condition
_LOGGING = {"log", "log_dict", "log_metrics", "add_scalar", "info", "debug", "print"}


def _codes(member: object) -> list[CodeType]:
    """Of a method or a property, with the functions inside it."""
    function = member.fget if isinstance(member, property) else member
    function = unwrap(function) if callable(function) and not isinstance(function, type) else None
    codes = [function.__code__] if type(function) is FunctionType else []
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is CodeType]
    return codes


@lru_cache(maxsize=4096)
def _read_by(code: CodeType) -> frozenset[str]:
    """Not where a statement only updates an attribute, as a tally does, or only logs it."""
    read, in_statement = set[str](), set[str]()
    for each in dis.get_instructions(code):
        if each.opname in _LOADS or (each.opname == "LOAD_GLOBAL" and each.argval == "print"):
            in_statement.add(each.argval)
        elif each.opname.startswith(_ENDS):
            is_logging = each.opname == "POP_TOP" and not in_statement.isdisjoint(_LOGGING)
            read |= set() if is_logging else in_statement - {each.argval if each.opname == "STORE_ATTR" else None}
            in_statement = set()
    return frozenset(read | in_statement)


def names_read(kinds: set[type], methods: Iterable[str]) -> set[str]:
    """By these methods of any of the classes, and by the methods that they name in turn."""
    names, new = set[str](), set(methods)
    while new:
        names |= new
        members = (vars(kind)[name] for kind in kinds for name in new.intersection(vars(kind)))
        new = {name for member in members for code in _codes(member) for name in _read_by(code)} - names
    return names


def is_made_from_itself(kind: type, name: str) -> bool:
    """Whether some method reads that attribute first, and then sets it."""
    codes = (code for base in kind.__mro__ for member in vars(base).values() for code in _codes(member))
    uses = (list(_uses(code, name)) for code in codes if name in code.co_names)
    return any(each and each[0] in _LOADS and "STORE_ATTR" in each for each in uses)


def _uses(code: CodeType, name: str) -> Iterator[str]:
    return (each.opname for each in dis.get_instructions(code) if "_ATTR" in each.opname and each.argval == name)
