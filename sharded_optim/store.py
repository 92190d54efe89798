"""This rank's shards of the weights and gradients, in containers that `mx.compile` captures."""

import warnings
import zlib
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np

from .cluster import Cluster
from .layout import Tensor
from .plan import Bucket, Plan
from .progress import track
from .tokens import new_token
from .units import Param


def absent() -> mx.array:
    """Stands for a missing array: compiled state may change shape, but not structure."""
    return mx.array([], mx.float32)


def raw_bytes(array: mx.array) -> np.ndarray:
    # Flattened by numpy: a dimension in MLX must stay below 2**31.
    rows = (
        mx.contiguous(array if array.ndim else array[None]).view(mx.uint8)
        if array.size
        else mx.array([])
    )
    mx.eval(rows)
    return np.asarray(rows).reshape(-1)


class Store:
    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        self.plan, self.cluster, self.comm = plan, cluster, cluster.comm
        # Masters and frozen shards. A resident weight in its master's dtype is its own master.
        self.shards: dict[Bucket, list[mx.array]] = {
            b: [] for b in plan.buckets if b.proxied or b.master_dtype != b.dtype
        }
        self.kept: dict[Bucket, list[mx.array]] = {b: [] for b in plan.buckets if b.kept}
        # Sums over ranks and micro-batches, times the loss scale.
        self.gradients = {
            b: [absent() for _ in b.layout.pieces] for b in plan.trainable if b.proxied
        }
        self.checksums: dict[Param, int] = {}
        # True while the model holds all its real weights.
        self.whole = True

    def containers(self) -> dict[str, Any]:
        return {
            "shards": list(self.shards.values()),
            "kept": list(self.kept.values()),
            "gradients": list(self.gradients.values()),
        }

    def masters(self, bucket: Bucket) -> list[mx.array]:
        """The bucket's shards, including any change made to real weights in the model."""
        held = self.shards.get(bucket)
        if held and bucket.proxied and not self.whole:
            return held
        current = bucket.layout.pack(bucket.weights(), bucket.dtype, self.comm.rank)
        if not held or bucket.master_dtype == bucket.dtype:
            return [shard.astype(bucket.master_dtype) for shard in current]
        return [mx.where(old.astype(new.dtype) == new, old, new) for old, new in zip(held, current)]

    def assign(self, bucket: Bucket, masters: list[mx.array]) -> None:
        """Replace the bucket's shards, and whatever this rank holds whole."""
        if bucket in self.shards:
            self.shards[bucket][:] = masters
        if bucket.kept:
            self.kept[bucket][:] = self.gather(bucket, masters, bucket.compute_dtype)
        elif not bucket.proxied:
            self._write(bucket, bucket.layout.unpack(self.gather(bucket, masters, bucket.dtype)))

    def gather(self, bucket: Bucket, shards: Iterable[mx.array], dtype: mx.Dtype) -> list[mx.array]:
        return [self.comm.gather(shard, bucket.label, dtype) for shard in shards]

    def fetch(self, bucket: Bucket) -> dict[Tensor, mx.array]:
        """All ranks: the bucket's whole weights, evaluated, as the model stores them."""
        flats = []
        for shard in self.masters(bucket):
            self.cluster.meet("gathering the weights")
            (flat,) = self.gather(bucket, [shard], bucket.dtype)
            mx.eval(flat)
            flats.append(flat)
        self.comm.schedule = 0
        # Copies, so that one weight that outlives the rest does not hold its whole piece.
        wholes = {t: mx.contiguous(whole) for t, whole in bucket.layout.unpack(flats).items()}
        mx.eval(list(wholes.values()))
        return wholes

    def absorb(self) -> None:
        """All ranks: take the model's weights as shards, and leave tokens, a unit at a time."""
        differing: list[str] = []
        for buckets in track("load", self.plan.units.values()):
            # A resident weight may be computed, lazily, from one that is about to be released.
            for bucket in sorted(buckets, key=lambda bucket: bucket.proxied):
                differing += self._adopt_rank_zero(bucket)
                self._shard(bucket)
            mx.clear_cache()
        self.whole = False
        if differing:
            warnings.warn(
                f"The ranks held different values of {len(differing)} parameters, first "
                f"{differing[0]}. All now hold rank 0's. Load the same file, or set the same "
                "seed, on every rank.",
                RuntimeWarning,
                stacklevel=2,
            )

    def restore(self, for_good: bool) -> None:
        """All ranks: put the real weights back in the model."""
        for bucket in self.plan.buckets:
            if bucket.proxied and not self.whole:
                self.kept.get(bucket, []).clear()
                self._write(bucket, self.fetch(bucket))
            if for_good:
                for held in (self.shards, self.kept, self.gradients):
                    held.get(bucket, []).clear()
        self.whole = True

    def discard_gradients(self) -> None:
        for shards in self.gradients.values():
            shards[:] = [absent() for _ in shards]

    def _write(self, bucket: Bucket, wholes: dict[Tensor, mx.array]) -> None:
        for param in bucket.params:
            param.write(wholes[param])

    def _adopt_rank_zero(self, bucket: Bucket) -> list[str]:
        with self.cluster.together("loading the weights"):
            for param in bucket.params:
                param.write(param.read().astype(param.dtype))
            sums = [zlib.crc32(raw_bytes(param.read()).data) for param in bucket.params]
        tables = self.cluster.share("comparing the weights", sums)
        self.checksums.update(zip(bucket.params, tables[0]))
        differing = [p.name for p, *row in zip(bucket.params, *tables) if len(set(row)) > 1]
        if differing:
            flats = bucket.layout.pack(bucket.weights(), bucket.dtype)
            for index, flat in enumerate(flats):
                self.cluster.meet("copying rank 0's weights")
                flats[index] = self.comm.broadcast(flat)
                mx.eval(flats[index])
            self._write(bucket, bucket.layout.unpack(flats))
            mx.eval(list(bucket.weights().values()))
        return differing

    def _shard(self, bucket: Bucket) -> None:
        if bucket in self.shards:
            shards = [mx.contiguous(shard) for shard in self.masters(bucket)]
            for shard in shards:
                mx.eval(shard)
            self.shards[bucket][:] = shards
        if bucket.kept:
            self.kept[bucket][:] = bucket.layout.pack(bucket.weights(), bucket.compute_dtype)
            mx.eval(self.kept[bucket])
        for param in bucket.params if bucket.proxied else ():
            param.write(new_token(self.comm.size, len(param.shape)))
