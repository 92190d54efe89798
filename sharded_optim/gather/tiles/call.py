"""A module's call as a function of arrays alone, which can be made again with others."""

import contextlib
import copy
import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from ...compat.arrays import random_key
from ...compat.checkpointing import without_checkpoints
from ...compat.transforms import Arrays
from ...layout.surroundings import surroundings_of
from ..replay import Method, call
from .blueprint import Blueprint, changed_arrays


class Untileable(Exception):
    """Says why a call could give another result if it were made again, or on a copy."""


class Call:
    """Each use calls a new plain copy of the module. The first also checks it for side effects.

    Afterwards `result_for` rebuilds what the module returned.
    """

    def __init__(self, method: Method, module: Blueprint, arguments: Mapping[Any, Any]) -> None:
        self.method, self.module = method, module
        self.arguments = Blueprint(dict(arguments))
        self._bare = without_checkpoints(method)
        others = [self._bare, *module.others, *self.arguments.others]
        for other in others:
            if not isinstance(other, Hashable) or isinstance(other, mx.array):
                raise Untileable(f"it holds a {type(other).__name__}, which may change unseen")
        self.surroundings = surroundings_of(others)
        if self.surroundings.unknown:
            raise Untileable(f"it reads `{self.surroundings.unknown}`, which may change unseen")
        # Gives the copy's inner modules other classes.
        self.dress: Callable[[type], type] | None = None
        self._outputs: Blueprint | None = None
        # The input that the module changes in place and returns, as `x += ...; return x` does.
        self._returned_input: Hashable = None

    def __call__(self, inputs: Arrays, weights: Arrays) -> list[mx.array]:
        module, arguments = self.module.build(weights, self.dress), self.arguments.build(inputs)
        if self._outputs is not None:
            with self.surroundings.restored():
                return Blueprint(call(self._bare, module, arguments)).pop_arrays()
        with self._undone_if_untileable():
            out = call(self._bare, module, arguments)
            if changed_arrays(module, self.module, weights) != []:
                raise Untileable("it stores values on its modules, as BatchNorm does")
            self._check_arguments(arguments, inputs, out)
            outputs = Blueprint(out)
            if outputs.others or not outputs.holes:
                raise Untileable("it returns something other than arrays")
        self._outputs = outputs
        return outputs.pop_arrays()

    def result_for(self, arguments: Mapping[Any, Any], outputs: Arrays) -> Any:
        """What the module would have returned to the caller that gave it `arguments`."""
        assert self._outputs is not None
        result = self._outputs.build(outputs)
        if self._returned_input is None:
            return result
        arguments[self._returned_input][...] = result
        return arguments[self._returned_input]

    def _check_arguments(self, arguments: dict[Any, Any], inputs: Arrays, out: Any) -> None:
        changed = changed_arrays(arguments, self.arguments, inputs)
        returned = [key for key, value in arguments.items() if value is out]
        if changed and len(changed) == 1 and returned == [self.arguments.holes[changed[0]].key]:
            (self._returned_input,) = returned
        elif changed != []:
            raise Untileable("it changes its arguments")

    @contextlib.contextmanager
    def _undone_if_untileable(self) -> Iterator[None]:
        """The module will then be called in the usual way, and must not have its effects twice."""
        key, ours = copy.copy(random_key()), random.getstate()
        numpys: Any = np.random.get_state()
        try:
            yield
            now: Any = np.random.get_state()
            numpy_drew = now[2:] != numpys[2:] or not np.array_equal(now[1], numpys[1])
            if numpy_drew or random.getstate() != ours:
                raise Untileable("it draws random numbers outside MLX")
            if not self.surroundings.unchanged():
                raise Untileable("it changes a global variable or a class's attribute")
        except Untileable:
            self.surroundings.put_back()
            random_key()[...] = key
            random.setstate(ours)
            np.random.set_state(numpys)
            raise
