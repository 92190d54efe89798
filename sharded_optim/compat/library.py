"""What we read from the private parts of `mlx.nn` and `mlx.optimizers`."""

from types import FunctionType
from typing import Any, TypeGuard

from mlx.nn import Dropout, Embedding, Module, QuantizedEmbedding
from mlx.optimizers import Optimizer


def frozen_keys(module: Module) -> set[str]:
    return set(module._no_grad)


def drops_out(module: Module) -> bool:
    return isinstance(module, Dropout) and module._p_1 < 1


def schedules(optimizer: Optimizer) -> dict[str, Any]:
    return dict(getattr(optimizer, "_schedulers", {}))


def is_lookup(method: object, kind: type) -> bool:
    """Whether this is MLX's own `Embedding.__call__`, which may be patched even before we load."""
    return (
        kind is Embedding
        and is_mlx_function(method, Embedding, "__call__")
        # A later MLX may do more than index the weight.
        and method.__code__.co_names == ("weight",)
    )


def indexes_rows(method: object, kind: type) -> bool:
    """Whether this is MLX's own lookup, plain or quantized, which uses only the rows it names."""
    if kind is QuantizedEmbedding:
        return is_mlx_function(method, QuantizedEmbedding, "__call__")
    return is_lookup(method, kind)


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """Its attributes, without its state and the schedules that only give values of that."""
    private = ("_state", "_schedulers", "_initialized")
    return {name: value for name, value in vars(optimizer).items() if name not in private}


def is_mlx_method(kind: type, name: str) -> bool:
    """Whether one of MLX's classes has its own method, which may be patched even before we load."""
    return is_mlx_function(getattr(kind, name), kind, name)


def is_mlx_function(method: object, kind: type, name: str) -> TypeGuard[FunctionType]:
    """Whether `method` was written in MLX's source as `kind.name`."""
    return (
        isinstance(method, FunctionType)
        and method.__globals__.get("__name__") == kind.__module__
        and method.__code__.co_qualname == f"{kind.__name__}.{name}"
    )
