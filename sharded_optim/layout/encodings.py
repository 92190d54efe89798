"""The forms in which a shard is stored. The Store applies them; no one else sees the codes.

An update is often smaller than a lean code's step, and rounding to nearest would lose it every
time. So updates round by a *dither*, a number from 0 to 1 that is added before rounding down and
that changes with each step. On average they are then exact. Encoding decoded values with a
dither of one half gives the same codes again, so a checkpoint can hold plain values.
"""

import math
from collections.abc import Sequence

import mlx.core as mx

from ..compat.fanout import unstack

# The elements that share a scale.
BLOCK = 32
NEAREST = 0.5
Dither = mx.array | float


class Encoding:
    """Stores the values as they are. A subclass stores them in fewer bytes."""

    def encode(self, values: mx.array, dither: Dither = NEAREST) -> list[mx.array]:
        return [values]

    def decode(self, codes: Sequence[mx.array]) -> mx.array:
        return codes[0]

    def needed(self, codes: Sequence[mx.array], dtype: mx.Dtype) -> Sequence[mx.array]:
        """Those that `for_cast` reads."""
        return codes

    def for_cast(self, codes: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
        """The cheapest array whose cast to `dtype` is that of the decoded values."""
        return self.decode(codes)

    def nbytes(self, elements: int, dtype: mx.Dtype) -> int:
        return elements * dtype.size


class Float24(Encoding):
    """The top 24 bits of a float32, as the nearest bfloat16 and a signed byte of difference."""

    def encode(self, values: mx.array, dither: Dither = NEAREST) -> list[mx.array]:
        carry = (mx.array(dither) * 256).astype(mx.uint32)
        top = (values.astype(mx.float32).view(mx.uint32) + carry) >> 8
        return [((top + 128) >> 8).astype(mx.uint16), (top & 255).astype(mx.uint8)]

    def decode(self, codes: Sequence[mx.array]) -> mx.array:
        high, low = (code.astype(mx.uint32) for code in codes)
        top = ((high - (low >> 7)) << 8) | low
        # Halfway between two bfloat16s, a last bit makes a cast choose the one that is stored.
        return ((top << 8) | mx.equal(low, 128)).view(mx.float32)

    def needed(self, codes: Sequence[mx.array], dtype: mx.Dtype) -> Sequence[mx.array]:
        return codes[:1] if dtype == mx.bfloat16 else codes

    def for_cast(self, codes: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
        return codes[0].view(dtype) if dtype == mx.bfloat16 else self.decode(codes)

    def nbytes(self, elements: int, dtype: mx.Dtype) -> int:
        return 3 * elements


class Blocks8(Encoding):
    """A byte for a root of each value's share of the largest in its block.

    Adam divides one moment by the other, so a value far below its neighbours needs relative
    precision. A fourth root reaches down to 4e-9 of the largest; a second moment, which holds
    squares and has no sign, takes an eighth root.
    """

    def __init__(self, signed: bool) -> None:
        self._signed = signed
        # How many square roots are taken, and the largest code.
        self._roots = 2 if signed else 3
        self._top = 127 if signed else 255

    def encode(self, values: mx.array, dither: Dither = NEAREST) -> list[mx.array]:
        rows = values.astype(mx.float32).reshape(-1, BLOCK)
        scale = rows.max(axis=1, keepdims=True)
        if self._signed:
            scale = mx.maximum(scale, -rows.min(axis=1, keepdims=True))
        # No `floor`, and no `where` on the values: on a CPU both branch, which costs a third more.
        share = mx.abs(rows) / mx.where(scale > 0, scale, 1.0)
        for _ in range(self._roots):
            share = mx.sqrt(share)
        code = mx.minimum((share * self._top + dither).astype(mx.int32), self._top)
        if self._signed:
            # Minus one where the value is negative, by arithmetic in the place of a `where`.
            sign = 1 - 2 * (rows < 0)
            return [(code * sign).astype(mx.int8), scale]
        # A second moment that rounded to zero would leave a first one divided by epsilon alone.
        return [mx.maximum(code, rows > 0).astype(mx.uint8), scale]

    def decode(self, codes: Sequence[mx.array]) -> mx.array:
        code, scale = codes
        share = code.astype(mx.float32) / self._top
        for _ in range(self._roots):
            share = share * mx.abs(share)
        return (share * scale).reshape(-1)

    def nbytes(self, elements: int, dtype: mx.Dtype) -> int:
        return elements + 4 * elements // BLOCK


def dithers(step: mx.array, count: int) -> list[mx.array]:
    """For this step, `count` dithers that each spread evenly over any run of steps."""
    roots = [math.sqrt(prime) % 1 for prime in (5, 2, 3, 7, 11, 13, 17, 19)]
    turns = mx.array([int(roots[i % len(roots)] * 2**32) for i in range(count)], mx.uint32)
    return unstack(((step.astype(mx.uint32) * turns) >> 16) / 2**16)
