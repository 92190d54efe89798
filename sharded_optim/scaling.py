"""Loss scaling for float16: gradients inside the root's call are `scale` times too large."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from .backward import BackwardPass
from .derivatives import Arrays, is_float, with_vjp
from .leaves import Method, call
from .units import modules_of


def _map_floats(function: Callable[[mx.array], mx.array], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(_map_floats(function, item) for item in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(_map_floats(function, item) for item in tree))
    if type(tree) is dict:
        return {key: _map_floats(function, item) for key, item in tree.items()}
    if hasattr(tree, "__dataclass_fields__") and not isinstance(tree, type):
        vars(tree).update(_map_floats(function, dict(vars(tree))))
    return function(tree) if is_float(tree) else tree


def scaled_call(
    method: Method, root: Module, arguments: Mapping[Any, Any], backward: BackwardPass
) -> Any:
    """Call the root. Whatever leaves the call is scaled, and whatever enters it is unscaled."""
    scale = mx.stop_gradient(backward.status.scale)
    backward.scaled = True

    def leaving(x: mx.array, dtype: mx.Dtype = mx.float32) -> mx.array:
        def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
            backward.begun = True
            return [(cotangents[0] * scale).astype(primals[0].dtype)]

        # In float32, or the loss's own gradient would underflow before it is scaled.
        return with_vjp([x], [x.astype(dtype)], vjp)[0]

    def entering(x: mx.array) -> mx.array:
        return with_vjp([x], [x], lambda _, cots: [(cots[0] / scale).astype(cots[0].dtype)])[0]

    plan = backward.store.plan
    resident = {p: p.read() for b in plan.trainable if not b.proxied for p in b.params}
    for param, weight in resident.items():
        param.write(entering(weight))
    weights = {(id(param.container), param.key) for param in plan.params}
    modules = {id(module): module for module in modules_of(root).values()}.values()
    before = [dict(module.items()) for module in modules]
    try:
        out = call(method, root, {k: _entering(entering, v) for k, v in arguments.items()})
    finally:
        for param, weight in resident.items():
            param.write(weight)
    # An auxiliary loss may leave the call as an attribute of a module.
    for module, entries in zip(modules, before):
        for key, value in list(module.items()):
            if (
                is_float(value)
                and value is not entries.get(key)
                and (id(module), key) not in weights
            ):
                module[key] = leaving(value, value.dtype)
    return _map_floats(leaving, out)


def _entering(function: Callable[[mx.array], mx.array], argument: Any) -> Any:
    # A list may be a cache that the model fills in place, so it must stay the caller's own.
    return _map_floats(function, argument) if isinstance(argument, mx.array | tuple) else argument
