"""This rank's shards of the weights, masters, moments and gradients.

All of them are read and written here, a piece at a time and as plain values. How they are
encoded and where they lie is the store's own affair.
"""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..compat.scheduling import depends
from ..distributed.cluster import Cluster
from ..layout.encodings import NEAREST, Dither, Encoding
from ..layout.pieces import Layout, Tensor
from ..layout.units import Param
from ..plan.buckets import GRADIENT, KEPT, MASTER, Bucket, Kind, Plan


def _absent() -> list[mx.array]:
    """Stands for a missing gradient: compiled state may change shape, but not structure."""
    return [mx.array([], mx.float32)]


class Store:
    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        self.plan, self.cluster, self.comm = plan, cluster, cluster.comm
        self.moments = {bucket: bucket.moments(plan.partition) for bucket in plan.trainable}
        # For each piece, the arrays that encode it. `mx.compile` captures these lists.
        self._codes: dict[tuple[Bucket, Kind], list[list[mx.array]]] = {}
        for bucket in plan.buckets:
            held = {
                # A resident weight in its master's dtype is its own master.
                MASTER: bucket.proxied or bucket.master_dtype != bucket.dtype,
                KEPT: bucket.kept,
                GRADIENT: bucket.proxied and bucket.rule,
            }
            for kind in [*filter(held.get, held), *self.moments.get(bucket, ())]:
                self._codes[bucket, kind] = [[] for _ in self.layout(bucket, kind).pieces]
        self.discard_gradients()
        self.checksums: dict[Param, int] = {}
        # True while the model holds all its real weights.
        self.whole = True

    def state(self, moments: bool) -> list[Any]:
        """For `mx.compile` to capture: the optimizer's moments, or all the rest."""
        return [v for (b, k), v in self._codes.items() if (k in self.moments.get(b, ())) == moments]

    def holds(self, bucket: Bucket, kind: Kind) -> bool:
        return (bucket, kind) in self._codes

    def layout(self, bucket: Bucket, kind: Kind) -> Layout:
        return self.moments.get(bucket, {}).get(kind, bucket.layout)

    def read(self, bucket: Bucket, kind: Kind, piece: int) -> mx.array:
        """A master includes any change that was made to real weights in the model."""
        codes = self._codes[bucket, kind][piece] if self.holds(bucket, kind) else []
        if kind != MASTER or (bucket.proxied and not self.whole):
            return self._encoding(bucket, kind).decode(codes)
        current = bucket.layout.pieces[piece].pack(bucket.weights(), bucket.dtype, self.comm.rank)
        if not codes or bucket.master_dtype == bucket.dtype:
            return current.astype(bucket.master_dtype)
        master = bucket.encoding(kind).decode(codes)
        return mx.where(master.astype(current.dtype) == current, master, current)

    def weights(self, bucket: Bucket, after: mx.array | None = None) -> list[mx.array]:
        """The masters, ready for their cast to the compute dtype. Decoding waits for `after`."""
        pieces = self._codes[bucket, MASTER]
        if after is not None:
            pieces = [depends(codes, [after]) if len(codes) > 1 else codes for codes in pieces]
        return [bucket.encoding(MASTER).for_cast(codes, bucket.compute_dtype) for codes in pieces]

    def read_after(
        self, link: mx.array, bucket: Bucket, kinds: Sequence[Kind], piece: int
    ) -> list[mx.array]:
        """`read` of each of `kinds`, none of it computed before `link`."""
        held = [self._codes[bucket, kind][piece] for kind in kinds if self.holds(bucket, kind)]
        own = [self.read(bucket, kind, piece) for kind in kinds if not self.holds(bucket, kind)]
        pinned = iter(depends([*own, *(code for codes in held for code in codes)], [link]))
        own = [next(pinned) for _ in own]
        for codes in held:
            codes[:] = [next(pinned) for _ in codes]
        return [self.read(bucket, k, piece) if self.holds(bucket, k) else own.pop() for k in kinds]

    def write(
        self, bucket: Bucket, kind: Kind, piece: int, values: mx.array, dither: Dither = NEAREST
    ) -> list[mx.array]:
        """Returns what is now stored, unevaluated."""
        codes = self._encoding(bucket, kind).encode(values, dither)
        self._codes[bucket, kind][piece][:] = codes
        return codes

    def write_tensor(
        self, bucket: Bucket, kind: Kind, tensor: Tensor, whole: mx.array
    ) -> list[Any]:
        """Replace this rank's part of one tensor."""
        layout, stored = self.layout(bucket, kind), []
        for index, _ in layout.places[tensor]:
            shard = copy.copy(self.read(bucket, kind, index))
            for segment in layout.pieces[index].held_by(self.comm.rank):
                if segment.tensor is tensor:
                    shard[segment.offset : segment.end] = segment.of(whole)
            stored += self.write(bucket, kind, index, mx.contiguous(shard))
        return stored

    def shards(self, bucket: Bucket, kind: Kind) -> list[mx.array]:
        return [self.read(bucket, kind, i) for i in range(len(self.layout(bucket, kind).pieces))]

    def assign(
        self, bucket: Bucket, kind: Kind, shards: Sequence[mx.array], dither: Dither = NEAREST
    ) -> list[Any]:
        """Write every piece. New masters are also gathered, where weights are held whole."""
        held = shards if self.holds(bucket, kind) else ()
        stored: list[Any] = [self.write(bucket, kind, *piece, dither) for piece in enumerate(held)]
        return stored + self.regather(bucket, shards) if kind == MASTER else stored

    def regather(self, bucket: Bucket, masters: Sequence[mx.array]) -> list[Any]:
        """Renew the whole weights: from the stored masters, or from these if none are stored."""
        if bucket.transient:
            return []
        masters = self.weights(bucket) if self.holds(bucket, MASTER) else masters
        flats = [self.comm.gather(shard, bucket.label, bucket.compute_dtype) for shard in masters]
        if bucket.kept:
            return self.assign(bucket, KEPT, flats)
        bucket.put(wholes := bucket.layout.unpack(flats))
        return list(wholes.values())

    def clear(self, bucket: Bucket, kind: Kind) -> None:
        for codes in self._codes.get((bucket, kind), ()):
            codes[:] = _absent() if kind == GRADIENT else []

    def discard_gradients(self) -> None:
        for bucket in self.plan.trainable:
            self.clear(bucket, GRADIENT)

    def free(self) -> None:
        for bucket, kind in self._codes:
            self.clear(bucket, kind)

    def _encoding(self, bucket: Bucket, kind: Kind) -> Encoding:
        return Encoding() if kind in (GRADIENT, KEPT) else bucket.encoding(kind)
