"""The engine's part for `tile_tokens`: which calls are tiled, and with which weights."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn import Module

from ...compat.arrays import is_float
from ...compat.transforms import Arrays, with_vjp
from ...errors import warn
from ...layout.units import Param
from ...plan.buckets import Plan
from ..distinct import Distinct, distinct_now, once_each
from ..folding import Fold
from ..functional.blueprint import Blueprint, empty_module, plain_class
from ..functional.call import Call, Method
from ..functional.effects import Impure
from ..modules import ModuleMap
from ..opening import OpenUnits
from ..passes import Passes
from ..wrapping import wrapped_class
from .call import TileCall
from .positions import Positions
from .rows import cut_by_rows, why_not_by_rows
from .running import Cuts, Task, in_tiles
from .trial import Trials

# What a block's call gives in the place of a result, if it is to be made in the usual way.
NOT_TILED: Any = object()


class _Given(NamedTuple):
    """What one micro-batch brings to a block."""

    arguments: dict[Any, Any]
    distinct: Distinct | None


class Tiles:
    """Calls each block in tiles, unless it has been found to have an obstacle.

    A tiled block is gathered once in forward and once in backward, however many tiles it has. So
    ranks whose batches differ, or which cut them differently, still make the same transfers.
    """

    def __init__(
        self, plan: Plan, modules: ModuleMap, passes: Passes, units: OpenUnits, fold: Fold
    ) -> None:
        assert plan.tile_tokens
        self._plan, self._tile_tokens = plan, plan.tile_tokens
        self._modules, self._passes, self._units, self._fold = modules, passes, units, fold
        self._trials = Trials(modules.model)
        self._positions = Positions(plan.tile_tokens)
        # By unit: why it is not tiled. That stays so, or ranks that trace at different times
        # might differ. A call that takes no gradients, perhaps with a cache, adds none.
        self.obstacles: dict[str, str] = {}
        self.always_notes_obstacles = False
        self._told: set[str] = set()
        self._sparing: dict[type, type] = {}

    def call(self, method: Method, module: Module, arguments: dict[Any, Any]) -> Any:
        unit = self._modules.unit_of(module)
        if unit is None or unit in self.obstacles or not self._modules.is_block(module):
            return NOT_TILED
        if method is not plain_class(module).__call__ or not any(map(is_float, arguments.values())):
            return NOT_TILED
        together = partial(self._call_all, method, module, unit)
        return self._fold.join(("block", unit), _Given(arguments, distinct_now()), together)

    def _call_all(
        self, method: Method, module: Module, unit: str, calls: Sequence[_Given]
    ) -> list[Any]:
        try:
            return self._in_tiles(method, module, unit, calls)
        except Impure as obstacle:
            if self._passes.backward or self.always_notes_obstacles:
                self.obstacles[unit] = str(obstacle)
                self._tell(unit, "is not tiled", str(obstacle))
            return [NOT_TILED] * len(calls)

    def _in_tiles(
        self, method: Method, module: Module, unit: str, given: Sequence[_Given]
    ) -> list[Any]:
        blueprint = Blueprint(module)
        calls = [Call(method, blueprint, one.arguments) for one in given]
        proxied = self._modules.proxied_in(blueprint)
        for param in proxied.values():
            if param.unit != unit:
                raise Impure(f"it holds {param.name}, which is of another unit")
        inputs = [call.arguments.pop_arrays() for call in calls]
        firsts = [next(i for i, array in enumerate(own) if is_float(array)) for own in inputs]

        opened = self._units.get(unit)
        if opened is None:
            opened, gated = self._units.open(unit, [own[i] for own, i in zip(inputs, firsts)])
            for own, first, array in zip(inputs, firsts, gated):
                own[first] = array
        backward = self._passes.backward
        edited = backward and any(backward.edits.of(p) is not None for p in proxied.values())
        if opened.assigned or edited:
            raise Impure("its weights are changed during forward")
        opened.used.update(proxied.values())
        weights = blueprint.pop_arrays()
        trained, fixed = [], []
        for index, hole in enumerate(blueprint.holes):
            if index in proxied:
                weights[index] = opened.wholes[proxied[index]]
            if hole.trainable and is_float(weights[index]):
                trained.append(index)
            elif index not in proxied:
                fixed.append(index)
        for index, array in zip(fixed, _needing_no_gradient([weights[i] for i in fixed], unit)):
            weights[index] = array

        tasks, tile_calls = [], []
        for call, own, first, (_, distinct) in zip(calls, inputs, firsts, given):
            cuts = self._cut(call, own, first, weights, unit)
            tile_calls.append(self._tile_call(call, module, cuts.part(own[first], cuts.slices[-1])))
            tasks.append(Task(tile_calls[-1], cuts, _distinct_by_tile(distinct, cuts)))
        again = partial(self._weights_again, unit, opened.number, opened.transient, proxied)
        outputs = in_tiles(tasks, inputs, weights, trained, again)
        return list(map(TileCall.result_for, tile_calls, (one.arguments for one in given), outputs))

    def _cut(self, call: Call, inputs: Arrays, first: int, weights: Arrays, unit: str) -> Cuts:
        if inputs[first].ndim < 2 or not inputs[first].size:
            return Cuts()
        cuts = cut_by_rows(inputs, first, self._tile_tokens)
        if len(cuts.slices) == 1:
            return cuts
        if why := why_not_by_rows(call, inputs, weights, cuts, self._plan, self._trials):
            self._tell(unit, "is not cut by rows", why)
            return Cuts()
        return cuts

    def _tile_call(self, call: Call, block: Module, largest_tile: mx.array) -> TileCall:
        """Where that tile still has too many tokens, the block's inner modules cut it further."""
        is_long = largest_tile.ndim > 2 and math.prod(largest_tile.shape[:2]) > self._tile_tokens

        def new_module(kind: type, original: Module) -> Any:
            if is_long and original is not block:  # That is already computed again in backward.
                kind = self._positions.class_for(kind)
            if getattr(type(original), "_wrapper", None) is once_each:
                if kind not in self._sparing:
                    self._sparing[kind] = wrapped_class(kind, once_each)
                kind = self._sparing[kind]
            return empty_module(kind, original)

        return TileCall(call, new_module)

    def _weights_again(
        self,
        unit: str,
        number: int,
        transient: bool,
        proxied: dict[int, Param],
        weights: Arrays,
        link: mx.array,
    ) -> Arrays:
        if not transient or self._units.is_latest(number):
            return weights
        wholes = self._units.regather(unit, number, link)
        return [wholes[proxied[i]] if i in proxied else w for i, w in enumerate(weights)]

    def _tell(self, unit: str, what: str, why: str) -> None:
        if why not in self._told:
            self._told.add(why)
            warn(
                f"Despite tile_tokens, {unit} {what}, nor any like it, because {why}. To save "
                "memory there, use grad_checkpoint and fewer rows in a batch."
            )


def _distinct_by_tile(distinct: Distinct | None, cuts: Cuts) -> list[Distinct | None]:
    if distinct is None or len(cuts.slices) == 1:
        return [distinct] * len(cuts.slices)
    return list(map(distinct.of_rows, cuts.slices))


def _needing_no_gradient(arrays: Arrays, unit: str) -> Arrays:
    """MLX takes this backward only if one of them was computed from something that is trained."""

    def refuse(*_: Arrays) -> Arrays:
        raise RuntimeError(
            f"{unit} holds an array that is no trainable parameter, but needs a gradient, which "
            "tiles would lose. Pass it as an argument of the block, or leave tile_tokens unset."
        )

    return with_vjp(arrays, arrays, refuse) if arrays else []
