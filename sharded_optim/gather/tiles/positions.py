"""The modules that are known to treat each token alone take a long input a tile at a time.

Those are a block's MLP and its projections, whose intermediate results are most of its peak.
"""

from collections.abc import Callable
from typing import Any

from mlx.nn import Module

from ...compat.arrays import is_float
from ..functional.blueprint import Blueprint, plain_class
from ..functional.call import Call
from ..functional.effects import Impure
from ..known import is_token_class, treats_tokens_alone
from ..wrapping import wrapped_class
from .call import TileCall
from .running import Cuts, Task, in_tiles


class Positions:
    """Gives the copies of a block's inner modules classes that cut their inputs."""

    def __init__(self, tile_tokens: int) -> None:
        self._tile_tokens = tile_tokens
        self._classes: dict[type, type] = {}

    def class_for(self, kind: type) -> type:
        """The class of the copy of an inner module that is of this one."""
        if not is_token_class(kind):
            return kind
        if kind not in self._classes:
            self._classes[kind] = wrapped_class(kind, self._cut)
        return self._classes[kind]

    def _cut(self, call: Callable[..., Any], module: Module, *args: Any, **kwargs: Any) -> Any:
        out = self._tiled(plain_class(module), module, args) if not kwargs else None
        return call(*args, **kwargs) if out is None else out

    def _tiled(self, base: Any, module: Any, args: tuple[Any, ...]) -> Any:
        """None if the module is to be called as it is. Its own inner modules then get a turn."""
        if len(args) != 1 or not is_float(args[0]) or args[0].ndim != 3:
            return None
        (x,) = args
        rows, tokens, _ = x.shape
        most = max(1, self._tile_tokens // max(1, rows))
        if tokens <= most:
            return None
        blueprint = Blueprint(module)
        weights = blueprint.pop_arrays()
        # A module with no matrix, such as a norm, keeps nothing but its input anyway.
        if all(weight.ndim < 2 for weight in weights) or not treats_tokens_alone(module):
            return None
        cuts = Cuts.evenly(1, tokens, most, frozenset({0}))
        holes = enumerate(zip(blueprint.holes, weights))
        trained = [index for index, (hole, weight) in holes if hole.trainable and is_float(weight)]
        try:
            whole = Call(base.__call__, blueprint, {0: x})
            call, inputs = TileCall(whole), whole.arguments.pop_arrays()
            task = Task(call, cuts, [None] * len(cuts.slices))
            (outputs,) = in_tiles([task], [inputs], weights, trained)
        except Impure:
            return None
        return call.result_for({0: x}, outputs)
