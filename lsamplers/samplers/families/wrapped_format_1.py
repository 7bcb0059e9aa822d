"""Bringing what format 1 saved of a foreign sampler into the present form."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lsamplers.core.objects import walk
from lsamplers.core.stored import State, pack


def upgraded(foreign: Mapping[str, Any], sampler: object) -> State:
    """Its lists were stored without their types, which the present sampler supplies."""
    if "attributes" in foreign:
        return dict(foreign)
    attributes: State = {}
    if (drawn := foreign["drawn"]) is not None:
        lists = {} if drawn["lists"] is None else json.loads(zlib.decompress(drawn["lists"].cpu().numpy().tobytes()))
        live = {slot.path: slot.value for slot in walk(sampler)}
        for path in lists:  # a dict of lists may have more keys than the search visits
            if path not in live and isinstance(held := live.get(parent := path.rpartition("[")[0]), dict):
                live |= {f"{parent}[{key}]": value for key, value in held.items()}
        values = {**drawn["counts"], **{path: _like(live.get(path), json.loads(text)) for path, text in lists.items()}}
        for path in drawn["changed"]:
            if path in drawn["generators"]:
                attributes[path] = {"generator": drawn["generators"][path]}
            elif path in values or isinstance(live.get(path), dict):
                value = _with(values, path, live.get(path))
                attributes[path] = {"value": pack(value), "first": "", "in_place": drawn["changed"][path]}
                attributes[path] |= {"parent": path.rpartition(".")[0], "key": path.rpartition(".")[2]}
    return {"own": foreign["own"], "attributes": attributes, "unsaved": None}


def _with(values: Mapping[str, Any], path: str, live: Any) -> Any:
    if isinstance(live, dict):
        return {key: _with(values, f"{path}[{key}]", item) for key, item in live.items()}
    return values.get(path, live)


def _like(template: Any, loaded: Any) -> Any:
    if isinstance(template, np.ndarray):
        return np.array(loaded, template.dtype)
    if isinstance(template, torch.Tensor):
        return template.new_tensor(loaded)
    if isinstance(template, list | tuple) and template and isinstance(loaded, list):
        return type(template)(_like(template[0], item) for item in loaded)
    return loaded
