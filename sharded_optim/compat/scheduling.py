"""Steering when MLX computes, copies and frees. No value depends on any of this."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

_CPU_RUN_AHEAD = 110


def depends(arrays: Sequence[mx.array], on: Sequence[mx.array]) -> list[mx.array]:
    """`arrays`, available only after `on`. No gradient flows into `on`."""
    pinned: Any = mx.depends(list(arrays), [mx.stop_gradient(a) for a in on])
    return list(pinned)


def paced(array: mx.array, nodes: int = _CPU_RUN_AHEAD) -> mx.array:
    """`array`, behind a run of empty nodes, so that what made it is freed before it is used.

    The CPU backend allocates a node's output when it queues the node, up to a hundred nodes
    before it runs, and frees the inputs only afterwards.
    """
    if mx.default_device().type != mx.cpu:
        return array
    link: Any = mx.depends(mx.array(0), array)
    for _ in range(nodes):
        link = mx.depends(link, link)
    result: Any = mx.depends(array, link)
    return result  # type: ignore[no-any-return]


def row(matrix: mx.array, index: int) -> mx.array:
    """`matrix[index]` as a view. Indexing with an integer copies."""
    return matrix[index : index + 1].squeeze(0)


def in_one_kernel(apply: mx.array, old: mx.array, others: Sequence[mx.array]) -> mx.array:
    """`old` if `apply` is false, made to seem computed from `others`.

    `mx.compile` gives one kernel several results only if the last is computed from the rest.
    """
    for other in others:
        old = mx.where(apply, other.astype(old.dtype), old)
    return old
