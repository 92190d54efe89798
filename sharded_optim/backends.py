"""Joining the group, and what each of MLX's backends can do."""

import faulthandler
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx

Group = Any  # `mx.distributed.Group`, or a double from `sharded_optim.testing`
Scatter = Literal["native", "swap", "ring", "all_sum"]


class ClusterError(RuntimeError):
    """The ranks disagree, or one of them failed."""


@dataclass(frozen=True)
class Backend:
    name: str
    sum_scatter: bool = False
    send: bool = False
    on_gpu: bool = False

    def scatter(self, ranks: int) -> Scatter:
        """The cheapest reduce-scatter. Chosen by name: trying one can freeze a ring."""
        if self.sum_scatter:
            return "native"
        if ranks == 2:
            return "swap"
        return "ring" if self.send else "all_sum"


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("ring", send=True),
        Backend("mpi", send=True),
        Backend("jaccl", sum_scatter=True, send=True),
        Backend("nccl", sum_scatter=True, on_gpu=True),
    )
}


def backend_of(group: Group) -> Backend:
    """A group does not name its backend, so read the launcher's variables in MLX's order."""
    if hasattr(group, "backend"):
        double: Backend = group.backend
        return double
    if group.size() == 1:
        return Backend("none")
    marks = {
        "nccl": mx.cuda.is_available() and "NCCL_HOST_IP" in os.environ,
        "ring": "MLX_HOSTFILE" in os.environ,
        "mpi": "OMPI_COMM_WORLD_SIZE" in os.environ,
        "jaccl": "MLX_JACCL_COORDINATOR" in os.environ,
    }
    return next((BACKENDS[name] for name, found in marks.items() if found), Backend("unknown"))


def launched_ranks() -> int:
    """How many ranks the launcher started, as far as its variables tell."""
    counts = [1]
    for name in ("MLX_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MLX_RANK"):
        if (value := os.environ.get(name, "")).isdigit():
            counts.append(int(value) + (name == "MLX_RANK"))
    for name in ("MLX_HOSTFILE", "MLX_IBV_DEVICES"):
        try:
            counts.append(len(json.loads(Path(os.environ[name]).read_text())))
        except (KeyError, OSError, ValueError, TypeError):
            continue
    return max(counts)


def join(timeout: float) -> Group:
    """The world group. Refuses to be alone where a launcher started several ranks."""
    launched = launched_ranks()
    if launched > 1:
        # `init` waits for the other ranks with the GIL held, so only faulthandler can end it.
        faulthandler.dump_traceback_later(max(timeout, 60), exit=True, file=sys.__stderr__ or 2)
    try:
        group: Group = mx.distributed.init()
    finally:
        if launched > 1:
            faulthandler.cancel_dump_traceback_later()
    if launched > 1 and group.size() == 1:
        raise ClusterError(
            f"The launcher started at least {launched} ranks, but MLX's group has 1, so each "
            "would train alone. Check that the backend given to mlx.launch is available on "
            "every machine (for MPI, set MLX_MPI_LIBNAME), then run sharded_optim.doctor."
        )
    return group
