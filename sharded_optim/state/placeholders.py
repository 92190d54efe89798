"""Placeholders stand in the model for sharded weights. The trainer sees only their gradients.

Such a gradient has the norm of the true one, and so has the trainer's sum of them. Its own
`clip_grad_norm` is then right, and the update reads off the one factor that the trainer applied.
The other entries are too small to change a norm. They give that factor, and show whether it is
all that the trainer applied, even where `update/treatment.py` has no graph to read:

    entries 0-1  a vector as long as the norm
    entries 2-3  the norm, turned by an angle that differs by micro-batch and by parameter
    entry 4      zero
    entry 5 + r  the largest norm so far, on rank r only: micro-batches may cancel, this cannot
    all others   the largest norm so far, so that an edit of any row shows
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..compat.fanout import flat_of, split_flat
from ..layout.pieces import Tensor
from ..layout.units import Param

_FAINT = 2.0**-20
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_TOLERANCE = 1e-4
_HEAD = 5
_MOST_VECTOR_ROWS = 2**14
_MOST_MATRIX_ROWS = 2**20  # More than any vocabulary.
# A row of `NormCode.state["sent"]` has entries 0-4, then the largest norm so far, then the norm.
_VECTOR_X, _VECTOR_Y, _PEAK, _NORM = 0, 1, _HEAD, _HEAD + 1
# Ranks report norms this far apart, so that clipping on each before averaging shows.
RANK_SPREAD = 1e-3


def placeholder_shape(param: Tensor, ranks: int) -> tuple[int, ...]:
    """Never the parameter's own, but with its `ndim`, and with its rows if it has a gradient."""
    rows, *rest = param.shape or (1,)
    if getattr(param, "trainable", True):
        most_rows = _MOST_MATRIX_ROWS if rest else _MOST_VECTOR_ROWS
        shape = [min(rows, most_rows), *(min(size, 2) for size in rest)]
        shape = [max(1, size) for size in shape]
    else:
        shape = [1] * (1 + len(rest))
    # The last axis makes room for all the entries.
    shape[-1] = max(shape[-1], math.ceil((_HEAD + ranks + 1) / math.prod(shape[:-1])))
    if tuple(shape) == param.shape:
        shape[-1] += 1
    return tuple(shape)


def new_placeholder(param: Tensor, ranks: int) -> mx.array:
    """NaN, so that a placeholder can never be computed with, or loaded, as if it were a weight."""
    return mx.broadcast_to(mx.array(math.nan), placeholder_shape(param, ranks))


def renew_placeholders(params: Sequence[Param], changing: mx.array) -> None:
    """The weights have changed, so placeholders that a loop has kept no longer stand for them.

    They are made from `changing`, so that each call of a compiled step gives them a new buffer.
    """
    nan = changing * math.nan
    for param in params:
        param.write(mx.broadcast_to(nan, param.read().shape))


