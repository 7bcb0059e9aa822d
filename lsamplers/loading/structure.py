"""The lists and dicts of loaders that a DataModule may return, and the names of the loaders in them."""

from collections.abc import Callable, Mapping
from typing import Any


def map_loaders(convert: Callable[[str, Any], Any], loaders: Any, alone: str, path: str = "") -> Any:
    """Convert each loader. One that stands alone is named `alone`; others by their keys or indices, joined by dots."""
    prefix = f"{path}." if path else ""
    if isinstance(loaders, Mapping):
        return {key: map_loaders(convert, inner, alone, f"{prefix}{key}") for key, inner in loaders.items()}
    if isinstance(loaders, list | tuple):
        converted = [map_loaders(convert, inner, alone, f"{prefix}{index}") for index, inner in enumerate(loaders)]
        return type(loaders)(*converted) if hasattr(loaders, "_fields") else type(loaders)(converted)
    return convert(path or alone, loaders)
