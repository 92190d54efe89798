"""A cheaper gradient than MLX's own for a tied `Embedding`, with the same values."""

from collections.abc import Callable

import mlx.core as mx

from ..compat.transforms import Arrays, with_vjp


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

    indices = mx.stop_gradient(indices)
    return with_vjp([table, indices], [table[indices]], vjp)[0]
