"""This rank's shards of the weights, masters, moments and gradients.

All of them are read and written here, a piece at a time and as plain values. How they are
encoded is the bucket's choice, and where they lie is its backing's affair.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from ..compat.scheduling import depends
from ..distributed.cluster import Cluster
from ..layout.encodings import NEAREST, Dither, Encoding
from ..layout.pieces import Layout, Tensor
from ..plan.buckets import GRADIENT, MASTER, Bucket, Kind, Plan
from .backing import Backing


class Shards:
    """Those of one plan. While `whole` is true, the model has all its real weights."""

    def __init__(self, plan: Plan, cluster: Cluster, backings: Mapping[Bucket, Backing]) -> None:
        self.plan, self.cluster, self.comm = plan, cluster, cluster.comm
        self.moments = {bucket: bucket.moments(plan.partition) for bucket in plan.trainable}
        self._backings = backings
        # For each piece, the handles of the arrays that encode it. `mx.compile` may capture these.
        self._codes: dict[tuple[Bucket, Kind], list[list[Any]]] = {}
        for bucket in plan.buckets:
            for kind in self._kinds_of(bucket):
                self._codes[bucket, kind] = [[] for _ in self.layout(bucket, kind).pieces]
        self.discard_gradients()
        self.whole = True

    def holds(self, bucket: Bucket, kind: Kind) -> bool:
        return (bucket, kind) in self._codes

    def layout(self, bucket: Bucket, kind: Kind) -> Layout:
        return self.moments.get(bucket, {}).get(kind, bucket.layout)

    def read(self, bucket: Bucket, kind: Kind, piece: int) -> mx.array:
        """A master includes any change that was made to real weights in the model."""
        codes = []
        if self.holds(bucket, kind):
            codes = list(map(self._backings[bucket].get, self._codes[bucket, kind][piece]))
        model_has_weights = self.whole or not bucket.proxied
        if kind != MASTER or not model_has_weights:
            return _encoding(bucket, kind).decode(codes)
        current = bucket.layout.pieces[piece].pack(bucket.weights(), bucket.dtype, self.comm.rank)
        if not codes or bucket.master_dtype == bucket.dtype:
            return current.astype(bucket.master_dtype)
        master = bucket.encoding(kind).decode(codes)
        return mx.where(master.astype(current.dtype) == current, master, current)

    def shards(self, bucket: Bucket, kind: Kind) -> list[mx.array]:
        return [self.read(bucket, kind, i) for i in range(len(self.layout(bucket, kind).pieces))]

    def weights(self, bucket: Bucket, after: mx.array | None = None) -> list[mx.array]:
        """The masters in the compute dtype, to send. Any work that this takes waits for `after`."""
        encoding, dtype = bucket.encoding(MASTER), bucket.compute_dtype
        backing = self._backings[bucket]
        shards = []
        with backing.preparing_to_send():
            for handles in self._codes[bucket, MASTER]:
                codes = encoding.needed(list(map(backing.get_to_send, handles)), dtype)
                takes_work = len(codes) > 1 or codes[0].dtype.size != dtype.size
                if takes_work and after is not None:
                    codes = depends([mx.array(0), *codes], [after])[1:]
                shards.append(encoding.for_cast(codes, dtype).astype(dtype))
        return shards

    def read_after(
        self, link: mx.array, bucket: Bucket, kinds: Sequence[Kind], piece: int
    ) -> list[mx.array]:
        """`read` of each of `kinds`, none of it computed before `link`."""
        if not self._backings[bucket].holds_arrays:  # Its rounds keep the pieces apart already.
            return [self.read(bucket, kind, piece) for kind in kinds]
        stored = [self._codes[bucket, kind][piece] for kind in kinds if self.holds(bucket, kind)]
        others = {k: self.read(bucket, k, piece) for k in kinds if not self.holds(bucket, k)}
        # One node holds them all back, and its results take their places.
        arrays = [*others.values(), *(code for codes in stored for code in codes)]
        pinned = iter(depends(arrays, [link]))
        others = {kind: next(pinned) for kind in others}
        for codes in stored:
            codes[:] = [next(pinned) for _ in codes]
        return [others[k] if k in others else self.read(bucket, k, piece) for k in kinds]

    def write(
        self, bucket: Bucket, kind: Kind, piece: int, values: mx.array, dither: Dither = NEAREST
    ) -> list[mx.array]:
        """Returns what is now stored, unevaluated."""
        return self.write_together(bucket, piece, [(kind, values, dither)])

    def write_together(
        self, bucket: Bucket, piece: int, writes: Sequence[tuple[Kind, mx.array, Dither]]
    ) -> list[mx.array]:
        """`write` of several kinds that are computed from each other."""
        stored = []
        for kind, values, dither in writes:
            stored += self._put(bucket, kind, piece, values, dither)
        self._backings[bucket].end_round()
        self._backings[bucket].start_rounds()
        return stored

    def write_gradients(
        self, bucket: Bucket, shards: Sequence[mx.array], norms: Sequence[mx.array]
    ) -> None:
        """During backward, in its order. `norms` are all else that is computed from `shards`."""
        for piece, shard in enumerate(shards):
            self._put(bucket, GRADIENT, piece, shard, NEAREST)
        self._backings[bucket].end_round(norms)

    def write_tensor(
        self, bucket: Bucket, kind: Kind, tensor: Tensor, whole: mx.array
    ) -> list[Any]:
        """Replace this rank's part of one tensor."""
        layout = self.layout(bucket, kind)
        stored = []
        for index, _ in layout.places[tensor]:
            shard = copy.copy(self.read(bucket, kind, index))
            for segment in layout.pieces[index].held_by(self.comm.rank):
                if segment.tensor is tensor:
                    shard[segment.offset : segment.end] = segment.of(whole)
            stored += self.write(bucket, kind, index, mx.contiguous(shard))
        return stored

    def clear(self, bucket: Bucket, kind: Kind) -> None:
        for codes in self._codes.get((bucket, kind), ()):
            codes.clear()
            if kind == GRADIENT:
                # An empty array, because compiled state may change shape but not structure.
                codes.append(mx.array([], mx.float32))

    def discard_gradients(self) -> None:
        for bucket in self.plan.trainable:
            self.clear(bucket, GRADIENT)

    def _kinds_of(self, bucket: Bucket) -> list[Kind]:
        kinds = [MASTER] if bucket.has_master else []
        if bucket.proxied and bucket.rule:
            kinds.append(GRADIENT)
        return [*kinds, *self.moments.get(bucket, ())]

    def _put(
        self, bucket: Bucket, kind: Kind, piece: int, values: mx.array, dither: Dither
    ) -> list[mx.array]:
        codes = _encoding(bucket, kind).encode(values, dither)
        self._codes[bucket, kind][piece][:] = map(self._backings[bucket].put, codes)
        return codes


def _encoding(bucket: Bucket, kind: Kind) -> Encoding:
    """Gradients last only until the update, and are stored as they are."""
    return Encoding() if kind == GRADIENT else bucket.encoding(kind)
