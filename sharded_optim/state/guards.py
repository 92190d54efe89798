"""Arrays to hand to a loop, which refuse the uses that would be lost or would mean nothing."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from ..compat.handles import as_subclass

_IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "imod", "imatmul")
_BINARY = ("add", "sub", "mul", "truediv", "pow")
_ARITHMETIC = (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "abs", "lt", "le", "gt", "ge")


def guard(refuse: Callable[[], None], has_values: bool) -> Callable[[mx.array], mx.array]:
    """A function that gives a guarded twin of an array. `refuse` returns only while compiling."""

    def in_place(self: mx.array, *_: Any) -> mx.array:
        refuse()
        return self

    def arithmetic(self: mx.array, *_: Any) -> mx.array:
        refuse()
        return mx.array(math.nan)

    methods: dict[str, Any] = {"__slots__": ()}
    methods |= {f"__{name}__": in_place for name in _IN_PLACE}
    if not has_values:
        methods |= {f"__{name}__": arithmetic for name in _ARITHMETIC}
    kind = type("array", (mx.array,), methods)
    return partial(as_subclass, kind)
