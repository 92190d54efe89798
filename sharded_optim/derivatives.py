"""Giving values that already exist a backward function of our own."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

Arrays = Sequence[mx.array]


def is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def _refuse(*_: mx.array) -> mx.array:
    raise RuntimeError("Sharded weights do not support mx.vmap or mx.jvp. Use stage=1.")


def with_vjp(
    inputs: Arrays,
    outputs: Arrays,
    vjp: Callable[[Arrays, Arrays], Arrays],
    again: Callable[..., mx.array] = _refuse,
) -> Arrays:
    """`outputs`, whose backward is `vjp(inputs, cotangents)`: one array per input, never None.

    `mx.vmap` and `mx.jvp` need the output computed anew, as `again(*inputs)`.
    """
    # MLX keeps the forward function for as long as the graph. It must not keep the outputs.
    once = [list(outputs)]

    def forward(primals: Arrays) -> Arrays:
        return once.pop() if once else [again(*primals)]

    function: Any = mx.custom_function(forward)
    function.vjp(lambda primals, cotangents, _: list(vjp(primals, cotangents)))
    results: Arrays = function(list(inputs))
    return results
