"""Who has wrapped each module. It is noted here, since stage 1 must leave no mark on the model."""

import gc
import weakref
from collections.abc import Sequence

from mlx.nn import Module

from ..gather.spoiled import check_unspoiled
from ..layout.units import Param, modules_of

# By a module's id.
_owners: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


def claim(params: Sequence[Param], owner: object) -> None:
    for param in params:
        _owners[id(param.container)] = owner


def give_up(params: Sequence[Param]) -> None:
    for param in params:
        _owners.pop(id(param.container), None)


def check_unwrapped(model: Module) -> None:
    def wrapped() -> bool:
        return any(id(module) in _owners for module in modules_of(model).values())

    check_unspoiled(model)
    if wrapped():
        gc.collect()  # A stage 1 optimizer that was dropped holds no claim.
    if wrapped():
        raise ValueError(
            "This model, or a part of it, is already wrapped by a ShardedOptimizer. Keep using "
            "that one, or call its unshard() first. For two optimizers, wrap one "
            "mlx.optimizers.MultiOptimizer."
        )
