"""Making the host wait for lazy reads of the disk, since Metal kills a GPU that waits too long.

`mx.load` gives arrays that are read on a CPU stream when they are needed. MLX queues what uses
them at once, so a GPU that is to cast, stack or fuse them waits for the disk. `finish_loads` finds
those reads in the graph. Where graphs cannot be read, `using_lazy_weights` keeps such work off the
GPU instead.
"""

import contextlib
from collections.abc import Sequence

import mlx.core as mx

from .graph import can_read_graphs, nearest_behind
from .history import History
from .scheduling import awaited, depends


def finish_loads(arrays: Sequence[mx.array]) -> None:
    """Do now the reads and transfers that a GPU would wait for, in computing `arrays`."""
    if mx.default_device().type == mx.cpu or not can_read_graphs():
        return
    pending = nearest_behind(arrays, lambda _, stream: not stream.on_gpu)
    if all(node.kind == "Load" for node in History(pending).nodes):
        mx.eval(pending)  # MLX reads them side by side.
        return
    # One at a time, so that any transfers have the same order on every rank.
    for array in pending:
        mx.eval(array)


def loads_are_hidden() -> bool:
    """Whether there is a GPU, and `finish_loads` cannot find the reads that it would wait for."""
    return mx.default_device().type == mx.gpu and not can_read_graphs()


def using_lazy_weights() -> contextlib.AbstractContextManager[object]:
    """Around code that computes with weights that may not have been read yet."""
    if not loads_are_hidden():
        return contextlib.nullcontext()
    on_cpu: contextlib.AbstractContextManager[object] = mx.stream(mx.Device(mx.cpu))
    return on_cpu


def computed_from_loads(arrays: Sequence[mx.array]) -> bool:
    """Whether evaluating `arrays` reads a file and then does more. It cannot tell on what."""
    nodes = History(arrays).nodes
    loaded = {name for node in nodes if node.kind == "Load" for name in node.outputs}
    return any(loaded.intersection(node.inputs) for node in nodes)


def once_read(load: mx.array, stream: mx.Stream) -> mx.array:
    """A lazy read on `stream`, still lazy. When it is needed, the host waits for it."""
    if mx.default_device().type == mx.cpu:
        return load
    with mx.stream(stream):
        ready = awaited(load, [])
    return on_this_stream(depends([load], [ready])[0])


def on_this_stream(array: mx.array) -> mx.array:
    """`array` with no copy and no gradient, such that an `mx.depends` of it runs on this stream.

    That takes the stream of the first input that is still to be computed. On the transfers' stream
    it would queue behind them, and a GPU that used its result would wait for them all.
    """
    return mx.stop_gradient(array)
