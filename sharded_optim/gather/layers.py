"""Calling a layer so that its backward takes regathered weights, and forward's can be freed."""

from typing import Any

from mlx.nn import Module

from ..compat.arrays import is_float
from ..compat.transforms import Arrays, with_vjp
from ..layout.units import Param
from .calls import Calls
from .functional.blueprint import Blueprint
from .functional.call import Call, Method, call
from .functional.effects import Impure
from .modules import ModuleMap
from .opening import OpenUnit, OpenUnits
from .passes import Passes
from .replay import replay


class Layers:
    """Decides for each call of a layer whether it can be replayed, and sets that up.

    During such a call the layer is `recording`: its own reads and inner calls are not tracked.
    """

    def __init__(self, modules: ModuleMap, calls: Calls, passes: Passes, units: OpenUnits) -> None:
        self._modules, self._calls, self._passes, self._units = modules, calls, passes, units
        self.recording: Module | None = None
        # Whether that layer may be given views of whole pieces, in the place of copies.
        self.takes_views = False
        # Whether each method's last call could be replayed.
        self._replayable: dict[Method, bool] = {}

    def reset(self) -> None:
        """Each pass finds out anew, so that its collectives do not depend on earlier passes."""
        self._replayable = {}

    def owns(self, param: Param) -> bool:
        """Whether this is a weight of the layer that is being recorded."""
        return param in self._modules.layer_weights(self.recording).values()

    def was_edited(self, module: Module) -> bool:
        """Whether this pass has changed one of the layer's weights in place."""
        backward = self._passes.backward
        if backward is None:
            return False
        weights = self._modules.layer_weights(module).values()
        return any(backward.edits.of(param) is not None for param in weights)

    def call(self, method: Method, module: Module, arguments: dict[Any, Any]) -> Any:
        """Call any module. One that is no layer, or gains nothing, is called as it is."""
        weights = list(self._modules.layer_weights(module).values())
        # With integer inputs alone it is a lookup, whose backward needs no weights.
        first_input = next((key for key, value in arguments.items() if is_float(value)), None)
        has_failed = not self._replayable.get(method, True)
        # Its children may then be replayed by themselves, and the first of them opens the unit.
        left_to_children = has_failed and id(module) not in self._modules.proxied
        if not self._modules.is_layer(module) or first_input is None or left_to_children:
            return call(method, module, arguments)

        opened = self._units.get(weights[0].unit)
        if opened is None:
            opened, (gated,) = self._units.open(weights[0].unit, through=[arguments[first_input]])
            arguments[first_input] = gated  # So earlier units wait for this one's reduce-scatter.
        worthwhile = opened.transient and any(len(param.shape) > 1 for param in weights)
        changed = any(param in opened.assigned for param in weights) or self.was_edited(module)
        if has_failed or changed or not worthwhile:
            return call(method, module, arguments)
        return self._record(method, module, arguments, opened)

    def _record(
        self, method: Method, module: Module, arguments: dict[Any, Any], opened: OpenUnit
    ) -> Any:
        try:
            again = Call(method, Blueprint(module), arguments)
        except Impure:
            return call(method, module, arguments)
        # These are copies, since `x += y` in the layer would change the Python object.
        inputs, weights = again.arguments.pop_arrays(), again.module.pop_arrays()
        proxied = self._modules.proxied_in(again.module)
        effects, events = again.effects_on(module, weights), self._calls.events
        outer = self.recording, self.takes_views
        # Copies until the method has proved replayable, or backward might keep a whole piece.
        self.recording, self.takes_views = module, method in self._replayable
        try:
            out = call(method, module, arguments)
            alone = events == self._calls.events
            pure = alone and not effects.found() and not self.was_edited(module)
            self._replayable[method] = pure and is_float(out)
            if not self._replayable[method]:
                return out  # Running it again might give another result.
            for index, param in proxied.items():
                weights[index] = param.container[param.key]
        finally:
            self.recording, self.takes_views = outer
        count, unit, number = len(inputs), opened.unit, opened.number

        def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
            weights = list(primals[count:])
            if not self._units.is_latest(number):
                wholes = self._units.regather(unit, number, cotangents[0])
                for index, param in proxied.items():
                    weights[index] = wholes[param]
            return replay(again, primals[:count], weights, cotangents[0])

        return with_vjp([*inputs, *weights], [out], vjp)[0]
