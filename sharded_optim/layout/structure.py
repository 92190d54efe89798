"""Undoing what shards cannot follow, after user code has had the whole model."""

from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..errors import warn
from .units import Param, walk


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


class Structure:
    """A model's modules and the shapes of its weights, as they are now."""

    def __init__(self, model: Module, params: list[Param]) -> None:
        self._weights = {param: param.read() for param in params}
        self._branches = [place[1:] for place in walk(model) if isinstance(place[3], dict | list)]

    def restore(self) -> ValueError | None:
        """Put the old modules back. Returns an error if a weight had to be put back too."""
        replaced = False
        for container, key, branch in self._branches:
            if _entries(container).get(key) is not branch:
                replaced = True
                if isinstance(container, list) and key >= len(container):
                    container.append(branch)
                container[key] = branch
        if replaced:
            warn(
                "Modules were replaced inside gathered(). The originals are back, so that "
                "training can go on. To keep such a change, make it after unshard()."
            )
        failure = None
        weights, self._weights = self._weights, {}
        for param, old in weights.items():
            new = _entries(param.container).get(param.key)
            if not isinstance(new, mx.array) or new.shape != param.shape:
                param.write(old)
                failure = ValueError(
                    f"{param.name} was given another shape inside gathered(), and was put back. "
                    "To change shapes, call unshard() and wrap a new optimizer."
                )
        return failure
