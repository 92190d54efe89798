"""Making the host wait for lazy reads of the disk, since Metal kills a GPU that waits too long.

`mx.load` gives arrays that are read on a CPU stream when they are needed. MLX queues what uses
them at once, so a GPU that is to cast, stack or fuse them waits for the disk.
"""

from collections.abc import Sequence

import mlx.core as mx

from .graph import nearest_behind
from .scheduling import awaited, depends


def finish_loads(arrays: Sequence[mx.array]) -> None:
    """Do now the reads and transfers that a GPU would wait for, in computing `arrays`."""
    if mx.default_device().type == mx.cpu:
        return
    # One at a time, so that any transfers have the same order on every rank.
    for array in nearest_behind(arrays, lambda _, stream: not stream.on_gpu):
        mx.eval(array)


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
