"""All that one sharded model keeps on this rank's disk."""

import contextlib
import os

import mlx.core as mx

from ..compat.compiling import CompileOff
from ..compat.transforms import walked_tuple
from ..distributed.cluster import Cluster
from ..plan.buckets import Bucket, Plan
from ..plan.memory import disk_use
from ..state.backing import Backing
from ..state.shards import Shards
from ..state.sources import Source
from ..state.storage import Storage
from ..state.sync import StepSync
from .frozen import Frozen
from .scratch import Scratch
from .source import InFiles, refuse_compiling
from .spill import Spill

# For the files of the rounds that are being written while those they replace are still read.
_SPARE = 1.05


class Disk(Storage):
    """Gives offloaded buckets a source or a backing on disk, and the rest those in memory.

    Making one refuses a folder that cannot be used, and changes nothing. Once it has a fault,
    every meeting raises it.
    """

    watches_steps = True

    def __init__(self, plan: Plan, cluster: Cluster, folder: str | os.PathLike[str] | None) -> None:
        self._cluster = cluster
        self._writes_state = any(bucket.state_on_disk for bucket in plan.buckets)
        self._compile_off: CompileOff | None = None
        self._scratch = Scratch(folder, cluster.rank)
        self.frozen = Frozen(self._scratch, cluster.comm.stream, cluster.rank)
        self.spill = Spill(self._scratch, cluster)
        weights = [param for b in plan.buckets if b.weights_on_disk for param in b.params]
        # Whether the trainer will accumulate is not known, so there is room for float32 sums.
        state = disk_use(plan, accumulation=2, rank=cluster.rank).space
        self._scratch.require(self.frozen.to_copy(weights) + int(_SPARE * state))

    def origin(self, bucket: Bucket, shards: Shards) -> Source:
        if bucket.weights_on_disk:
            return InFiles(bucket, shards, self.frozen)
        return super().origin(bucket, shards)

    def backing(self, bucket: Bucket) -> Backing:
        return self.spill if bucket.state_on_disk else super().backing(bucket)

    def can_take(self, bucket: Bucket) -> bool:
        has_room = bucket.offloaded and self.frozen.to_copy(bucket.params) <= self._scratch.free()
        return all(self._cluster.share("releasing kept units", has_room))

    def open(self, sync: StepSync) -> None:
        self._cluster.hooks.add(self)
        self._compile_off = CompileOff()

    def serve(self, sync: StepSync) -> None:
        # A trainer evaluates the state after each step. We evaluate that step first, so that
        # gradients go to disk as they are made, and a failed read gets its own message.
        sync.inputs["disk"] = walked_tuple(sync.cluster.drain)

    def check_step(self, compiling: bool) -> None:
        refuse_compiling(compiling)

    def finish_writes(self) -> None:
        self.spill.finish()

    def confirm_load(self) -> None:
        self._cluster.meet("writing to the disk")

    def confirm_update(self) -> None:
        if self._writes_state:
            self._cluster.meet("writing the update to disk")

    def close(self) -> None:
        self._scratch.remove()
        if self._compile_off:
            self._compile_off.end()

    def evaluate_first(self) -> None:
        """Gradients go to disk as they are made, and would not fit if all were made at once."""
        self.spill.finish()

    def fault(self) -> OSError | None:
        return self._scratch.fault or self.frozen.fault()

    def explain(self, error: RuntimeError) -> Exception | None:
        if not str(error).startswith("[read]"):
            return None
        with contextlib.suppress(RuntimeError):
            mx.synchronize(self._cluster.comm.stream)  # It may hold another read's error.
        return self._cluster.fault() or OSError(
            f"Rank {self._cluster.rank} could not read offloaded weights or state ({error}). "
            "Check the disk, and resume from the last checkpoint."
        )
