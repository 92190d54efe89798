"""The model's true call, on its own modules, after its backbone has already run."""

from typing import Any

import mlx.core as mx
from mlx.nn import Module


def true_logits(model: Module, backbone: Module, hidden: Any, inputs: mx.array) -> Any:
    """The backbone's first call gives `hidden`. Any later one is real."""
    usual, unused = type(backbone), [hidden]

    def first_call(module: Module, *_: Any, **__: Any) -> Any:
        object.__setattr__(module, "__class__", usual)
        return unused.pop()

    kind = type(usual.__name__, (usual,), {"__call__": first_call})
    try:
        object.__setattr__(backbone, "__class__", kind)
        return model(inputs)
    finally:
        object.__setattr__(backbone, "__class__", usual)
        unused.clear()  # A class lasts until the garbage collector runs.
