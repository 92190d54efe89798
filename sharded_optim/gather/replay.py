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
    proxy_of = getattr(type(module), "_proxy_of", None)
    if proxy_of is None:
        return type(module)
    base, _ = proxy_of
    return typing.cast(type, base)


def members(layer: Module) -> dict[str, Module]:
    """The layer itself, under the name "", and its children."""
    return {"": layer} | {k: v for k, v in dict.items(layer) if isinstance(v, Module)}


def is_replayable(layer: Module, arguments: Mapping[Any, Any]) -> bool:
    """Whether every array that the call could use is an argument or one of the layer's own."""
    parts = members(layer)
    visible = list(arguments.values())
    for name, member in parts.items():
        for key, value in member.items():
            is_a_member = name == "" and key in parts
            if not is_a_member:
                visible.append(value)
    rest = [value for value in visible if not isinstance(value, mx.array)]
    return _is_constant([rest, [vars(module) for module in parts.values()]])


class SideEffects:
    """Sees whether a call stores something, draws a random number, or reads what we cannot keep.

    Make it before the call, and ask `none` afterwards.
    """

    def __init__(self, module: Module, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._module = module
        self._held = _held(module)
        self._generators = _generators()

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
    _, words, *position = numpy
    return random.getstate(), words.tobytes(), position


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
        self._method = method
        parts = members(layer)
        self._arguments = {
            key: None if isinstance(value, mx.array) else snapshot(value)
            for key, value in arguments.items()
        }
        self.argument_keys = [k for k, value in arguments.items() if isinstance(value, mx.array)]
        # For each member, what `_new_module` needs to build it again without its arrays.
        self._parts = {
            name: (plain_class(module), snapshot(vars(module)), snapshot(_constants(module)))
            for name, module in parts.items()
        }
        held = [self._arguments, list(self._parts.values())]
        self.surroundings = surroundings_of([method, *code_in(held)])
        self.slots: list[Slot] = []
        self._frozen: set[Slot] = set()
        for name, module in parts.items():
            self.slots += [(name, k) for k, value in module.items() if isinstance(value, mx.array)]
            self._frozen |= {(name, key) for key in frozen_keys(module)}

    def vjp(self, arguments: Arrays, weights: Arrays, cotangent: mx.array) -> Arrays:
        def forward(*primals: mx.array) -> mx.array:
            live = [a if is_float(a) else mx.stop_gradient(a) for a in primals]
            twins = {name: _new_module(*part) for name, part in self._parts.items()}
            dict.update(twins[""], {name: twin for name, twin in twins.items() if name})
            for (name, key), weight in zip(self.slots, live[len(arguments) :]):
                frozen = (name, key) in self._frozen
                twins[name][key] = mx.stop_gradient(weight) if frozen else weight
            given = self._arguments | dict(zip(self.argument_keys, live))
            out: mx.array = call(self._method, twins[""], given)
            return out

        with self.surroundings.restored():
            return mx.vjp(forward, unmerged([*arguments, *weights]), [cotangent])[1]


def with_arrays(module: Module, entries: Mapping[str, Any]) -> Any:
    """A copy of `module` with no proxy. Of arrays and children it has only those in `entries`."""
    return _new_module(plain_class(module), dict(vars(module)), _constants(module) | dict(entries))


def _constants(module: Module) -> dict[str, Any]:
    return {k: v for k, v in module.items() if not isinstance(v, mx.array | Module)}


def _new_module(kind: Any, attributes: dict[str, Any], entries: dict[str, Any]) -> Any:
    """Every copy of a module is built here, past its constructor and its `__setattr__`."""
    twin = kind.__new__(kind)
    vars(twin).update(attributes)
    dict.update(twin, entries)
    return twin
