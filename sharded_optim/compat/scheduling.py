"""Steering when MLX computes, copies and frees. No value depends on any of this."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

# The host stops queueing while more than this many tasks are unfinished, on all streams together.
MOST_TASKS = 10
CPU_DISPATCHES_PER_TASK = 10
_CPU_RUN_AHEAD = (MOST_TASKS + 1) * CPU_DISPATCHES_PER_TASK


def walk_width() -> int:
    """MLX orders a graph by walking back from its outputs, with at most this many nodes queued."""
    return int(mx.config.get("MLX_BFS_MAX_WIDTH", 20))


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


def awaited(link: mx.array, after: Sequence[mx.array]) -> mx.array:
    """On a CPU stream: an array after `link` and `after`, for which the host itself waits.

    Another stream that uses it is then given no work until it is ready, and never waits itself.
    What leads only to `link` is queued before what leads to `after`, so the two run side by side.
    """
    zero = mx.array([0])
    # These fill the walk's queue, so it puts off `link` until it can go no further back.
    filler: Any = [mx.depends(zero, zero) for _ in range(walk_width())]
    gate: Any = mx.depends(zero, [*map(mx.stop_gradient, after), *filler, mx.stop_gradient(link)])
    # A dispatch for each part makes more tasks than the host allows, all stuck behind the gate.
    gate = mx.concatenate([gate] * (_CPU_RUN_AHEAD + CPU_DISPATCHES_PER_TASK))
    # After each node the host waits for one task, which may be one of another stream.
    for _ in range(MOST_TASKS + 1):
        gate = mx.depends(gate, gate)
    return gate  # type: ignore[no-any-return]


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
