"""All that one sharded model keeps on this rank's disk."""

import os
import weakref

import mlx.core as mx

from ..compat.transforms import compile_is_on
from ..distributed.cluster import Cluster
from ..plan.buckets import Plan
from ..plan.memory import disk_use
from .frozen import Frozen
from .scratch import Scratch
from .spill import Spill

# For the files of the rounds that are being written while those they replace are still read.
_SPARE = 1.05
# The disks for whose sake `mx.compile` is off, if it was on before the first of them.
_uncompiled: "weakref.WeakSet[Disk]" = weakref.WeakSet()


class Disk:
    """Making one refuses a folder that cannot be used, and changes nothing."""

    def __init__(self, plan: Plan, cluster: Cluster, folder: str | os.PathLike[str] | None) -> None:
        self._scratch = scratch = Scratch(folder, cluster.rank)
        self.frozen = Frozen(scratch, cluster.comm.stream, cluster.rank)
        self.spill = Spill(scratch, cluster)
        copies = self.frozen.to_copy([p for b in plan.buckets if b.streamed for p in b.params])
        # Whether the trainer will accumulate is not known, so there is room for float32 sums.
        scratch.require(copies + int(_SPARE * disk_use(plan, 2, cluster.rank).space))

    def fault(self) -> OSError | None:
        return self._scratch.fault or self.frozen.fault()

    def stop_compiling(self) -> None:
        if _uncompiled or compile_is_on():
            _uncompiled.add(self)
        mx.disable_compile()

    def close(self) -> None:
        self._scratch.remove()
        if self in _uncompiled and len(_uncompiled) == 1:
            mx.enable_compile()
        _uncompiled.discard(self)
