"""All that one sharded model keeps on this rank's disk."""

import contextlib
import os

import mlx.core as mx

from ..compat.capture import supplies_compile_alone
from ..compat.compiling import CompileOff
from ..distributed.cluster import Cluster
from ..errors import warn
from ..plan.buckets import Bucket, Plan
from ..plan.memory import disk_use
from ..state.backing import Backing
from ..state.sources import Source
from ..state.storage import Storage
from ..state.store import Store
from ..state.sync import StepSync
from .frozen import Frozen
from .reads import reads_of
from .scratch import Scratch
from .source import InFiles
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

    def origin(self, bucket: Bucket, store: Store) -> Source:
        if bucket.weights_on_disk:
            return InFiles(bucket, store, self.frozen)
        return super().origin(bucket, store)

    def backing(self, bucket: Bucket) -> Backing:
        return self.spill if bucket.state_on_disk else super().backing(bucket)

    def open(self, sync: StepSync) -> None:
        reads_of(sync)  # Even with no frozen weight, it notices a trainer's evaluation of a step.
        self._cluster.hooks.add(self)
        if self._writes_state:
            self._compile_off = CompileOff()
        elif not supplies_compile_alone():
            self._compile_off = CompileOff()
            warn(
                "With this MLX release a compiled step cannot read weights from the disk, so "
                "mx.compile is off until unshard(). The results are the same, and steps are slower."
            )

    def check_step(self, compiling: bool) -> None:
        if compiling and self._compile_off:
            why = "offload='all' writes files" if self._writes_state else "Offloading reads files"
            raise RuntimeError(
                f"{why} during a step, so it turns mx.compile off. Do not call "
                "mx.enable_compile() until unshard()."
            )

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
