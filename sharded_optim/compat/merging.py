"""Keeping `mx.compile` from merging a replayed layer's operations with those of its forward.

`compile_simplify`, in MLX's `compile.cpp`, merges equal operations on one array. Of three that it
does not meet in the order of its tape, it can merge the first into the second and then the third
into the first, which it has already struck from the array's users. When the array is later fused
into a kernel, that user still points at the old one, and the call fails with an `IndexError`
(`_Map_base::at`, or `unordered_map::at` on macOS). A replay repeats its forward's operations in
just such an order.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx


def unmerged(arrays: Sequence[mx.array]) -> list[mx.array]:
    """The same buffers, behind nodes that `mx.compile` neither removes nor merges."""
    # A node for each, so that an array that is not used is not kept alive by the others.
    hidden: list[Any] = [mx.depends(array, []) for array in arrays]
    return hidden
