"""A module's call as a function of arrays alone, which can be made again with others."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ...compat.checkpointing import without_checkpoints
from ...compat.transforms import Arrays
from ...layout.surroundings import Surroundings, surroundings_of
from .blueprint import Blueprint, NewModule, empty_module
from .effects import Effects, Impure

Method = Callable[..., Any]


def call(method: Method, module: Module, arguments: Mapping[Any, Any]) -> Any:
    """Call with `arguments`, in which positional ones have integer keys."""
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return method(module, *args, **{k: v for k, v in arguments.items() if isinstance(k, str)})


class Call:
    """Each use calls a new copy of the module, with the settings and globals that it has now.

    It raises `Impure` at once if the call could read something that a copy cannot keep. A caller
    that runs only a part of the module's code gives that part's `surroundings`.
    """

    def __init__(
        self,
        method: Method,
        module: Blueprint,
        arguments: Mapping[Any, Any],
        surroundings: Surroundings | None = None,
    ) -> None:
        self.method, self.module = without_checkpoints(method), module
        self.arguments = Blueprint(dict(arguments))
        if self.arguments.modules:
            raise Impure("it is given modules as arguments")
        shared = [self.method, *module.others, *self.arguments.others]
        self.surroundings = surroundings or known_surroundings(shared)

    def __call__(self, inputs: Arrays, weights: Arrays, new: NewModule = empty_module) -> Any:
        """`inputs` fill the holes of the arguments, and `weights` those of the module."""
        with self.surroundings.restored():
            return call(self.method, self.module.build(weights, new), self.arguments.build(inputs))

    def effects_on(self, module: Module, weights: Arrays, may_draw: bool = False) -> Effects:
        """To watch this call as it is made on the original, or on a copy, that holds `weights`."""
        return Effects(module, self.module, weights, self.surroundings, may_draw)


def known_surroundings(shared: Iterable[Any]) -> Surroundings:
    """Those of the objects that copies share. It raises `Impure` unless they can all be kept."""
    shared = list(shared)
    for other in shared:
        if not isinstance(other, Hashable) or isinstance(other, mx.array):
            raise Impure(f"it holds a {type(other).__name__}, which may change unseen")
    surroundings = surroundings_of(shared)
    if surroundings.unknown:
        raise Impure(f"it reads `{surroundings.unknown}`, which may change unseen")
    return surroundings
