"""The gated delta rule by matrix products, with a backward that keeps few states.

For each token, with a state S of `[value width, key width]`, the rule is

    S = S * g;    u = beta * (v - S @ k);    S = S + outer(u, k);    y = S @ q

Within a *chunk* of tokens each `u` is linear in the earlier ones, so one triangular system gives
them all, and only the state passes from chunk to chunk. A *span* of chunks is computed again in
backward, so only the states between spans are kept.

`mx.fast.gated_delta_update` would not do. Off Metal, and for all but a few shapes of heads, it is a
loop over the tokens. And its kernels' backward keeps states in scratch that a plan cannot see.

A model's blocks reach this code, so it reads no global that can change.
"""

# Annotations of inner functions would otherwise be globals that this code reads.
from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from sharded_optim.integration import depends

_CHUNK = 64
_CHUNKS_A_SPAN = 4
# Longer rows get longer spans, so that their graphs stay quick to trace.
_MOST_SPANS = 16
# A gate may have underflowed to zero, which has no logarithm.
_LEAST_GATE = 1e-30


def in_spans(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array | None = None,
    mask: mx.array | None = None,
    *,
    chunk: int = _CHUNK,
    span: int | None = None,
    sketch: bool = False,
) -> tuple[mx.array, mx.array]:
    """Every token's `y`, and the last state, as from mlx-lm's `gated_delta_ops`.

    `q` and `k` are `[rows, tokens, key heads, key width]`, `v` is `[rows, tokens, heads, value
    width]`, `beta` is `[rows, tokens, heads]`, and `mask` is `[rows, tokens]`. `g` is like `beta`,
    or has a gate for each channel of a key as well. `chunk` is a power of two.

    A `sketch` is for a plan of the memory. Only its first span computes, and the rest hold as much.
    """
    rows, tokens, heads, value_width = v.shape
    if state is None:
        state = mx.zeros((rows, heads, value_width, k.shape[-1]))
    if span is None:
        span = chunk * max(_CHUNKS_A_SPAN, math.ceil(tokens / chunk / _MOST_SPANS))
    columns = [q, k, v, g, beta]
    if mask is not None:
        columns.append(mask.astype(mx.float32))
    one_span = _recomputed_span(partial(_by_chunks, chunk), q.dtype)
    cuts = list(range(span, tokens, span))
    ys = []
    for parts in zip(*(mx.split(column, cuts, axis=1) for column in columns)):
        y, state = one_span(state, *parts)
        ys.append(y)
        if sketch:
            one_span = _recomputed_span(_any_function_of_all, q.dtype)
    return mx.concatenate(ys, axis=1), state


def _any_function_of_all(state: mx.array, *columns: mx.array) -> tuple[mx.array, mx.array]:
    total = mx.stack([column.sum() for column in columns]).sum()
    return columns[2] + total, state + total


def _recomputed_span(rule: Callable[..., Any], y_dtype: mx.Dtype) -> Any:
    """`rule` in float32, as a function that keeps only its arguments for backward."""

    def run(*arrays: mx.array) -> list[mx.array]:
        y, state = rule(*(array.astype(mx.float32) for array in arrays))
        return [y.astype(y_dtype), state]

    # Left alone, MLX would begin all the spans at once and finish none. So each waits for the one
    # before it, and gives its results only together.
    def forward(*arrays: mx.array) -> list[mx.array]:
        results = run(*depends(arrays, arrays[:1]))
        return depends(results, results)

    def backward(arrays: Sequence[mx.array], cotangents: Sequence[mx.array], _: Any) -> Any:
        gradients = mx.vjp(run, depends(arrays, cotangents), list(cotangents))[1]
        return tuple(depends(gradients, gradients))

    function: Any = mx.custom_function(forward)
    function.vjp(backward)
    return function


