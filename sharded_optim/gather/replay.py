"""The backward of a module with no children, over other weights than its forward used."""

import random
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from types import FunctionType
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module

from ..compat.arrays import is_float, random_key
from ..compat.library import frozen_keys
from ..compat.transforms import Arrays

Method = Callable[..., Any]

_CONSTANTS = (bool, int, float, str, type(None), mx.Dtype, np.generic)


def _is_constant(value: Any) -> bool:
    """Whether `value` can neither hold an array nor, like a random generator, hidden state."""
    if isinstance(value, _CONSTANTS):
        return True
    if isinstance(value, tuple | list | set):
        return all(map(_is_constant, value))
    if type(value) is dict:
        return _is_constant(list(value.values()))
    if isinstance(value, FunctionType):
        return not value.__closure__ and _is_constant(value.__defaults__)
    return is_dataclass(value) and _is_constant(getattr(value, "__dict__", object))


def is_replayable(module: Module, arguments: Mapping[Any, Any]) -> bool:
    """Whether every array that the call could use is an argument or one of the module's own."""
    visible = [*arguments.values(), *module.values()]
    rest = [value for value in visible if not isinstance(value, mx.array)]
    return _is_constant([*rest, *vars(module).values()])


class SideEffects:
    """Sees whether a call stores something on its module or draws a random number."""

    def __init__(self, module: Module) -> None:
        self._module, self._held, self._generators = module, _held(module), _generators()

    def none(self) -> bool:
        same = list(map(id, self._held)) == list(map(id, _held(self._module)))
        return same and self._generators == _generators() and is_replayable(self._module, {})


def _held(module: Module) -> list[Any]:
    return [*module.values(), *vars(module).values(), random_key()]


def _generators() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:]


def call(method: Method, module: Module, arguments: Mapping[Any, Any]) -> Any:
    """Call with `arguments`, in which positional ones have integer keys."""
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return method(module, *args, **{k: v for k, v in arguments.items() if isinstance(k, str)})


class Replay:
    """A call to a leaf, without its arrays, to be differentiated later.

    The replayed output is dead code and never runs, so the forward pass is not recomputed.
    Every array goes in as a primal: closing over one would make tracing quadratic.
    """

    def __init__(
        self, method: Method, kind: type[Module], module: Module, arguments: Mapping[Any, Any]
    ) -> None:
        self._method, self._kind, self._attributes = method, kind, dict(vars(module))
        self._arguments = {k: None if isinstance(v, mx.array) else v for k, v in arguments.items()}
        self._entries = {k: v for k, v in module.items() if not isinstance(v, mx.array)}
        self.argument_keys = [k for k, v in arguments.items() if isinstance(v, mx.array)]
        self.weight_keys = [k for k, v in module.items() if isinstance(v, mx.array)]
        self._frozen = frozen_keys(module)

    def vjp(self, arguments: Arrays, weights: Arrays, cotangent: mx.array) -> Arrays:
        def forward(*primals: mx.array) -> mx.array:
            live = [a if is_float(a) else mx.stop_gradient(a) for a in primals]
            twin = self._kind.__new__(self._kind)
            vars(twin).update(self._attributes)
            dict.update(twin, self._entries)
            for key, weight in zip(self.weight_keys, live[len(arguments) :]):
                twin[key] = mx.stop_gradient(weight) if key in self._frozen else weight
            out: mx.array = call(
                self._method, twin, self._arguments | dict(zip(self.argument_keys, live))
            )
            return out

        return mx.vjp(forward, [*arguments, *weights], [cotangent])[1]
