"""Bringing the ranks together on the host before mlx-lm's `evaluate` sums their losses.

It sums them on the CPU and divides on the GPU, all in one evaluation. So the GPU of the first rank
to finish its batches waits for the last, and Metal kills a GPU that waits five seconds.
"""

import sys
import traceback
from typing import Any

import mlx.core as mx

from sharded_optim.integration import Cluster, Handle, StepListener

_EVALUATE = ("mlx_lm.tuner.trainer", "evaluate")


def keep_in_step(handle: Handle) -> None:
    """For a bare trainer, whose batches are not ours: meet after each call that validates."""
    cluster = handle.cluster
    if cluster.size > 1 and cluster.comm.overlaps:
        handle.listen("validation", _Validation(cluster))


class _Validation(StepListener):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def forward_returned(self, result: Any) -> None:
        _meet_if_validating(self._cluster, result)


def _meet_if_validating(cluster: Cluster, result: Any) -> None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        # By name, because every ShardedOptimizer imports this, and mlx-lm takes seconds to import.
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _EVALUATE:
            # Only mlx-lm's own batches are sure to be as many on every rank.
            if frame.f_locals.get("iterate_batches") is frame.f_globals["iterate_batches"]:
                cluster.drain()
                with cluster.naming_faults():
                    mx.eval(result)
                cluster.meet("a validation batch")
            return
