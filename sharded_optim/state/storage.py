"""Which source and which backing each bucket gets."""

from ..distributed.cluster import MeetingHook
from ..plan.buckets import Bucket
from .backing import Backing
from .shards import Shards
from .sources import InModel, InShards, Kept, Source
from .sync import StepSync


class Storage(MeetingHook):
    """The place where one sharded model lies. This one is the ranks' memory, which cannot fail.

    Another place is a subclass, which overrides `origin` or `backing`. It is made before the model
    changes, is in use from `open` to `close`, and outlives a change of plan.
    """

    # Whether the ranks' meetings must cover all of backward, so that the hook sees its errors.
    watches_steps = False

    def source(self, bucket: Bucket, shards: Shards) -> Source:
        if not bucket.proxied:
            return InModel(bucket, shards)
        if bucket.kept_as_is:
            return Kept(bucket, shards, origin=None)
        origin = self.origin(bucket, shards)
        return Kept(bucket, shards, origin) if bucket.kept else origin

    def origin(self, bucket: Bucket, shards: Shards) -> Source:
        """The source that holds a proxied bucket's exact weights."""
        return InShards(bucket, shards)

    def backing(self, bucket: Bucket) -> Backing:
        return Backing()

    def can_take(self, bucket: Bucket) -> bool:
        """All ranks: whether each has room for weights that were only in memory so far."""
        return False

    def open(self, sync: StepSync) -> None: ...

    def serve(self, sync: StepSync) -> None:
        """Its weights will be used in the steps of `sync`: its own model's, or another's."""

    def check_step(self, compiling: bool) -> None:
        """Raise if a step cannot be taken in this way."""

    def finish_writes(self) -> None:
        """Return once all that was put in a backing has arrived."""

    def confirm_load(self) -> None:
        """All ranks: raise if any has failed to store the model."""

    def confirm_update(self) -> None:
        """All ranks, after an update that was not compiled: raise if any has failed to store it."""

    def close(self) -> None: ...
