"""Showing, on a few tokens, that a head gives the same logits in chunks as all at once.

It runs on made-up weights of the true shapes. The real ones may be sharded over other ranks, or
be the valueless inputs of a step that is being compiled.
"""

import math

import mlx.core as mx
import numpy as np

from sharded_lm.head.twin import Head

_ROWS, _TOKENS, _CUT = 2, 3, 4


def _made_up(shape: tuple[int, ...], dtype: mx.Dtype, seed: int) -> mx.array:
    """A column times a row, which is quick to make at any size."""
    generator, (*rows, width) = np.random.default_rng(seed), shape or (1,)
    if not mx.issubdtype(dtype, mx.floating):
        return mx.broadcast_to(mx.array(generator.integers(1, 127, width)).astype(dtype), shape)
    column, row = (mx.array(generator.uniform(-1, 1, s)).astype(dtype) for s in ((*rows, 1), width))
    return (column * (row / math.sqrt(width) if rows else row)).reshape(shape)


def why_inseparable(head: Head) -> str:
    """Empty if it is proved."""
    weights = {
        place: _made_up(w.shape, w.dtype, i) for i, (place, w) in enumerate(head.weights.items())
    }
    values = np.random.default_rng(0).normal(size=(_ROWS, _TOKENS, *head.hidden.shape[2:]))
    hidden, inputs = mx.array(values).astype(head.hidden.dtype), mx.arange(_ROWS * _TOKENS)
    try:
        whole = head(hidden, inputs.reshape(_ROWS, _TOKENS), weights)
        flat = hidden.reshape(1, -1, *hidden.shape[2:])
        cuts = (slice(_CUT), slice(_CUT, None))
        parts = mx.concatenate([head(flat[:, cut], inputs[None, cut], weights) for cut in cuts], 1)
        apart = mx.abs(parts.reshape(whole.shape) - whole).max() / mx.abs(whole).max()
        # Only the order of a product's sums may differ.
        equal = whole.ndim == 3 and float(apart) <= max(4 * mx.finfo(whole.dtype).eps, 1e-4)
    except Exception as error:
        return f"its head cannot run by itself ({type(error).__name__}: {error})"
    return "" if equal else "its head's logits for one token depend on the others, or on its place"
