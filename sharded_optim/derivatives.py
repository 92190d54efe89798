"""Giving values that already exist a backward function of our own."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

Arrays = Sequence[mx.array]


def is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def with_vjp(inputs: Arrays, outputs: Arrays, vjp: Callable[[Arrays, Arrays], Arrays]) -> Arrays:
    """`outputs`, whose backward is `vjp(inputs, cotangents)`: one array per input, never None."""
    # MLX keeps the forward function for as long as the graph. It must not keep the outputs.
    once = [list(outputs)]

    def forward(_: Arrays) -> Arrays:
        if not once:
            raise RuntimeError("Sharded weights do not support mx.vmap or mx.jvp. Use stage=1.")
        return once.pop()

    function: Any = mx.custom_function(forward)
    function.vjp(lambda primals, cotangents, _: list(vjp(primals, cotangents)))
    results: Arrays = function(list(inputs))
    return results
