"""Trials on made-up rows, which decide whether we stand in for mlx-lm's gated delta rule."""

import functools
import inspect
import io
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from sharded_lm.compat.delta_rule import in_spans

# From (q, k, v, g, beta, state, and perhaps a mask) to (y, the last state).
Rule = Callable[..., Sequence[mx.array]]

_PARAMETERS = ["q", "k", "v", "g", "beta", "state", "mask"]
# Of a result's norm. Some GPUs multiply float32 matrices with about three digits.
_TOLERANCE = 5e-3
_ROWS = 2


@functools.cache
def loops_over_tokens(original: Rule) -> bool:
    """Whether mlx-lm's function still has a step in its graph for every token."""
    tokens = 64
    try:
        short = _nodes(original(*_sample(tokens)))
        long = _nodes(original(*_sample(2 * tokens)))
    except (TypeError, ValueError):
        return True  # It is no longer called like this, and `chunks_match` will say so.
    return long - short >= tokens


@functools.cache
def chunks_match(original: Rule) -> bool:
    """Whether chunks give the values and gradients of mlx-lm's function."""
    if list(inspect.signature(original).parameters) != _PARAMETERS:
        return False
    # Two chunks in the first span, and a part of one in the second.
    tokens = 11
    ours = functools.partial(in_spans, chunk=4, span=8)
    some = mx.arange(_ROWS * tokens).reshape(_ROWS, tokens) % 3 > 0
    for per_channel in (False, True):
        sample = _sample(tokens, per_channel)
        for mask in (None, some):
            try:
                wanted = _results(original, sample, mask)
            except (TypeError, ValueError):
                return False
            if not all(map(_is_close, _results(ours, sample, mask), wanted)):
                return False
    return True


def _sample(tokens: int, per_channel: bool = False) -> list[mx.array]:
    """q, k, v, g, beta and the state. MLX's generator is left as it is."""
    key_heads, key_width, heads, value_width = 2, 4, 4, 3
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, _ROWS, tokens, key_heads, key_width))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v = rng.normal(size=(_ROWS, tokens, heads, value_width))
    beta = rng.uniform(0, 2, (_ROWS, tokens, heads))
    gates = (*beta.shape, key_width) if per_channel else beta.shape
    # Most gates keep nearly everything, and a few keep nearly nothing.
    g = np.exp(-np.exp(rng.normal(-3, 3, gates)))
    state = rng.normal(size=(_ROWS, heads, value_width, key_width))
    return [mx.array(array.astype(np.float32)) for array in (q, k, v, g, beta, state)]


def _results(rule: Rule, sample: list[mx.array], mask: mx.array | None) -> list[mx.array]:
    _, _, v, g, _, state = sample
    cotangents = [mx.cos(v), mx.cos(state)]
    values, gradients = mx.vjp(lambda *arrays: rule(*arrays, mask), sample, cotangents)
    # A model's gate is an exponential, so only this product reaches its weights.
    gradients[3] = gradients[3] * g
    return [*values, *gradients]


def _is_close(got: mx.array, want: mx.array) -> bool:
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    return bool(mx.linalg.norm(got - want) <= _TOLERANCE * mx.linalg.norm(want))


def _nodes(outputs: Sequence[mx.array]) -> int:
    dot = io.StringIO()
    mx.export_to_dot(dot, *outputs)
    return dot.getvalue().count("[label")
