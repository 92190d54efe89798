"""How a step reads frozen weights from disk, compiled or not.

A compiled function keeps for good what it has read itself. So each call is given new lazy reads
as inputs, one for each use of a weight.
"""

from collections import Counter
from typing import Any

import mlx.core as mx

from ..compat.capture import Supply, supplies_compile_alone
from ..compat.compiling import CompileOff
from ..distributed.cluster import Cluster
from ..plan.buckets import Bucket
from ..state.sync import StepListener, StepSync
from .frozen import Frozen
from .rows import Rows

# Forward and backward. mlx-lm captures the state twice, which gives a tied table its third.
_USES = 2
_NAME = "reads"


class Reads(StepListener):
    """The reads of one trainer's steps: its own model's, and those of models that it only runs.

    A bucket is served from `include` to `exclude`. Its uses are counted anew in each trace.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.rows = Rows(cluster)
        # A trainer evaluates the state after each step. We evaluate that step first, so that
        # gradients go to disk as they are made, and a failed read gets its own message.
        self._supply = Supply(self._fresh, cluster.drain, supplies_compile_alone())
        self.state = {"inputs": self._supply.state, "rows": self.rows.state}
        self._files: dict[Bucket, Frozen] = {}
        self._uses_in_trace: Counter[Bucket] = Counter()

    def include(self, bucket: Bucket, frozen: Frozen) -> None:
        self._files[bucket] = frozen

    def exclude(self, bucket: Bucket) -> None:
        self._files.pop(bucket, None)

    def take(self, bucket: Bucket, compiling: bool) -> list[mx.array]:
        """A lazy read of each of the bucket's weights, for one use."""
        captures = self._supply.traced
        if not (compiling and captures):
            return self._files[bucket].read(bucket.params)
        # Further uses share the last read, which then stays in memory between them.
        number = min(self._uses_in_trace[bucket], _USES * len(captures) - 1)
        self._uses_in_trace[bucket] += 1
        capture, use = divmod(number, _USES)
        return [captures[capture][param, use] for param in bucket.params]

    def trace_began(self) -> None:
        self._uses_in_trace.clear()

    def call_returned(self) -> None:
        self.rows.fill()

    def _fresh(self) -> dict[Any, mx.array]:
        inputs: dict[Any, mx.array] = {}
        if CompileOff.in_force():  # Such a step reads for itself.
            return inputs
        for use in range(_USES):
            # All of a model's at once, since each call checks that its files have not changed.
            for frozen in dict.fromkeys(self._files.values()):
                params = [p for b, own in self._files.items() if own is frozen for p in b.params]
                inputs |= {(p, use): read for p, read in zip(params, frozen.read(params))}
        return inputs


def reads_of(sync: StepSync) -> Reads:
    """Made at the first call."""
    reads = sync.listeners.get(_NAME)
    if not isinstance(reads, Reads):
        reads = Reads(sync.cluster)
        sync.listeners[_NAME] = reads
        sync.inputs[_NAME] = reads.state
    return reads
