"""This rank's shards of the weights, masters, moments and gradients.

All of them are read and written here, a piece at a time and as plain values. How they are
encoded and where they lie is the store's own affair.
"""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from ..compat.loads import once_read
from ..compat.scheduling import depends
from ..distributed.cluster import Cluster
from ..layout.encodings import NEAREST, Dither, Encoding
from ..layout.pieces import Layout, Tensor
from ..layout.units import Param
from ..plan.buckets import GRADIENT, MASTER, Bucket, Kind, Plan
from .disk import Disk
from .frozen import Frozen
from .spill import Stored


def _absent() -> list[mx.array]:
    """Stands for a missing gradient: compiled state may change shape, but not structure."""
    return [mx.array([], mx.float32)]


class Store:
    def __init__(self, plan: Plan, cluster: Cluster, disk: Disk | None = None) -> None:
        self.plan, self.cluster, self.comm, self.disk = plan, cluster, cluster.comm, disk
        self.moments = {bucket: bucket.moments(plan.partition) for bucket in plan.trainable}
        # For each piece, the arrays that encode it. `mx.compile` captures these lists.
        self._codes: dict[tuple[Bucket, Kind], list[list[Any]]] = {}
        for bucket in plan.buckets:
            held = {MASTER: bucket.has_master, GRADIENT: bucket.proxied and bucket.rule}
            for kind in [*filter(held.get, held), *self.moments.get(bucket, ())]:
                self._codes[bucket, kind] = [[] for _ in self.layout(bucket, kind).pieces]
        # Whole weights in the compute dtype. Not as pieces, or each use would join a large one.
        self._kept: dict[Bucket, list[mx.array]] = {b: [] for b in plan.buckets if b.kept}
        self.discard_gradients()
        self.checksums: dict[Param, int] = {}
        # True while the model holds all its real weights.
        self.whole = True

    @property
    def frozen(self) -> Frozen:
        assert self.disk
        return self.disk.frozen

    def state(self, moments: bool) -> list[Any]:
        """For `mx.compile` to capture: the optimizer's moments, or all the rest."""
        held = (
            (k in self.moments.get(b, ()), v) for (b, k), v in self._codes.items() if not b.on_disk
        )
        # Even when it is off, `mx.compile` holds what it captures until the step returns.
        kept = [] if moments else [wholes for b, wholes in self._kept.items() if not b.on_disk]
        return [codes for is_moment, codes in held if is_moment == moments] + kept

    def uncaptured(self) -> list[mx.array]:
        """The kept weights that `state` leaves out."""
        return [whole for b, wholes in self._kept.items() if b.on_disk for whole in wholes]

    def holds(self, bucket: Bucket, kind: Kind) -> bool:
        return (bucket, kind) in self._codes

    def layout(self, bucket: Bucket, kind: Kind) -> Layout:
        return self.moments.get(bucket, {}).get(kind, bucket.layout)

    def read(self, bucket: Bucket, kind: Kind, piece: int) -> mx.array:
        """A master includes any change that was made to real weights in the model."""
        codes = self._get(bucket, kind, piece) if self.holds(bucket, kind) else []
        if bucket.on_disk:
            codes = [once_read(code, self.comm.stream) for code in codes]
        if kind != MASTER or (bucket.proxied and not self.whole):
            return self._encoding(bucket, kind).decode(codes)
        current = bucket.layout.pieces[piece].pack(bucket.weights(), bucket.dtype, self.comm.rank)
        if not codes or bucket.master_dtype == bucket.dtype:
            return current.astype(bucket.master_dtype)
        master = bucket.encoding(kind).decode(codes)
        return mx.where(master.astype(current.dtype) == current, master, current)

    def weights(self, bucket: Bucket, after: mx.array | None = None) -> list[mx.array]:
        """The masters in the compute dtype. Any work that this takes waits for `after`."""
        encoding, dtype, shards = bucket.encoding(MASTER), bucket.compute_dtype, []
        # Compute must not wait for the disk, so what comes from there is cast as it arrives.
        with mx.stream(self.comm.stream) if bucket.on_disk else contextlib.nullcontext():
            for piece in range(len(bucket.layout.pieces)):
                codes = encoding.needed(self._get(bucket, MASTER, piece), dtype)
                if after is not None and (len(codes) > 1 or codes[0].dtype.size != dtype.size):
                    codes = depends([mx.array(0), *codes], [after])[1:]
                shards.append(encoding.for_cast(codes, dtype).astype(dtype))
        return shards

    def kept(self, bucket: Bucket) -> dict[Tensor, mx.array]:
        # New objects, because forward may change one in place.
        return dict(zip(bucket.params, map(copy.copy, self._kept[bucket])))

    def keep(self, bucket: Bucket, wholes: Mapping[Tensor, mx.array]) -> list[mx.array]:
        """With no `wholes`, frees what was kept."""
        dtype = bucket.compute_dtype
        self._kept[bucket][:] = [wholes[p].astype(dtype) for p in bucket.params if wholes]
        return self._kept[bucket]

    def read_after(
        self, link: mx.array, bucket: Bucket, kinds: Sequence[Kind], piece: int
    ) -> list[mx.array]:
        """`read` of each of `kinds`, none of it computed before `link`."""
        if bucket.on_disk:  # Each write has been started before the next read is made.
            return [self.read(bucket, kind, piece) for kind in kinds]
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
        return self.write_together(bucket, piece, [(kind, values, dither)])

    def write_together(
        self, bucket: Bucket, piece: int, writes: Sequence[tuple[Kind, mx.array, Dither]]
    ) -> list[mx.array]:
        """`write` of several kinds that are computed from each other."""
        stored = [code for k, v, d in writes for code in self._put(bucket, k, piece, v, d)]
        if self.disk and bucket.on_disk:
            self.disk.spill.end_round()
            self.disk.spill.advance()
        return stored

    def write_gradients(
        self, bucket: Bucket, shards: Sequence[mx.array], norms: Sequence[mx.array]
    ) -> None:
        """During backward, in its order. `norms` are all else that is computed from `shards`."""
        for piece, shard in enumerate(shards):
            self._put(bucket, GRADIENT, piece, shard)
        if self.disk and bucket.on_disk:
            self.disk.spill.end_round(norms)

    def start_kept(self, bucket: Bucket) -> None:
        """After an update. Left lazy, kept weights would hold masters that are already on disk."""
        if self.disk and bucket.on_disk and bucket.kept:
            self.disk.spill.end_round([*self._kept[bucket]])
            self.disk.spill.advance()

    def finish_writes(self) -> None:
        if self.disk:
            self.disk.spill.finish()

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
        dtype = bucket.compute_dtype
        flats = [self.comm.start_gather(shard.astype(dtype), bucket.label) for shard in masters]
        with mx.stream(self.comm.stream):  # Compute has no use for them until the next step.
            wholes = bucket.layout.unpack(flats)
        if bucket.kept:
            return self.keep(bucket, wholes)
        bucket.put(wholes)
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
        for bucket in self._kept:
            self.keep(bucket, {})

    def _get(self, bucket: Bucket, kind: Kind, piece: int) -> list[mx.array]:
        codes, disk = self._codes[bucket, kind][piece], self.disk
        return [disk.spill.get(c) if disk and isinstance(c, Stored) else c for c in codes]

    def _put(
        self, bucket: Bucket, kind: Kind, piece: int, values: mx.array, dither: Dither = NEAREST
    ) -> list[mx.array]:
        codes, disk = self._encoding(bucket, kind).encode(values, dither), self.disk
        held = map(disk.spill.put, codes) if disk and bucket.on_disk else codes
        self._codes[bucket, kind][piece][:] = held
        return codes

    def _encoding(self, bucket: Bucket, kind: Kind) -> Encoding:
        return Encoding() if kind == GRADIENT else bucket.encoding(kind)
