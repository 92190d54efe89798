"""Loss scaling for float16: gradients inside the root's call are `scale` times too large.

Every array that crosses the edge of that call must be converted, or its share of a gradient
would be off by the scale. So all that the call can reach is searched: its arguments, its result
and the model's attributes, where an auxiliary loss is often left. Global variables are not.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer

from ..compat.arrays import is_float
from ..compat.transforms import Arrays, with_vjp
from ..plan.rules import STATE_KEY
from .backward import BackwardPass
from .functional.call import Method, call

_OPAQUE = (str, int, float, type, ModuleType, Optimizer)


class _Converter:
    """Converts each float array below a value, in place where the container allows it.

    It is for one search, in which it visits each container once.
    """

    def __init__(self, convert: Callable[[mx.array], mx.array], spared: set[tuple[int, Any]]):
        self._convert = convert
        self._spared = spared  # By a container's id and a key.
        self._seen: set[int] = set()

    def __call__(self, value: Any) -> Any:
        if isinstance(value, mx.array):
            return self._convert(value) if is_float(value) else value
        if isinstance(value, tuple):
            items = [self(item) for item in value]
            if all(new is old for new, old in zip(items, value)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, _OPAQUE) or id(value) in self._seen:
            return value
        self._seen.add(id(value))
        if isinstance(value, dict | list):
            self._entries(value)
        for name in getattr(type(value), "__slots__", ()):
            old = getattr(value, name, None)
            new = self(old)
            if new is not old:
                object.__setattr__(value, name, new)
        self._entries(getattr(value, "__dict__", {}))
        return value

    def _entries(self, container: Any) -> None:
        # Through the plain type's own methods, which no proxy intercepts.
        kind: Any = dict if isinstance(container, dict) else list
        for key, old in list(dict.items(container) if kind is dict else enumerate(container)):
            if key == STATE_KEY or (id(container), key) in self._spared:
                continue
            new = self(old)
            if new is not old:
                kind.__setitem__(container, key, new)


def scaled_call(
    method: Method, root: Module, arguments: Mapping[Any, Any], backward: BackwardPass
) -> Any:
    """Call the root. Whatever leaves the call is scaled, and whatever enters it is unscaled."""
    scale = mx.stop_gradient(backward.status.scale)
    backward.scaled = True
    left: dict[int, mx.array] = {}

    def entering(x: mx.array) -> mx.array:
        return with_vjp([x], [x], lambda _, cots: [(cots[0] / scale).astype(cots[0].dtype)])[0]

    def leaving(x: mx.array, dtype: mx.Dtype | None = None) -> mx.array:
        def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
            backward.begun = True
            return [(cotangents[0] * scale).astype(primals[0].dtype)]

        if id(x) not in left:
            (x,) = with_vjp([x], [x.astype(dtype or x.dtype)], vjp)
            left[id(x)] = x
        return x

    # Placeholders have gates of their own, and frozen weights have no gradient.
    buckets = backward.store.plan.buckets
    spared = {
        (id(p.container), p.key) for b in buckets if b.proxied or not b.rule for p in b.params
    }
    edge = [root, arguments]
    _Converter(entering, spared)(edge)
    try:
        out = call(method, root, arguments)
        # In float32, or the loss's own gradient would underflow before it is scaled.
        return _Converter(lambda x: leaving(x, mx.float32), spared)(out)
    finally:
        # What entered may have been changed in place. If it was not, the two conversions cancel.
        _Converter(leaving, spared)(edge)
