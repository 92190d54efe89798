"""All that a rank holds of one plan: its shards, and each bucket's source of whole weights."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..distributed.cluster import Cluster
from ..layout.encodings import NEAREST, Dither
from ..layout.units import Param
from ..plan.buckets import MASTER, Bucket, Kind, Plan, Residence
from .shards import Shards
from .storage import Storage
from .sync import StepSync


class Store(Shards):
    """Keeps the sources in step with the shards, which are all that a source itself may see.

    It is made empty, with `whole` true. `loading.absorb` fills it and makes `whole` false, and
    `loading.restore` makes it true again.
    """

    def __init__(self, plan: Plan, cluster: Cluster, storage: Storage) -> None:
        super().__init__(plan, cluster, {b: storage.backing(b) for b in plan.buckets})
        self.storage = storage
        self.sources = {bucket: storage.source(bucket, self) for bucket in plan.buckets}
        self.checksums: dict[Param, int] = {}

    def state(self, moments: bool) -> list[Any]:
        """For `mx.compile` to capture: the optimizer's moments, or all the rest."""
        state: list[Any] = []
        for (bucket, kind), codes in self._codes.items():
            is_moment = kind in self.moments.get(bucket, ())
            if self._backings[bucket].holds_arrays and is_moment == moments:
                state.append(codes)
        if not moments:
            # The others are left out because `mx.compile`, even when it is off, holds what it
            # captures until the step returns.
            captured = (b for b in self.plan.buckets if b.kept and self._backings[b].holds_arrays)
            state += [self.sources[bucket].held() for bucket in captured]
        return state

    def serve(self, sync: StepSync) -> None:
        """The weights will be used in the steps of `sync`."""
        self.storage.serve(sync)

    def assign(
        self, bucket: Bucket, kind: Kind, shards: Sequence[mx.array], dither: Dither = NEAREST
    ) -> list[Any]:
        """Write every piece. New masters also reach the bucket's source."""
        stored: list[Any] = []
        if self.holds(bucket, kind):
            stored += [self.write(bucket, kind, i, s, dither) for i, s in enumerate(shards)]
        if kind == MASTER:
            stored += self.sources[bucket].renew(shards)
        return stored

    def end_update(self, bucket: Bucket) -> None:
        """Left lazy, new kept weights would hold masters that the backing has let go of."""
        if wholes := self.sources[bucket].held():
            self._backings[bucket].end_round(list(wholes))
            self._backings[bucket].start_rounds()

    def stop_keeping(self, bucket: Bucket) -> bool:
        """Between updates: fetch it for each use from now on, if there is a place to fetch from."""
        if not bucket.kept or (bucket.kept_as_is and not self.storage.can_take(bucket)):
            return False
        kept, placeholders = self.sources[bucket], bucket.weights()
        needs_a_place = bucket.kept_as_is
        bucket.residence = Residence.TRANSIENT
        self.sources[bucket] = source = self.storage.source(bucket, self)
        if needs_a_place:
            bucket.put(kept.finish([]))
            source.take_in()
            bucket.put(placeholders)
        kept.held().clear()
        return True

    def free(self) -> None:
        for bucket, kind in self._codes:
            self.clear(bucket, kind)
        for source in self.sources.values():
            source.held().clear()