class NormCode:
    """Encodes the true norms as placeholder gradients, and decodes what the trainer did to them.

    Each backward pass ends in `encode`, which leaves it `pending`. The update then calls `decode`,
    and `clear`.
    """

    def __init__(self, rank: int, ranks: int, shapes: Sequence[tuple[int, ...]] = ()) -> None:
        self.rank, self.ranks, self._shapes = rank, ranks, shapes
        half = max(1, ranks - 1) / 2
        self._gains = [1 + RANK_SPREAD * (r - (ranks - 1) / 2) / half for r in range(ranks)]
        self._sizes = [math.prod(shape) for shape in shapes]
        self.state: dict[str, Any] = {"passes": mx.array(0)}
        self.clear()

    @property
    def pending(self) -> bool:
        return bool(self.state["sent"].size)

    @property
    def norms(self) -> mx.array:
        """Of the gradients accumulated so far."""
        sent: mx.array = self.state["sent"]
        return sent[:, _NORM]

    def clear(self) -> None:
        self.state.update(sent=mx.array([]))

    def encode(self, norms: mx.array, own: mx.array | None = None) -> mx.array:
        """A row per placeholder, from the norms of the sum so far and of this pass alone."""
        state = self.state
        state["passes"] = (state["passes"] + 1) % 4096
        angle = state["passes"] * _GOLDEN_ANGLE + mx.arange(norms.size)
        zeros = mx.zeros_like(norms)
        check = [norms * (_FAINT * turn(angle)) for turn in (mx.cos, mx.sin)]
        if not self.pending:
            state["sent"] = mx.stack([norms, zeros, *check, zeros, norms, norms], axis=1)
            return self._widen(state["sent"], averaged=False)
        before = state["sent"]
        own = mx.abs(norms - self.norms) if own is None else own
        peak = mx.maximum(before[:, _PEAK], mx.maximum(norms, own))
        vector = _third_side(before[:, _VECTOR_X], before[:, _VECTOR_Y], self.norms, own, norms)
        state["sent"] = mx.stack([*vector, *check, zeros, peak, norms], axis=1)
        return self._widen(state["sent"] - before, averaged=False)

    def decode(self, rows: mx.array) -> tuple[mx.array, mx.array]:
        """The factor that the trainer applied to each row, and whether it did anything else."""
        sent = self.state["sent"]
        peak = sent[:, _PEAK]
        scales = mx.array([1.0, 1.0] + [_FAINT] * (_HEAD - 1 + self.ranks))

        def best_fit(averaged: bool) -> tuple[mx.array, mx.array]:
            expected = self._widen(sent, averaged)
            ratio = rows[:, _HEAD:].sum(axis=1) / expected[:, _HEAD:].sum(axis=1)
            factor = mx.where(peak == 0, 1.0, ratio)
            error = mx.abs(rows - factor[:, None] * expected) / scales
            allowed = _TOLERANCE * mx.abs(factor) * peak + 1e-30
            return factor, mx.all(error <= allowed[:, None])

        # The trainer may or may not have averaged them over the ranks.
        if_averaged, fits_averaged = best_fit(averaged=True)
        if_not, fits_unaveraged = best_fit(averaged=False)
        return mx.where(fits_averaged, if_averaged, if_not), ~(fits_averaged | fits_unaveraged)

    def spread(self, rows: mx.array) -> list[mx.array]:
        """Each row in its placeholder's shape, with its last entry repeated."""
        _, in_rows = self._indices()
        parts = split_flat(rows.reshape(-1)[in_rows], self._sizes)
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes)]

    def collect(self, gradients: Sequence[mx.array]) -> tuple[mx.array, mx.array]:
        """The rows again, and whether any repeat of a last entry differs from it."""
        flat = flat_of(gradients).astype(mx.float32)
        heads, in_rows = self._indices()
        rows = flat[heads]
        expected = rows.reshape(-1)[in_rows]
        return rows, ~mx.all(mx.abs(flat - expected) <= _TOLERANCE * mx.abs(expected) + 1e-36)

    def differs(self, arrays: Sequence[mx.array], values: mx.array) -> mx.array:
        """Whether any entry of a placeholder-shaped array is not its own one of `values`."""
        _, in_rows = self._indices()
        row_of_entry = in_rows // (_HEAD + self.ranks + 1)
        return mx.any(flat_of(arrays) != values[row_of_entry])

    def _indices(self) -> tuple[mx.array, mx.array]:
        """In all placeholders end to end: where the rows lie, and each entry's index in them."""
        starts = mx.array([0, *itertools.accumulate(self._sizes[:-1])])
        heads = starts[:, None] + mx.arange(_HEAD + self.ranks + 1)
        return heads, mx.cumsum(mx.zeros(sum(self._sizes), mx.int32).at[heads].add(1)) - 1

    def _widen(self, rows: mx.array, averaged: bool) -> mx.array:
        """From rows of `sent`, the entries that the trainer gets, or would have after averaging."""
        if averaged:
            gain = 1.0
            marks = [own / self.ranks for own in self._gains]
        else:
            gain = self._gains[self.rank]
            marks = [gain if rank == self.rank else 0.0 for rank in range(self.ranks)]
        gains = mx.array([gain] * _HEAD + [_FAINT * mark for mark in (*marks, gain / 16)])
        peaks = mx.broadcast_to(rows[:, _PEAK : _PEAK + 1], (rows.shape[0], self.ranks + 1))
        return mx.concatenate([rows[:, :_HEAD], peaks], axis=1) * gains


def _third_side(
    x: mx.array, y: mx.array, old: mx.array, own: mx.array, new: mx.array
) -> list[mx.array]:
    """A vector of length `new`, at distance `own` from (x, y), whose length is `old`.

    The old sum, this pass's gradient and the new sum make a triangle, which fits in a plane.
    """
    x, y = mx.where(old > 0, x / old, 1.0), mx.where(old > 0, y / old, 0.0)
    # Ratios, because a square of a norm may leave float32's range.
    across = ((own - (new - old)) / old) * ((own + (new - old)) / new) / 2
    versine = mx.where((old > 0) & (new > 0), mx.clip(across, 0.0, 2.0), 0.0)
    cos, sin = 1 - versine, mx.sqrt(versine * (2 - versine))
    length = new * mx.rsqrt(x * x + y * y)
    return [length * (x * cos - y * sin), length * (x * sin + y * cos)]
