"""Which parts of a model are frozen or in eval mode. Fine-tuning changes that, and no checkpoint holds it."""

from collections.abc import Iterator

import torch

Switched = dict[str, bool]


def _switches(model: torch.nn.Module) -> Iterator[tuple[str, object, str]]:
    for path, parameter in model.named_parameters():
        yield f"{path}:requires_grad", parameter, "requires_grad"
    for path, module in model.named_modules():
        for name in ("training", "track_running_stats"):
            if isinstance(vars(module).get(name), bool):
                yield f"{path}:{name}", module, name


class Switches:
    """Only what changed while training is saved, so what the user sets up differently for a resume stays theirs."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self._initial = {key: getattr(owner, name) for key, owner, name in _switches(model)}
        self.changed: Switched = {}

    def look(self, modes: bool) -> None:
        """Leave out the `modes` during a validation, which switches them all."""
        for key, owner, name in _switches(self.model):
            value = getattr(owner, name)
            if (modes or name != "training") and (key in self.changed or value != self._initial.get(key, value)):
                self.changed[key] = value

    def restore(self, changed: Switched) -> None:
        self.changed = dict(changed)
        for key, owner, name in _switches(self.model):
            if key in changed:
                setattr(owner, name, changed[key])
