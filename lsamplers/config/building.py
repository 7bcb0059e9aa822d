"""YAML to samplers and loader options. Keys and their types are read from the constructors."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, TypeVar, get_args, get_type_hints

from lsamplers.config.reading import ConfigSource, name_of, read
from lsamplers.core.errors import ConfigError
from lsamplers.loading.loader import ResumableLoader
from lsamplers.samplers.base import ResumableSampler
from lsamplers.samplers.families.basic import RandomSampler

__all__ = ["ConfigSource", "build_from_config", "sampler_from_config"]

T = TypeVar("T")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name", list: "a list"}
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
    cls: Callable[..., T], source: ConfigSource, overrides: Sequence[str], given: Mapping[str, Any]
) -> T:
    """Call `cls` with `given` and the config's keys, of which `sampler` is built first."""
    values = read(source, overrides)
    with _naming(source):
        keys = {name: kinds for name, kinds in _keys(cls).items() if name not in given}
        options = _arguments(keys, _without_sampler(values), "")
        if values.get("sampler") not in (None, "", {}):
            options["sampler"] = _sampler(values["sampler"], "sampler.", options, for_loader=True)
        return cls(**given, **options)


@contextmanager
def _naming(source: ConfigSource) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{name_of(source)}: {error}") from error


def _without_sampler(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in values.items() if key != "sampler"}


def _sampler(values: Any, path: str, options: Mapping[str, Any], for_loader: bool = False) -> ResumableSampler:
    values = dict(values) if isinstance(values, Mapping) else {"type": values}
    if "type" not in values and (near := difflib.get_close_matches("type", [str(key).lower() for key in values], 1)):
        raise ValueError(f"{path}{near[0]}: unknown key. Did you mean 'type'?")
    cls = _sampler_class(values.pop("type", None), f"{path}type")
    if cls is RandomSampler and options.get("shuffle") is False:
        raise ValueError(f"shuffle: is false, but {path}type is random. Leave it out, or use sequential.")
    keys = _keys(cls)
    arguments = _arguments(keys, values, path)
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
        elif kinds := tuple(
            kind for kind in _KINDS if kind in (hint, getattr(hint, "__origin__", None), *get_args(hint))
        ):
            keys[name] = kinds
    return keys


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
        return [_convert(item, (int, float), f"{path}[{index}]") for index, item in enumerate(value)]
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
    raise ValueError(f"{path}: must be {' or '.join(_KINDS[kind] for kind in kinds)}, but is {value!r:.60}.")
