"""Steering when MLX computes, copies and frees. No value depends on any of this."""

import threading
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

# The host stops queueing while more than this many tasks are unfinished, on all streams together.
MOST_TASKS = 10
CPU_DISPATCHES_PER_TASK = 10
_CPU_RUN_AHEAD = (MOST_TASKS + 1) * CPU_DISPATCHES_PER_TASK

_local = threading.local()  # A stream belongs to the thread that made it.


def walk_width() -> int:
    """MLX orders a graph by walking back from its outputs, with at most this many nodes queued."""
    return int(mx.config.get("MLX_BFS_MAX_WIDTH", 20))


def command_buffer_limits() -> tuple[int, int]:
    """Metal commits a command buffer past so many kernels, or at so many elements of arrays."""
    # The architecture ends in g on a base or Pro chip, s on a Max and d on an Ultra.
    tier = str(mx.device_info().get("architecture", ""))[-1:]
    usual = 50 if tier in ("s", "d") else 40
    kernels = int(mx.config.get("MLX_MAX_OPS_PER_BUFFER", usual))
    # Despite the name, MLX counts these in units of 2**20 elements, and rounds down.
    megabytes = int(mx.config.get("MLX_MAX_MB_PER_BUFFER", usual))
    return kernels, (megabytes + 1) * 2**20


def depends(arrays: Sequence[mx.array], on: Sequence[mx.array]) -> list[mx.array]:
    """`arrays`, available only after `on`. No gradient flows into `on`."""
    pinned: Any = mx.depends(list(arrays), [mx.stop_gradient(a) for a in on])
    return list(pinned)


def link_after(arrays: Sequence[mx.array]) -> mx.array:
    """A scalar that is available only after `arrays`."""
    return depends([mx.array(0)], arrays)[0]


def paced(array: mx.array, nodes: int = _CPU_RUN_AHEAD) -> mx.array:
    """`array`, held back so that what made it is freed before anything that uses it is allocated.

    MLX allocates a node's output when it queues the node, and frees the inputs only after it has
    run. The CPU queues up to a hundred nodes ahead, so a run of empty `nodes` keeps two pieces of
    work apart. A GPU queues ten command buffers ahead, which empty nodes do not fill. There the
    host waits for `array`, and the GPU is idle until the host has queued more.
    """
    if mx.default_device().type == mx.cpu:
        link: Any = mx.depends(mx.array(0), array)
        for _ in range(nodes):
            link = mx.depends(link, link)
    else:
        # A command buffer gives its signal before it frees its inputs. So the host waits a second
        # time, for an empty node in a later one.
        link = array
        for _ in range(2):
            # `mx.depends` runs on the stream of what it waits for, and this must be the GPU's.
            on_gpu: Any = mx.depends(mx.array(0), mx.stop_gradient(link))
            with mx.stream(_pacing_stream()):
                link = awaited(mx.array(0), [on_gpu])
    result: Any = mx.depends(array, link)
    return result  # type: ignore[no-any-return]


def _pacing_stream() -> mx.Stream:
    """Not the default CPU stream, where a wait would also be one for the transfers."""
    if not hasattr(_local, "stream"):
        _local.stream = mx.new_stream(mx.Device(mx.cpu))
    stream: mx.Stream = _local.stream
    return stream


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