def _by_chunks(chunk: int, state: mx.array, *columns: mx.array) -> tuple[mx.array, mx.array]:
    q, k, v, g, beta, *masks = columns
    rows, tokens, key_heads, _ = k.shape
    heads, width = v.shape[2:]
    size = min(chunk, 1 << (tokens - 1).bit_length())

    def cut(x: mx.array) -> mx.array:
        """As `[chunks, rows, key heads, heads of a key head or 1, tokens, channels or 1]`."""
        x = x.reshape(rows, tokens, key_heads, x.shape[2] // key_heads, -1)
        if tokens % size:  # A token of zeros neither decays the state nor writes to it.
            x = mx.pad(x, [(0, 0), (0, -tokens % size), (0, 0), (0, 0), (0, 0)])
        return x.reshape(rows, -1, size, *x.shape[2:]).transpose(1, 0, 3, 4, 2, 5)

    logs = cut(mx.log(mx.maximum(g, _LEAST_GATE)))
    q, k, v, beta = cut(q), cut(k), cut(v), cut(beta)
    own = mx.eye(size) * (q * k).sum(axis=-1, keepdims=True)
    written = k
    if masks:
        # As in mlx-lm's loop, a masked token gets its usual `y`, and leaves no trace in the state.
        counts = cut(mx.broadcast_to(masks[0][..., None], (rows, tokens, key_heads))) > 0
        own_decay = mx.exp(mx.where(counts, 0, logs))
        logs, written = mx.where(counts, logs, 0), mx.where(counts, k, 0)
        q, k = q * own_decay, k * own_decay

    keys_overlap, queries_overlap = _overlaps([k, q], written, logs)
    solver = _inverse_of_identity_plus(beta * keys_overlap) * beta.swapaxes(-1, -2)
    since_start, until_end = _decays(logs, size)
    whole_decay = mx.exp(logs.sum(axis=-2, keepdims=True))
    terms = [q * since_start, k * since_start, v, solver, queries_overlap + own]
    terms += [written * until_end, whole_decay]

    state = state.reshape(1, rows, key_heads, -1, *state.shape[2:])
    ys = []
    for parts in zip(*(mx.split(term, len(v)) for term in terms)):
        y, state = _one_chunk(state, *parts)
        ys.append(y)
    y = mx.concatenate(ys).transpose(1, 0, 4, 2, 3, 5).reshape(rows, -1, heads, width)
    return y[:, :tokens], state.reshape(rows, heads, width, -1)


def _one_chunk(state: mx.array, *terms: mx.array) -> tuple[mx.array, mx.array]:
    q, k, v, solver, overlap, written, decay = terms
    memory = state.swapaxes(-1, -2)
    u = solver @ (v - k @ memory)
    return q @ memory + overlap @ u, state * decay + u.swapaxes(-1, -2) @ written


def _decays(logs: mx.array, run: int) -> tuple[mx.array, mx.array]:
    """In each run of so many tokens: the decay up to and with a token, and the decay after it."""
    runs = logs.reshape(*logs.shape[:-2], -1, run, logs.shape[-1])
    before = mx.cumsum(runs, axis=-2)
    after = mx.cumsum(runs, axis=-2, reverse=True, inclusive=False)
    return mx.exp(before).reshape(logs.shape), mx.exp(after).reshape(logs.shape)


def _overlaps(readers: Sequence[mx.array], written: mx.array, logs: mx.array) -> list[mx.array]:
    """At `[i, j]`, for j < i: a reader's token i times key j, as that has decayed since.

    Every decay is summed from its own tokens' logarithms. A quotient of two decays from the
    chunk's start would overflow, and a difference of their logarithms would lose its digits.
    """
    size, channels = logs.shape[-2:]
    if channels == 1:
        earlier = mx.tri(size, size, k=-1)
        decay = mx.exp(mx.cumsum(logs * earlier, axis=-2)) * earlier
        return [(reader @ written.swapaxes(-1, -2)) * decay for reader in readers]
    # Each channel decays at its own rate, so the decay must go inside the product. It is split at
    # a point between j and i, and one point serves all the pairs across two neighbouring runs.
    totals = [mx.zeros((size, size)) for _ in readers]
    for run, across in _halvings(size):
        since_start, until_end = _decays(logs, run)
        keys = (written * until_end).swapaxes(-1, -2)
        for index, reader in enumerate(readers):
            totals[index] = mx.where(across, (reader * since_start) @ keys, totals[index])
    return totals


def _halvings(size: int) -> list[tuple[int, mx.array]]:
    """For runs of 1, 2, 4... tokens: the `[i, j]` with j in a pair's first run, i in its second."""
    places = mx.arange(size)
    differing_bits = mx.tril(places[:, None] ^ places)
    return [(1 << bit, differing_bits >> bit == 1) for bit in range(size.bit_length() - 1)]


def _inverse_of_identity_plus(lower: mx.array) -> mx.array:
    """`lower` is zero on and above its diagonal. Metal has no `mx.linalg`.

    The inverses of diagonal blocks are joined in pairs. A power series would take as many
    products, but its terms grow huge and cancel where keys repeat.
    """

    def forward(lower: mx.array) -> mx.array:
        inverse = mx.broadcast_to(mx.eye(lower.shape[-1]), lower.shape)
        for run, across in _halvings(lower.shape[-1]):
            corners = mx.where(across, lower, 0)
            if run > 1:
                corners = inverse @ corners @ inverse
            inverse = inverse - corners
        return inverse

    def backward(_: mx.array, cotangent: mx.array, inverse: mx.array) -> mx.array:
        transposed = inverse.swapaxes(-1, -2)
        return -(transposed @ cotangent @ transposed)

    function: Any = mx.custom_function(forward)
    function.vjp(backward)
    inverse: mx.array = function(lower)
    return inverse
