"""Making the host wait for lazy reads of the disk, since Metal kills a GPU that waits too long.

`mx.load` gives arrays that are read on a CPU stream when they are needed. MLX queues what uses
them at once, so a GPU that is to cast, stack or fuse them waits for the disk.
"""

import contextlib
from collections.abc import Sequence

import mlx.core as mx

from .graph import sources_of
from .scheduling import awaited, depends


def finish_loads(arrays: Sequence[mx.array]) -> None:
    """Read now all that `arrays` are lazily made from, and compute nothing else."""
    if mx.default_device().type == mx.cpu:
        return
    loads: list[mx.array] = []
    # Where this release's graphs cannot be read, the GPU waits as it does in any MLX program.
    with contextlib.suppress(ValueError):
        loads = sources_of(arrays, "Load")
    mx.eval(loads)


def once_read(load: mx.array, stream: mx.Stream) -> mx.array:
    """A lazy read on `stream`, still lazy. When it is needed, the host waits for it."""
    if mx.default_device().type == mx.cpu:
        return load
    with mx.stream(stream):
        ready = awaited(load, [])
    return depends([mx.array(0), load], [ready])[1]
