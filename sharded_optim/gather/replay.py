"""The backward of a layer, over other weights than its forward used.

A *layer* is a module that holds arrays, together with its children if they have none of their own.
"""

import random
import typing
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import FunctionType
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module

from ..compat.arrays import is_float, random_key
from ..compat.library import frozen_keys
from ..compat.merging import unmerged
from ..compat.transforms import Arrays
from ..layout.surroundings import CONSTANTS, Surroundings, code_in, snapshot, surroundings_of

Method = Callable[..., Any]
# An array of a layer: the name of the child that holds it, or "" for the layer's own, and its key.
Slot = tuple[str, str]


def _is_constant(value: Any) -> bool:
    """Whether `value` can neither hold an array nor, like a random generator, hidden state."""
    if isinstance(value, CONSTANTS):
        return True
    if isinstance(value, tuple | list | set):
        return all(map(_is_constant, value))
    if type(value) is dict:
        return _is_constant(list(value.values()))
    if isinstance(value, FunctionType):
        return not value.__closure__ and _is_constant(value.__defaults__)
    return is_dataclass(value) and _is_constant(getattr(value, "__dict__", object))


def plain_class(module: Module) -> type:
    """The module's own class, without its proxy."""
    return typing.cast(type, getattr(type(module), "_proxy_of", [type(module)])[0])


def members(layer: Module) -> dict[str, Module]:
    return {"": layer} | {k: v for k, v in dict.items(layer) if isinstance(v, Module)}


def is_replayable(layer: Module, arguments: Mapping[Any, Any]) -> bool:
    """Whether every array that the call could use is an argument or one of the layer's own."""
    parts = members(layer)
    visible = [v for n, m in parts.items() for k, v in m.items() if n or k not in parts]
    rest = [value for value in (*arguments.values(), *visible) if not isinstance(value, mx.array)]
    return _is_constant([rest, [vars(module) for module in parts.values()]])


class SideEffects:
    """Sees whether a call stores something, draws a random number, or reads what we cannot keep."""

    def __init__(self, module: Module, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._module, self._held, self._generators = module, _held(module), _generators()

    def none(self) -> bool:
        if self._surroundings.unknown or not self._surroundings.unchanged():
            return False
        same = list(map(id, self._held)) == list(map(id, _held(self._module)))
        return same and self._generators == _generators() and is_replayable(self._module, {})


def _held(layer: Module) -> list[Any]:
    held = (v for m in members(layer).values() for v in (*m.values(), *vars(m).values()))
    return [*held, random_key()]


def _generators() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:]


def call(method: Method, module: Module, arguments: Mapping[Any, Any]) -> Any:
    """Call with `arguments`, in which positional ones have integer keys."""
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return method(module, *args, **{k: v for k, v in arguments.items() if isinstance(k, str)})


class Replay:
    """A call to a layer, without its arrays, to be differentiated later.

    The replayed output is dead code, so forward runs again only as far as a gradient needs its
    values: not at all in a `Linear`. Every array goes in as a primal: closing over one would make
    tracing quadratic. Settings, globals and class attributes are replayed as they were in forward.
    """

    def __init__(self, method: Method, layer: Module, arguments: Mapping[Any, Any]) -> None:
        self._method, parts = method, members(layer)
        self._arguments = {
            k: None if isinstance(v, mx.array) else snapshot(v) for k, v in arguments.items()
        }
        self.argument_keys = [k for k, v in arguments.items() if isinstance(v, mx.array)]
        self._parts = {
            name: (plain_class(module), snapshot(vars(module)), snapshot(_constants(module)))
            for name, module in parts.items()
        }
        held = [self._arguments, list(self._parts.values())]
        self.surroundings = surroundings_of([method, *code_in(held)])
        self.slots = [
            (n, k) for n, m in parts.items() for k, v in m.items() if isinstance(v, mx.array)
        ]
        self._frozen = {(name, key) for name, m in parts.items() for key in frozen_keys(m)}

    def vjp(self, arguments: Arrays, weights: Arrays, cotangent: mx.array) -> Arrays:
        def forward(*primals: mx.array) -> mx.array:
            live = [a if is_float(a) else mx.stop_gradient(a) for a in primals]
            twins = {name: _blank(*part) for name, part in self._parts.items()}
            dict.update(twins[""], {name: twin for name, twin in twins.items() if name})
            for (name, key), weight in zip(self.slots, live[len(arguments) :]):
                frozen = (name, key) in self._frozen
                twins[name][key] = mx.stop_gradient(weight) if frozen else weight
            given = self._arguments | dict(zip(self.argument_keys, live))
            out: mx.array = call(self._method, twins[""], given)
            return out

        with self.surroundings.restored():
            return mx.vjp(forward, unmerged([*arguments, *weights]), [cotangent])[1]


def with_arrays(module: Module, arrays: Mapping[str, mx.array]) -> Any:
    """A plain copy of a module that has no children, holding `arrays`."""
    return _blank(plain_class(module), dict(vars(module)), _constants(module) | dict(arrays))


def _constants(module: Module) -> dict[str, Any]:
    return {k: v for k, v in module.items() if not isinstance(v, mx.array | Module)}


def _blank(kind: Any, attributes: dict[str, Any], entries: dict[str, Any]) -> Any:
    twin = kind.__new__(kind)
    vars(twin).update(attributes)
    dict.update(twin, entries)
    return twin
