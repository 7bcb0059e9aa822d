"""From a file, dict or DictConfig to plain values, within limits that are checked before anything expands."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lsamplers.core.errors import ConfigError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | DictConfig

_MAX_BYTES, _MAX_NODES, _MAX_DEPTH = 1_000_000, 10_000, 20
_TOO_LARGE = f"It expands to more than {_MAX_NODES:,} values. Name a dataset column in place of a long list."
_YAML_ODDITY = re.compile(r"[-+]?(0[0-7_]{2,}|[1-9][0-9]*(:[0-5]?[0-9])+)")  # octal and base 60


def name_of(source: ConfigSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the config"


def read(source: ConfigSource, overrides: Sequence[str]) -> dict[Any, Any]:
    try:
        config = _open(source)
        for override in [overrides] if isinstance(overrides, str) else overrides:
            _override(config, override)
        _check_values(OmegaConf.to_container(config, resolve=False))
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except (OSError, ValueError, RecursionError, AssertionError, yaml.YAMLError, OmegaConfBaseException) as error:
        key = getattr(error, "full_key", None)
        reason = f"{key}: {str(error).splitlines()[0]}" if key else " ".join(str(error).split())
        if isinstance(error, yaml.scanner.ScannerError):
            reason += ". Look there for a tab, a no-break space or a stray character."
        reason = re.sub(r'in "<(byte string|file)>", ', "at ", reason)
        raise ConfigError(f"{name_of(source)}: {reason or 'It must be a mapping of keys to values.'}") from error
    assert isinstance(values, dict)
    return values


def _open(source: ConfigSource) -> DictConfig:
    config: Any
    if isinstance(source, DictConfig):
        config = _copy_with_parents(source)
        OmegaConf.set_readonly(config, False)
        OmegaConf.set_struct(config, False)
    elif isinstance(source, Mapping):
        _check_values(source)
        config = OmegaConf.create(dict(source))
    elif isinstance(source, str | os.PathLike):
        with Path(source).expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        _check_yaml(content)
        config = OmegaConf.load(io.BytesIO(content))
        if not config:
            raise ValueError("The file is empty. Give it at least one key, such as batch_size.")
    else:
        raise ValueError(f"source must be a path, a dict or a DictConfig, but is a {type(source).__name__}.")
    if not isinstance(config, DictConfig):
        raise ValueError("It must be a mapping of keys to values, and not a list.")
    return config


def _copy_with_parents(node: Any) -> Any:
    """A plain copy keeps the original's parent, so `${data.batch_size}` would not see an override."""
    parent, key = node._get_parent(), node._key()
    is_child = isinstance(parent, DictConfig | ListConfig) and parent._get_node(key, validate_access=False) is node
    return _copy_with_parents(parent)[key] if is_child else node.copy()


def _override(config: DictConfig, override: object) -> None:
    key, equals, value = str(override).partition("=")
    if not isinstance(override, str) or not equals or not re.fullmatch(r"\w+(\.\w+|\[\d+\])*", key.strip()):
        raise ValueError(f"The override {override!r} must look like key=value, for example sampler.m=8.")
    try:
        _check_yaml(value.encode())
        if key.strip().startswith("sampler.") and isinstance(config.get("sampler"), str):
            config.sampler = {"type": config.sampler}
        config.merge_with_dotlist([f"{key.strip()}={value}"])
    except (ValueError, LookupError, TypeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise ValueError(f"The override {override!r:.80} cannot be applied: {error}") from error


def _check_yaml(content: bytes) -> None:
    """Count what anchors would expand to. OmegaConf 2.3 has no limit of its own."""
    if len(content) > _MAX_BYTES:
        raise ValueError("It is larger than 1 MB. Name a dataset column in place of a long list.")
    nodes, anchors = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            nodes += anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
            anchors[event.anchor], nodes = _MAX_NODES, nodes + 1  # an alias inside its own anchor has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = nodes - before
        elif isinstance(event, yaml.ScalarEvent):
            nodes += 1
            if not event.style and _YAML_ODDITY.fullmatch(event.value):
                raise ValueError(
                    f"YAML does not read {event.value} as a decimal number. Leave out the leading 0 or the colon."
                )
        if nodes > _MAX_NODES or len(opened) > _MAX_DEPTH:
            raise ValueError(_TOO_LARGE if nodes > _MAX_NODES else f"It is nested more than {_MAX_DEPTH} levels deep.")


def _check_values(values: Any) -> None:
    """Refuse resolvers, which are code, and interpolations that could multiply each other past the limit."""
    nodes, factors, waiting = 0, [], [("", values)]
    while waiting:
        path, value = waiting.pop()
        nodes += 1
        if isinstance(value, Mapping | list | tuple):
            inner = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            waiting += [(f"{path}.{key}".lstrip("."), item) for key, item in inner]
            factors.append(sum("${" in item for _, item in inner if isinstance(item, str)))
        elif isinstance(value, str) and "${" in value:
            if ":" in value.replace("${oc.env:", "${").partition("${")[2]:
                raise ValueError(
                    f"{path}: {value!r:.60} calls a resolver, and a config never runs code. "
                    "Only other keys and oc.env may be used."
                )
            factors.append(value.count("${"))
        if nodes + len(waiting) > _MAX_NODES:
            raise ValueError(_TOO_LARGE)
    if nodes * prod(factor or 1 for factor in factors) > _MAX_NODES:
        raise ValueError(_TOO_LARGE)
