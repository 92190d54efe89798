"""Updating one piece after another, so that old and new state never coexist in bulk."""

from collections.abc import Sequence

import mlx.core as mx

from ..compat.scheduling import link_after, paced
from ..layout.pieces import PIECE_ELEMENTS, Piece
from ..plan.buckets import Plan

# On a CPU: the empty nodes between the updates of two pieces. More saves no more memory.
_EMPTY_NODES = 32
# On a GPU each pause leaves it idle for a moment. So small pieces go together until they make
# up this share of the model, or a whole piece.
_SHARE_BETWEEN_PAUSES = 1 / 64
# Where so little of the model's bytes is trained, the pauses would spare less than they cost.
_SHARE_WITHOUT_PAUSES = 1 / 16


class Pacing:
    """Says when the next piece may be updated. `updated` follows each `turn`, until a `reset`."""

    def __init__(self, plan: Plan) -> None:
        elements = sum(param.size for param in plan.params)
        self._between_pauses = min(PIECE_ELEMENTS / 2, elements * _SHARE_BETWEEN_PAUSES)
        trained = sum(param.nbytes for param in plan.params if param.trainable)
        self._is_little = trained <= _SHARE_WITHOUT_PAUSES * sum(p.nbytes for p in plan.params)
        self._previous: list[mx.array] = []
        self._since_pause = 0

    def turn(self, apply: mx.array) -> mx.array:
        """A link that is ready once the previous piece is updated."""
        link = link_after([apply, *self._previous])
        on_cpu = mx.default_device().type == mx.cpu
        is_due = not self._previous or self._since_pause >= self._between_pauses
        if on_cpu or (is_due and not self._is_little):
            self._since_pause = 0
            return paced(link, _EMPTY_NODES)
        return link

    def updated(self, piece: Piece, results: Sequence[mx.array]) -> None:
        self._previous = list(results)
        self._since_pause += piece.size

    def reset(self) -> None:
        self._previous = []
        self._since_pause = 0
