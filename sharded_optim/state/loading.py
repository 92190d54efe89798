"""Moving the weights out of the model and into the store, and back."""

import zlib
from collections.abc import Iterator

import mlx.core as mx

from ..compat.arrays import raw_bytes
from ..compat.loads import finish_loads, once_read
from ..errors import warn
from ..layout.pieces import Tensor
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
            differing += _adopt_rank_zero(store, bucket) if load else []
            for codes in _shard(store, bucket):
                mx.eval(codes if load else [])
        mx.clear_cache()
    store.finish_writes()
    store.whole = False
    if differing:
        warn(
            f"The ranks held different values of {len(differing)} parameters, first "
            f"{differing[0]}. All now hold rank 0's. Load the same file, or set the same "
            "seed, on every rank."
        )


def restore(store: Store, for_good: bool) -> None:
    """All ranks: put the real weights back in the model."""
    for bucket in (b for b in store.plan.buckets if b.proxied and not store.whole):
        wholes = store.kept(bucket) if bucket.kept_as_is else {}
        if bucket.kept:
            store.keep(bucket, {})
        if bucket.streamed:  # Lazily, as the model may not fit.
            reads = (once_read(r, store.comm.stream) for r in store.frozen.read(bucket.params))
            wholes = dict(zip(bucket.params, reads))
        bucket.put(wholes or fetch(store, bucket))
        if for_good:
            store.clear(bucket, MASTER)
    store.whole = True


def fetch(store: Store, bucket: Bucket) -> dict[Tensor, mx.array]:
    """All ranks: the bucket's whole weights, evaluated, as the model stores them."""
    flats = []
    for shard in store.shards(bucket, MASTER):
        store.cluster.meet("gathering the weights")
        flats.append(store.comm.gather(shard, bucket.label, bucket.dtype))
        store.comm.chain.evaluate(flats[-1])
    # Copies, so that one weight that outlives the rest does not hold its whole piece.
    wholes = {t: mx.contiguous(whole) for t, whole in bucket.layout.unpack(flats).items()}
    mx.eval(list(wholes.values()))
    return wholes


def _adopt_rank_zero(store: Store, bucket: Bucket) -> list[str]:
    with store.cluster.together("loading the weights"):
        finish_loads(list(bucket.weights().values()))
        mx.eval(list(bucket.weights().values()))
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
    for piece in range(len(bucket.layout.pieces)) if store.holds(bucket, MASTER) else ():
        yield store.write(bucket, MASTER, piece, mx.contiguous(store.read(bucket, MASTER, piece)))
    if bucket.kept:
        yield store.keep(bucket, {p: mx.contiguous(w) for p, w in bucket.weights().items()})
    if bucket.streamed:
        store.frozen.adopt(bucket.weights())
    for param in bucket.params if bucket.proxied else ():
        param.write(new_placeholder(param, store.comm.size))
