"""Noticing, and undoing, changes to a model that its shards cannot follow."""

import copy
from typing import Any

from mlx.nn import Module

from ..compat.arrays import identity
from ..errors import warn
from .pieces import dtype_name
from .units import Location, Param, flatten, walk


def _entry(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key)
    return container[key] if key < len(container) else None


def changes_since(model: Module, params: list[Param], sharded: set[Param]) -> list[str]:
    """How the trainable parameters differ from `params`. Those in `sharded` are placeholders."""
    wrapped = {name: param for param in params if param.trainable for name in param.names}
    trainable = flatten(Module.trainable_parameters(model)).keys()
    changes = [f"{name} was frozen or removed" for name in wrapped.keys() - trainable]
    changes += [f"{name} was unfrozen or added" for name in trainable - wrapped.keys()]
    for name, container, key, value in walk(model):
        param = wrapped.get(name)
        if param is None or name not in trainable:
            continue
        if container is not param.container or key != param.key:
            changes.append(f"the module of {name} was replaced, moved or tied to another")
        elif param not in sharded and (value.shape, value.dtype) != (param.shape, param.dtype):
            changes.append(f"{name} was given another shape or dtype")
    return changes


class Structure:
    """A model's modules and its weights as they were when this was made, to compare or put back.

    It keeps those weights alive until `release`.
    """

    def __init__(self, model: Module, params: list[Param]) -> None:
        self._weights = {param: copy.copy(param.read()) for param in params}
        self._branches = [at for at in walk(model) if isinstance(at.value, dict | list)]

    def moved(self) -> list[Location]:
        """The modules, lists and dicts that are no longer where they were."""
        return [at for at in self._branches if _entry(at.container, at.key) is not at.value]

    def restore_modules(self) -> None:
        moved = self.moved()
        if moved:
            warn(
                "Modules were replaced inside gathered(). The originals are back, so that "
                "training can go on. To keep such a change, make it after unshard()."
            )
        for _, container, key, branch in moved:
            if isinstance(container, list) and key >= len(container):
                container.append(branch)
            container[key] = branch

    def restore_shapes(self) -> ValueError | None:
        """Put back the weights whose shapes have changed, and return an error if there are any."""
        failure = None
        for param, old in self._weights.items():
            if getattr(_entry(param.container, param.key), "shape", None) != param.shape:
                param.write(old)
                failure = ValueError(
                    f"{param.name} was given another shape inside gathered(), and was put back. "
                    "Weights copied outside gathered() are only placeholders. To change shapes, "
                    "call unshard() and wrap a new optimizer."
                )
        return failure

    def casts(self) -> dict[str, str]:
        """The new dtype of each weight that was cast."""
        cast = (param for param in self._weights if param.read().dtype != param.dtype)
        return {f"the dtype of {p.name}": dtype_name(p.read().dtype) for p in cast}

    def undo_casts(self) -> None:
        for param, old in self._weights.items():
            if param.read().dtype != param.dtype:
                param.write(old)

    def release(self) -> bool:
        """Let go of the weights. Returns whether the model still holds those very values."""
        weights, self._weights = self._weights, {}
        return all(identity(param.read()) == identity(old) for param, old in weights.items())
