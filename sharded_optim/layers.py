"""Cheaper gradients than MLX's own for its `Linear` and `Embedding`, with the same values."""

from collections.abc import Callable
from types import FunctionType

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear

from .derivatives import Arrays, with_vjp


def _is_mlx(method: object, kind: type, *names: str) -> bool:
    """Whether this is one of MLX's own methods. A class may be patched even before we load."""
    return (
        kind in (Linear, Embedding)
        and isinstance(method, FunctionType)
        and method.__globals__.get("__name__") == kind.__module__
        and method.__code__.co_qualname in names
    )


def is_matmul(method: object, kind: type) -> bool:
    return _is_mlx(method, kind, "Linear.__call__", "Embedding.as_linear")


def is_lookup(method: object, kind: type) -> bool:
    return _is_mlx(method, kind, "Embedding.__call__")


def matmul_vjp(
    kind: type, x: mx.array, weights: dict[str, mx.array], cotangent: mx.array
) -> Arrays | None:
    """The gradients of `x` and `weights`, or None if those are not the usual ones.

    MLX's own gives the weight's gradient transposed, which costs a slow copy to send.
    """
    ndims = {"weight": 2, "bias": 1} if kind is Linear else {"weight": 2}
    if any(w.dtype != x.dtype or w.ndim != ndims.get(key) for key, w in weights.items()):
        return None
    rows = cotangent.reshape(-1, cotangent.shape[-1])
    gradients = {"weight": rows.T @ x.reshape(-1, x.shape[-1]), "bias": rows.sum(axis=0)}
    return [cotangent @ weights["weight"], *(gradients[key] for key in weights)]


def look_up(table: mx.array, indices: mx.array, earlier: Callable[[], mx.array | None]) -> mx.array:
    """`table[indices]`, whose backward adds into `earlier()`, the gradient of another use.

    MLX's own would make a second whole table of gradients, and a third for their sum.
    """

    def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
        table, flat = primals[0], primals[1].reshape(-1)
        rows, total = cotangents[0].reshape(flat.size, *table.shape[1:]), earlier()
        if total is None:
            total = mx.zeros_like(table)
        elif flat.size:
            # Repeats of an index are summed first, in one of their rows, to round as MLX does.
            slots = mx.zeros(table.shape[0], mx.int32).at[flat].maximum(mx.arange(flat.size))
            rows = mx.zeros_like(rows).at[slots[flat]].add(rows)
        return [total.at[flat].add(rows), mx.zeros_like(primals[1])]

    def again(table: mx.array, indices: mx.array) -> mx.array:
        return table[mx.stop_gradient(indices)]

    return with_vjp([table, mx.stop_gradient(indices)], [again(table, indices)], vjp, again)[0]
