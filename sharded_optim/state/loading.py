"""Moving the weights out of the model and into the store, and back."""

import zlib
from collections.abc import Iterator

import mlx.core as mx

from ..compat.arrays import raw_bytes
from ..compat.loads import finish_loads, loads_are_hidden
from ..errors import warn
from ..plan.buckets import MASTER, Bucket
from .placeholders import new_placeholder
from .progress import track
from .store import Store


def absorb(store: Store, load: bool = True) -> None:
    """All ranks: take the model's weights as shards, and leave placeholders, a unit at a time.

    Without `load` nothing is read or evaluated, which is enough to trace a step.
    """
    differing: list[str] = []
    for buckets in track("load", store.plan.units.values()):
        # A resident weight may be computed, lazily, from one that is about to be released.
        for bucket in sorted(buckets, key=lambda bucket: bucket.proxied):
            if load:
                differing += _adopt_rank_zero(store, bucket)
            for codes in _shard(store, bucket):
                if load:
                    mx.eval(codes)
        mx.clear_cache()
    store.storage.finish_writes()
    store.whole = False
    if differing:
        warn(
            f"The ranks held different values of {len(differing)} parameters, first "
            f"{differing[0]}. All now hold rank 0's. Load the same file, or set the same "
            "seed, on every rank."
        )


def restore(store: Store, for_good: bool) -> None:
    """All ranks: put the real weights back in the model."""
    if store.whole:
        return
    for bucket in store.plan.buckets:
        if bucket.proxied:
            bucket.put(store.sources[bucket].give_back())
            if for_good:
                store.clear(bucket, MASTER)
    store.whole = True


def _read(store: Store, bucket: Bucket) -> None:
    """Evaluate its weights, with the host and not a GPU waiting for any that are lazily loaded."""
    if loads_are_hidden():
        # Frozen ones go first, because DoRA's norms are computed from them on the GPU.
        for other in sorted(store.plan.units[bucket.unit], key=lambda other: bool(other.rule)):
            for weight in other.weights().values():
                mx.eval(weight)
    finish_loads(list(bucket.weights().values()))
    mx.eval(list(bucket.weights().values()))


def _adopt_rank_zero(store: Store, bucket: Bucket) -> list[str]:
    """Give all ranks rank 0's values of the bucket. Returns the names of those that differed."""
    with store.cluster.together("loading the weights"):
        _read(store, bucket)
        for param in bucket.params:
            param.write(param.read().astype(param.dtype))
        sums = [zlib.crc32(raw_bytes(param.read()).data) for param in bucket.params]
    tables = store.cluster.share("comparing the weights", sums)
    store.checksums.update(zip(bucket.params, tables[0]))
    differing = [p.name for p, *row in zip(bucket.params, *tables) if len(set(row)) > 1]
    if differing:
        flats = bucket.layout.pack(bucket.weights(), bucket.dtype)
        for index, flat in enumerate(flats):
            store.cluster.meet("copying rank 0's weights")
            flats[index] = store.comm.broadcast(flat)
            mx.eval(flats[index])
        bucket.put(bucket.layout.unpack(flats))
        mx.eval(list(bucket.weights().values()))
    return differing


def _shard(store: Store, bucket: Bucket) -> Iterator[list[mx.array]]:
    """Stores the bucket, yielding each piece's arrays for the caller to evaluate."""
    if store.holds(bucket, MASTER):
        for piece in range(len(bucket.layout.pieces)):
            master = mx.contiguous(store.read(bucket, MASTER, piece))
            yield store.write(bucket, MASTER, piece, master)
            del master
    yield store.sources[bucket].take_in()
    if bucket.proxied:
        for param in bucket.params:
            param.write(new_placeholder(param, store.comm.size))
