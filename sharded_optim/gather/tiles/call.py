"""A call that is made once for each tile, with lists of arrays going in and coming out."""

from collections.abc import Hashable, Mapping
from typing import Any

import mlx.core as mx

from ...compat.transforms import Arrays
from ..functional.blueprint import Blueprint, NewModule, empty_module
from ..functional.call import Call, call
from ..functional.effects import Impure


class TileCall:
    """The first tile is watched for side effects. Afterwards `result_for` rebuilds the result."""

    def __init__(self, whole: Call, new: NewModule = empty_module) -> None:
        self._call, self._new = whole, new
        self._outputs: Blueprint | None = None
        # The input that the module changes in place and returns, as `x += ...; return x` does.
        self._returned_input: Hashable = None

    def __call__(self, inputs: Arrays, weights: Arrays) -> list[mx.array]:
        if self._outputs is not None:
            return Blueprint(self._call(inputs, weights, self._new)).pop_arrays()
        module = self._call.module.build(weights, self._new)
        arguments = self._call.arguments.build(inputs)
        # Backward gives each tile the random key that it had in forward.
        with self._call.effects_on(module, weights, may_draw=True).forbidden():
            out = call(self._call.method, module, arguments)
            self._check_arguments(arguments, inputs, out)
            outputs = Blueprint(out)
            if outputs.others or not outputs.holes:
                raise Impure("it returns something other than arrays")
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
        given = self._call.arguments
        changed = given.changes_in(arguments, inputs)
        returned = [key for key, value in arguments.items() if value is out]
        if changed and len(changed) == 1 and returned == [given.holes[changed[0]].key]:
            (self._returned_input,) = returned
        elif changed != []:
            raise Impure("it changes its arguments")
