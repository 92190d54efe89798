"""Within one long row: the modules that treat each token by itself take it a tile at a time.

Those are a block's MLP and its projections, whose intermediate results are most of its peak.
"""

from typing import Any

import mlx.core as mx

from ...compat.arrays import is_float
from .blueprint import Blueprint
from .call import Call, Untileable
from .proof import Proofs
from .running import Cuts, Task, in_tiles


class Positions:
    """Makes the classes for the copies of a block's inner modules."""

    def __init__(self, tile_tokens: int, proofs: Proofs) -> None:
        self._tile_tokens, self._proofs = tile_tokens, proofs
        self._classes: dict[type, type] = {}

    def dress(self, base: Any) -> type:
        if base not in self._classes:

            def call(module: Any, *args: Any, **kwargs: Any) -> Any:
                out = self._tiled(base, module, args) if not kwargs else None
                return base.__call__(module, *args, **kwargs) if out is None else out

            members = {"__call__": call, "_proxy_of": (base, None)}
            self._classes[base] = type(base.__name__, (base,), members)
        return self._classes[base]

    def _tiled(self, base: Any, module: Any, args: tuple[Any, ...]) -> Any:
        """None if the module is to be called as it is. Its own inner modules then get a turn."""
        # A module that takes more, such as a mask or a cache, is one that mixes tokens.
        if len(args) != 1 or not is_float(args[0]) or args[0].ndim != 3:
            return None
        (x,) = args
        rows, tokens, _ = x.shape
        most = max(1, self._tile_tokens // rows)
        blueprint = Blueprint(module)
        weights: list[mx.array] = blueprint.pop_arrays()
        # A module with no matrix, such as a norm, keeps nothing but its input anyway.
        if tokens <= most or all(weight.ndim < 2 for weight in weights):
            return None
        cuts = Cuts.evenly(1, tokens, most, frozenset({0}))
        holes = enumerate(zip(blueprint.holes, weights))
        trained = [index for index, (hole, weight) in holes if hole.trainable and is_float(weight)]
        try:
            call = Call(base.__call__, blueprint, {0: x})
            inputs = call.arguments.pop_arrays()
            if self._proofs.why_not(call, inputs, weights, cuts):
                return None
            (outputs,) = in_tiles([Task(call, cuts)], [inputs], weights, trained)
        except Untileable:
            return None
        return call.result_for({0: x}, outputs)
