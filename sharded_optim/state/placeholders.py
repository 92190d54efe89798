"""Placeholders stand in the model for sharded weights. The trainer sees only their gradients.

A placeholder's gradient is how much this micro-batch adds to the norm of the true gradient.
The trainer's sum is then the true norm, so its own `clip_grad_norm` is right, and the update
reads off the one factor that the trainer applied. The other entries are too small to change a
norm. They give that factor, and show whether it is all that the trainer applied:

    entry 0      the norm
    entries 1-2  the norm, turned by an angle that differs for each micro-batch
    entry 3 + r  the largest norm so far, on rank r only: micro-batches may cancel, this cannot
"""

import math
from typing import Any

import mlx.core as mx
import numpy as np

_FAINT = 2.0**-20
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_TOLERANCE = 1e-4
# Ranks report norms this far apart, so that clipping on each before averaging shows.
RANK_SPREAD = 1e-3


def new_placeholder(ranks: int, ndim: int = 1) -> mx.array:
    """NaN, so that a placeholder can never be computed with, or loaded, as if it were a weight.

    It has its parameter's `ndim`, by which trainers often choose a gradient's factor.
    """
    return mx.array(np.full((1,) * (ndim - 1) + (3 + ranks,), np.nan, np.float32))


class NormCode:
    """Encodes the true norms as placeholder gradients, and decodes what the trainer did to them."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        half = max(1, ranks - 1) / 2
        self._gains = [1 + RANK_SPREAD * (r - (ranks - 1) / 2) / half for r in range(ranks)]
        self.state: dict[str, Any] = {"passes": mx.array(0)}
        self.clear()

    @property
    def pending(self) -> bool:
        return bool(self.state["sent"].size)

    @property
    def norms(self) -> mx.array:
        sent: mx.array = self.state["sent"]
        return sent[:, 0]

    def clear(self) -> None:
        self.state.update(sent=mx.array([]))

    def encode(self, norms: mx.array) -> mx.array:
        """A row per placeholder, given the norms of the gradients accumulated so far."""
        state = self.state
        state["passes"] = (state["passes"] + 1) % 4096
        angle = state["passes"] * _GOLDEN_ANGLE
        code = mx.stack([mx.array(1.0), _FAINT * mx.cos(angle), _FAINT * mx.sin(angle)])
        peak = mx.maximum(state["sent"][:, 3], norms) if self.pending else norms
        total = mx.concatenate([norms[:, None] * code, peak[:, None]], axis=1)
        growth = total - state["sent"] if self.pending else total
        state["sent"] = total
        return self._widen(growth, averaged=False)

    def decode(self, rows: mx.array) -> tuple[mx.array, mx.array]:
        """The factor that the trainer applied to each row, and whether it did anything else."""
        sent = self.state["sent"]
        peak = sent[:, 3]
        units = mx.array([1.0] + [_FAINT] * (2 + self.ranks))
        factors, fits = [], []
        for averaged in (True, False):
            expected = self._widen(sent, averaged)
            factor = mx.where(peak == 0, 1.0, rows[:, 3:].sum(axis=1) / expected[:, 3:].sum(axis=1))
            error = mx.abs(rows - factor[:, None] * expected) / units
            allowed = _TOLERANCE * mx.abs(factor) * peak + 1e-30
            factors.append(factor)
            fits.append(mx.all(error <= allowed[:, None]))
        return mx.where(fits[0], factors[0], factors[1]), ~(fits[0] | fits[1])

    def _widen(self, rows: mx.array, averaged: bool) -> mx.array:
        if averaged:
            gain, marks = 1.0, [gain / self.ranks for gain in self._gains]
        else:
            gain = self._gains[self.rank]
            marks = [gain * (rank == self.rank) for rank in range(self.ranks)]
        gains = mx.array([gain] * 3 + [_FAINT * mark for mark in marks])
        peaks = mx.broadcast_to(rows[:, 3:], (rows.shape[0], self.ranks))
        return mx.concatenate([rows[:, :3], peaks], axis=1) * gains
