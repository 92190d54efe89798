"""How a step reads frozen weights from disk, compiled or not.

A compiled function keeps for good what it has read itself. So each call is given new lazy reads
as inputs, one for each use of a weight.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..compat.capture import Supply
from ..distributed.cluster import Cluster
from ..plan.buckets import Bucket
from .frozen import Frozen
from .rows import Rows

# Forward and backward. mlx-lm captures the state twice, which gives a tied table its third.
_USES = 2


class Reads:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.rows = cluster, Rows(cluster)
        # For `mx.compile` to capture. Empty unless something is offloaded.
        self.state: dict[str, Any] = {}
        self._sources: dict[Bucket, Frozen] = {}
        self._supply: Supply | None = None
        self._used: Counter[Bucket] = Counter()

    def include(self, frozen: Frozen, buckets: Sequence[Bucket]) -> None:
        self._sources |= {b: frozen for b in buckets if b.streamed and b.transient}
        # A trainer evaluates the state after each step. We evaluate that step first, so that
        # gradients go to disk as they are made, and a failed read gets its own message.
        self._supply = self._supply or Supply(self._fresh, self._cluster.drain)
        self.state.update(inputs=self._supply.state, rows=self.rows.state)

    def exclude(self, buckets: Sequence[Bucket]) -> None:
        self._sources = {b: frozen for b, frozen in self._sources.items() if b not in buckets}

    def begin_trace(self) -> None:
        self._used.clear()

    def take(self, bucket: Bucket, compiling: bool) -> list[mx.array]:
        traced = self._supply.traced if self._supply and compiling else []
        if not traced:
            return self._sources[bucket].read(bucket.params)
        # Further uses share the last read, which then stays in memory between them.
        capture, use = divmod(min(self._used[bucket], _USES * len(traced) - 1), _USES)
        self._used[bucket] += 1
        return [traced[capture][param, use] for param in bucket.params]

    def _fresh(self) -> dict[Any, mx.array]:
        inputs: dict[Any, mx.array] = {}
        for use in range(_USES):
            for frozen in dict.fromkeys(self._sources.values()):
                params = [p for b, f in self._sources.items() if f is frozen for p in b.params]
                inputs |= {(p, use): read for p, read in zip(params, frozen.read(params))}
        return inputs
