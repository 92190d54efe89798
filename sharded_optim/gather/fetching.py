"""A unit's whole weights, from wherever they are: kept, on disk, or in the ranks' shards."""

from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx
from mlx.nn import Module

from ..compat.loads import on_this_stream
from ..compat.scheduling import depends
from ..compat.transforms import Arrays
from ..layout.pieces import Tensor
from ..plan.buckets import Bucket
from ..state.rows import read_now
from ..state.store import Store
from ..state.sync import STEP, StepSync
from .replay import Method, with_arrays


def fetch_unit(
    buckets: Sequence[Bucket],
    store: Store,
    sync: StepSync,
    after: mx.array | None,
    hand_over: Callable[[Arrays, Arrays], list[mx.array]],
) -> dict[Tensor, mx.array]:
    """`after` is the unit's input. Where transfers overlap compute, they do not wait for it."""
    comm, inputs = store.comm, [] if after is None else [after]
    wholes = {t: whole for b in buckets if b.kept for t, whole in store.kept(b).items()}
    moving = [bucket for bucket in buckets if not bucket.kept]
    if not moving:
        return wholes
    if inputs and not comm.overlaps:
        comm.chain.follow(inputs)
    parts = [
        comm.start_reads(sync.reads.take(b, sync.compiling))
        if b.streamed
        else [comm.start_gather(shard, b.label) for shard in store.weights(b, comm.turn)]
        for b in moving
    ]
    arrays = [array for own in parts for array in own]
    if len(arrays) > 1 and not comm.overlaps:
        # All pieces must travel, also where this rank's graph uses only some.
        arrays = depends(arrays, [comm.chain.tail])
    handed = iter(hand_over(arrays, inputs))
    for bucket, own in zip(moving, parts):
        own = [next(handed) for _ in own]
        if bucket.streamed:
            own = [on_this_stream(read) for read in own]
            wholes |= {p: read.astype(bucket.compute_dtype) for p, read in zip(bucket.params, own)}
        else:
            wholes |= bucket.layout.unpack(own)
    return wholes


def look_up_rows(
    method: Method,
    module: Module,
    indices: mx.array,
    tables: Mapping[str, tuple[Tensor, Bucket]],
    store: Store,
    sync: StepSync,
) -> mx.array:
    """An embedding's call, on only those rows of its streamed `tables` that it looks up."""
    params, flat = [param for param, _ in tables.values()], indices.reshape(-1)
    if sync.compiling:
        rows = sync.reads.rows.read_later(store.frozen, params, flat)
        sync.announce(STEP)
    else:
        rows = read_now(store.frozen, params, flat)
    short = {key: own.astype(b.compute_dtype) for (key, (_, b)), own in zip(tables.items(), rows)}
    out: mx.array = method(with_arrays(module, short), mx.arange(flat.size).reshape(indices.shape))
    return out
