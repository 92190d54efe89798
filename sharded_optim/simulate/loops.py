"""Tracing a recurrent layer quickly: a long row becomes many short ones, side by side.

Such a layer loops over the tokens in Python, so its graph grows with the row. It saves as many
bytes for backward over many short rows as over one long one. But the gradient of each token's
slice is an array of the whole input's size, and MLX holds them all: those grow with the loop.
"""

import io
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..layout.units import flatten
from .lifetimes import Buffer

_SHORT = 32
_SCATTERS = ("Scatter", "SliceUpdate")


class Loops:
    """Changes the parts of `blocks` for good. Each kind is judged at its first call.

    `settle` follows that first forward pass, and `unfold` the playing of the step's graph.
    """

    def __init__(self, blocks: list[Module]) -> None:
        self._loops: dict[type, bool] = {}
        # By the first two sizes of a folded input: the short rows that a long one became.
        self._folds: dict[tuple[int, ...], int] = {}
        parts = [part for block in blocks for part in block.values() if isinstance(part, Module)]
        self._parts: dict[int, Any] = {id(p): (p, type(p)) for p in parts if callable(p)}
        subclasses = {base: self._subclass(base) for _, base in self._parts.values()}
        for part, base in self._parts.values():
            part.__class__ = subclasses[base]

    def settle(self) -> bool:
        """After a forward pass: leave the other parts as they were, and say whether any loops."""
        for part, base in self._parts.values():
            if not self._loops.get(base):
                part.__class__ = base
        self._folds.clear()
        return any(self._loops.values())

    def unfold(self, buffers: list[Buffer]) -> None:
        """Correct the sizes that folding has changed."""
        by_rows = {rows: folds for (rows, _), folds in self._folds.items()}
        for buffer in [buffer for buffer in buffers if buffer.maker and buffer.shape]:
            if buffer.shape[:2] in self._folds:
                if buffer.maker and buffer.maker.name in _SCATTERS:
                    # A slice's gradient stands for those of the tokens that were folded beside it.
                    buffer.nbytes *= self._folds[buffer.shape[:2]]
            elif buffer.shape[0] in by_rows and buffer.last_read >= buffer.born:
                # A queue holds so many steps of a loop, and those of the true one are smaller.
                queued = buffer.nbytes // by_rows[buffer.shape[0]]
                buffers.append(replace(buffer, nbytes=queued))
                buffer.nbytes, buffer.freed = buffer.nbytes - queued, buffer.last_read

    def _subclass(self, base: Any) -> type:
        def call(part: Module, x: Any = None, *args: Any, **kwargs: Any) -> Any:
            def run(x: mx.array) -> Any:
                return base.__call__(part, x, *args, **kwargs)

            # Any other array, such as a mask, would have the row's length too.
            alone = not any(isinstance(v, mx.array) for v in flatten([list(args), kwargs]).values())
            if not (alone and isinstance(x, mx.array) and x.ndim == 3 and x.shape[1] > 2 * _SHORT):
                if x is None:
                    return base.__call__(part, *args, **kwargs)
                return run(x)
            rows, tokens, width = x.shape
            if base not in self._loops:
                short = _nodes(run(mx.zeros((1, _SHORT, width), x.dtype)))
                long = _nodes(run(mx.zeros((1, 2 * _SHORT, width), x.dtype)))
                self._loops[base] = long - short >= 2 * _SHORT
            if not self._loops[base]:
                return run(x)
            folded = mx.pad(x, [(0, 0), (0, -tokens % _SHORT), (0, 0)]).reshape(-1, _SHORT, width)
            self._folds[folded.shape[:2]] = len(folded) // rows
            out = run(folded)
            return out.reshape(rows, -1, out.shape[-1])[:, :tokens]

        return type(base.__name__, (base,), {"__call__": call})


def _nodes(out: Any) -> int:
    """The size of an array's graph. Other results cannot be unfolded, and count as none."""
    dot = io.StringIO()
    if isinstance(out, mx.array) and out.ndim == 3:
        mx.export_to_dot(dot, out)
    return dot.getvalue().count("[label")
