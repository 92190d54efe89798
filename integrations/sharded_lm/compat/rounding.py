"""Rounding a merged layer to 16 bits without losing its tune, as mlx-lm's `fuse` can.

A base's weights lie on the grid of their dtype, so rounding to the nearest value takes back every
change of less than half a step. Rounding up or down at random, by nearness, keeps the change on
average, and no weight ends more than one step from its true value.
"""

import math

import mlx.core as mx

# The low bits of a float32 that each dtype lacks.
_DROPPED_BITS = {mx.bfloat16: 16, mx.float16: 13}
# Rounding to the nearest adds less noise, so it is used unless it takes this share of the change.
_HARMLESS_LOSS = 0.02
_ROWS_MEASURED = 128


def rounded(tuned: mx.array, base: mx.array, dtype: mx.Dtype) -> mx.array:
    """The float32 matrix `tuned` in `dtype`, lazily. It is the same on every call and rank."""
    if dtype not in _DROPPED_BITS:
        return tuned.astype(dtype)
    step = 1 << _DROPPED_BITS[dtype]
    nearest = _nearest_keeps_the_change(tuned, base, dtype)
    # Any two weights get independent dithers, from one draw for each row and each column.
    row_key, column_key = mx.random.split(mx.random.key(0))
    rows = mx.random.randint(0, step, (*tuned.shape[:-1], 1), mx.uint16, row_key)
    columns = mx.random.randint(0, step, tuned.shape[-1:], mx.uint16, column_key)
    dither = mx.where(nearest, step // 2, rows) ^ mx.where(nearest, 0, columns)
    bits = (tuned.view(mx.uint32) + dither) & mx.array(2**32 - step, mx.uint32)
    return bits.view(mx.float32).astype(dtype)


def _nearest_keeps_the_change(tuned: mx.array, base: mx.array, dtype: mx.Dtype) -> mx.array:
    """Judged by some rows. If none of them has changed it is false, which is the safe answer."""
    count = tuned.size // tuned.shape[-1]
    sample = mx.arange(0, count, math.ceil(count / _ROWS_MEASURED))
    tuned, base = (matrix.reshape(count, -1)[sample].astype(mx.float32) for matrix in (tuned, base))
    change, error = tuned - base, tuned.astype(dtype) - tuned
    return mx.abs((error * change).sum()) < _HARMLESS_LOSS * (change * change).sum()
