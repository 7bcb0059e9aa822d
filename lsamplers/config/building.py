"""YAML to samplers and loader options. Keys and their types are read from the constructors."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from lsamplers.config.reading import ConfigSource, name_of, read
from lsamplers.core.errors import ConfigError
from lsamplers.core.stored import State
from lsamplers.loading.loader import ResumableLoader
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.families.basic import RandomSampler

__all__ = ["ConfigSource", "build_from_config", "sampler_from_config"]

T = TypeVar("T")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a name",
    list: "a list",
    dict: "a mapping",
}
_COLLECTIONS = {Sequence: list, tuple: list, Mapping: dict}
_Names = list[str]  # among a key's kinds, it says what the list holds
# A DataModule's keys that are not the loader's.
EVALUATION_KEYS: dict[str, tuple[Any, ...]] = {"exact_eval": (bool,), "eval_batch_size": (int,)}


def sampler_from_config(source: ConfigSource, overrides: Sequence[str] = ()) -> ResumableSampler:
    """The sampler of a config, or of its `sampler:` mapping alone."""
    values = read(source, overrides)
    with _naming(source):
        if "sampler" not in values:
            return _sampler(values, "", {})
        options = _arguments(_keys(ResumableLoader) | EVALUATION_KEYS, _without_sampler(values), "")
        return _sampler(values["sampler"], "sampler.", options)


def build_from_config(
    cls: Callable[..., T], source: ConfigSource, overrides: Sequence[str], given: State, keywords: State | None = None
) -> T:
    """Call `cls` with `given` and the config's keys, of which `sampler` is built first.

    `keywords` take the place of the config's keys. Those that `cls` does not take are the sampler's.
    """
    values, keywords = read(source, overrides), keywords or {}
    own = {name: value for name, value in keywords.items() if name in _parameters(cls)}
    passed_on = {name: value for name, value in keywords.items() if name not in own}
    with _naming(source):
        keys = {name: kinds for name, kinds in _keys(cls).items() if name not in given}
        options = _arguments(keys, _without_sampler(values), "") | own
        has_sampler = "sampler" not in own and values.get("sampler") not in (None, "", {})
        taken = _parameters(cls) | (_parameters(_typed(values["sampler"], "sampler.")[0]) if has_sampler else {})
        if unknown := next((name for name in passed_on if name not in taken), None):
            raise ValueError(
                f"{unknown} was passed as a keyword, but is no argument of {cls.__name__} or of the config's sampler. "
                f"{_suggest(unknown, taken)}"
            )
        if has_sampler:
            options["sampler"] = _sampler(values["sampler"], "sampler.", options, for_loader=True, given=passed_on)
        return cls(**given, **options)


@contextmanager
def _naming(source: ConfigSource) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{name_of(source)}: {error}") from error


def _without_sampler(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in values.items() if key != "sampler"}


def _typed(values: Any, path: str) -> tuple[type[ResumableSampler], dict[Any, Any]]:
    """The class that a `sampler:` entry names, and its other keys."""
    values = dict(values) if isinstance(values, Mapping) else {"type": values}
    if "type" not in values and (near := difflib.get_close_matches("type", [str(key).lower() for key in values], 1)):
        raise ValueError(f"{path}{near[0]}: unknown key. Did you mean 'type'?")
    return _sampler_class(values.pop("type", None), f"{path}type"), values


def _sampler(
    values: Any, path: str, options: State, for_loader: bool = False, given: State | None = None
) -> ResumableSampler:
    cls, values = _typed(values, path)
    if cls is RandomSampler and options.get("shuffle") is False:
        raise ValueError(f"shuffle: is false, but {path}type is random. Leave it out, or use sequential.")
    keys = _keys(cls)
    arguments = _arguments(keys, values, path) | (given or {})
    # A loader passes these on by itself, except to a sampler that cannot be built without.
    inherits = {
        "seed": not for_loader,
        "batch_size": "max_tokens" not in arguments and (cls.yields_batches or not for_loader),
    }
    arguments = {
        name: options[name] for name in inherits if inherits[name] and name in keys and name in options
    } | arguments
    for name, parameter in _parameters(cls).items():
        if parameter.default is parameter.empty and name not in arguments:
            raise ValueError(f"{path}{name}: missing. {cls.__name__} needs it.")
    try:
        return cls(**arguments)
    except ValueError as error:
        starts_with_key = re.split(r"\W", str(error))[0] in keys
        raise ValueError(f"{path}{error}" if starts_with_key or not path else f"{path[:-1]}: {error}") from error


def _plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()).removesuffix("sampler")


def _subclasses(cls: type[ResumableSampler]) -> Iterator[type[ResumableSampler]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _sampler_class(name: Any, path: str) -> type[ResumableSampler]:
    # By full name, so that a class defined again (as in a notebook) replaces itself.
    classes = {(cls.__module__, cls.__qualname__): cls for cls in _subclasses(ResumableSampler)}.values()
    usable = [cls for cls in classes if not cls.__name__.startswith("_") and "sampler" not in _parameters(cls)]
    found = [cls for cls in usable if isinstance(name, str) and _plain_name(cls.__name__) == _plain_name(name)]
    found = [cls for cls in found if cls.__module__.startswith("lsamplers.")] or found
    if len(found) > 1:
        raise ValueError(f"{path}: {name!r} could be any of {found}. Rename all but one.")
    if not found:
        names = {re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__.removesuffix("Sampler")).lower() for cls in usable}
        raise ValueError(
            f"{path}: {'missing' if name in (None, '') else f'{name!r} is no sampler'}. {_suggest(name, names)}"
        )
    return found[0]


def _suggest(name: Any, valid: Iterable[str]) -> str:
    valid = sorted(valid)
    near = difflib.get_close_matches(str(name).lower(), valid, 1, cutoff=0.5)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(valid)}."


def _parameters(cls: Any) -> dict[str, inspect.Parameter]:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters) and cls.__base__ is not object
    return (_parameters(cls.__base__) if passes_on and cls is not ResumableSampler else {}) | named


def _keys(cls: Any) -> dict[str, tuple[Any, ...]]:
    """The arguments that a config can give, with the kinds of value that each takes. No kinds means any."""
    keys: dict[str, tuple[Any, ...]] = {}
    for name, parameter in _parameters(cls).items():
        hint = parameter.annotation
        if isinstance(hint, str):
            hint = get_type_hints(cls.__init__).get(name, Any)
        if hint is parameter.empty:
            hint = type(parameter.default) if type(parameter.default) in (bool, str) else Any
        if name in getattr(cls, "column_kinds", ()):
            keys[name] = (str, list)
        elif hint is Any:
            keys[name] = ()
        elif kinds := _kinds_of(hint):
            keys[name] = kinds
    return keys


def _kinds_of(hint: Any) -> tuple[Any, ...]:
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType, Annotated) else (hint,)
    found = {_COLLECTIONS.get(origin := get_origin(each) or each, origin) for each in choices}
    names = any(get_origin(each) in (list, Sequence) and get_args(each) == (str,) for each in choices)
    return (*(kind for kind in _KINDS if kind in found), *[_Names] * names)


def _arguments(keys: Mapping[str, tuple[Any, ...]], values: Mapping[Any, Any], path: str) -> dict[str, Any]:
    for key in values:
        if key not in keys:
            raise ValueError(f"{path}{key}: unknown key. {_suggest(key, [*keys, 'type' if path else 'sampler'])}")
    present = {key: value for key, value in values.items() if value not in (None, "")}
    return {key: _convert(value, keys[key], f"{path}{key}") for key, value in present.items()}


def _convert(value: Any, kinds: tuple[Any, ...], path: str) -> Any:
    text = str(value).strip()
    if isinstance(value, list | tuple) and list in kinds:
        if path.endswith("labels"):
            return list(value)
        inner = (str,) if _Names in kinds else (int, float)
        return [_convert(item, inner, f"{path}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict) and dict in kinds:
        return _convert_mapping(value, path)
    if bool in kinds and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _NUMBER.fullmatch(text) and (int in kinds or float in kinds or not kinds):
        number = Decimal(text.replace("_", ""))
        if number == int(number) and (int in kinds or not (kinds or isinstance(value, float))):
            return int(number)
        if float in kinds or not kinds:
            return float(number)
    if not kinds or (str in kinds and isinstance(value, str)):
        return value
    wanted = " or ".join(_KINDS[kind] for kind in kinds if kind in _KINDS)
    raise ValueError(f"{path}: must be {wanted}, but is {value!r:.60}.")


def _convert_mapping(values: dict[Any, Any], path: str) -> dict[Any, Any]:
    """An override writes the key 1000 as "1000" beside it, so the last spelling of a number counts."""
    converted = {_convert(key, (), path): _convert_any(item, f"{path}.{key}") for key, item in values.items()}
    return {key: item for key, item in converted.items() if item is not None}


def _convert_any(value: Any, path: str) -> Any:
    return [_convert_any(item, path) for item in value] if isinstance(value, list) else _convert(value, (), path)
