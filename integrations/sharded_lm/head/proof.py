"""Showing, on a few tokens, that a head gives in chunks the logits of the model's true call.

It runs on made-up weights of the true shapes. The real ones may be sharded over other ranks, or
be the valueless inputs of a step that is being compiled.
"""

import math

import mlx.core as mx
import numpy as np

from sharded_lm.head.true_call import true_logits_with
from sharded_lm.head.twin import Head
from sharded_optim.integration import proofs_are_assumed

_ROWS, _TOKENS, _CUT = 2, 3, 4


def _made_up(shape: tuple[int, ...], dtype: mx.Dtype, seed: int) -> mx.array:
    """A column times a row, which is quick to make at any size."""
    generator, (*rows, width) = np.random.default_rng(seed), shape or (1,)
    if not mx.issubdtype(dtype, mx.floating):
        numbers = mx.array(generator.integers(1, 127, width)).astype(dtype)
        # Or each product would make a whole copy of its own.
        return mx.contiguous(mx.broadcast_to(numbers, shape))
    column, row = (mx.array(generator.uniform(-1, 1, s)).astype(dtype) for s in ((*rows, 1), width))
    return (column * (row / math.sqrt(width) if rows else row)).reshape(shape)


def why_inseparable(head: Head) -> str:
    """Empty if it is proved."""
    if proofs_are_assumed():
        return ""
    weights = {
        place: _made_up(w.shape, w.dtype, i) for i, (place, w) in enumerate(head.weights.items())
    }
    values = np.random.default_rng(0).normal(size=(_ROWS, _TOKENS, *head.hidden.shape[2:]))
    hidden, inputs = mx.array(values).astype(head.hidden.dtype), mx.arange(_ROWS * _TOKENS)
    try:
        true = true_logits_with(head, hidden, inputs.reshape(_ROWS, _TOKENS), weights)
        whole = head(hidden, inputs.reshape(_ROWS, _TOKENS), weights)
        flat = hidden.reshape(1, -1, *hidden.shape[2:])
        cuts = (slice(_CUT), slice(_CUT, None))
        parts = mx.concatenate([head(flat[:, cut], inputs[None, cut], weights) for cut in cuts], 1)
        # Some heads rule tokens out with an infinite logit, which no difference can compare.
        copied = mx.array_equal(whole, true, equal_nan=True) | _equal(whole, true)
        separable = _equal(parts, true)
        mx.eval(copied, separable)
    except Exception as error:
        return f"its head cannot run by itself ({type(error).__name__}: {error})"
    if not copied:
        return "a copy of its head gives other logits than the model's own call"
    if true.ndim != 3 or not separable:
        return "its head's logits for one token depend on the others, or on its place"
    return ""


def _equal(logits: mx.array, true: mx.array) -> mx.array:
    apart = mx.abs(logits.reshape(true.shape) - true).max() / mx.abs(true).max()
    # Only the order of a product's sums may differ.
    return apart <= max(4 * mx.finfo(true.dtype).eps, 1e-4)
