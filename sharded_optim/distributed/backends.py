"""Joining the group, and what each of MLX's backends can do."""

import faulthandler
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx

from ..errors import ClusterError

Group = Any  # `mx.distributed.Group`, or a `Transport`
Scatter = Literal["native", "swap", "ring", "all_sum"]

_NCCL_VARIABLES = {"NCCL_HOST_IP", "NCCL_PORT", "MLX_RANK", "MLX_WORLD_SIZE"}
# Machines take their own time to start Python, however short `timeout` is.
_SHORTEST_START = 60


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
        if ranks == 2:  # A swap uses the link both ways at once, where a ring's hop takes turns.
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
    if group.size() == 1:
        return Backend("none")
    found = os.environ.keys()
    if mx.cuda.is_available() and found >= _NCCL_VARIABLES:
        return BACKENDS["nccl"]
    if found >= {"MLX_HOSTFILE", "MLX_RANK"}:
        return BACKENDS["ring"]
    if "OMPI_COMM_WORLD_SIZE" in found:
        return BACKENDS["mpi"]
    if found & {"MLX_JACCL_COORDINATOR", "JACCL_COORDINATOR"}:
        return BACKENDS["jaccl"]
    return Backend("unknown")


def launched_ranks() -> int:
    """How many ranks the launcher started, as far as its variables tell."""
    counts = [1]
    for name in ("MLX_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if os.environ.get(name, "").isdigit():
            counts.append(int(os.environ[name]))
    for name in ("MLX_RANK", "JACCL_RANK"):
        if os.environ.get(name, "").isdigit():
            counts.append(int(os.environ[name]) + 1)
    for name in ("MLX_HOSTFILE", "MLX_IBV_DEVICES", "JACCL_IBV_DEVICES"):
        try:
            counts.append(len(json.loads(Path(os.environ[name]).read_text())))
        except (KeyError, OSError, ValueError, TypeError):
            continue
    return max(counts)


def join_world(timeout: float) -> Group:
    return _wait_for_all_ranks_to_start(timeout) if launched_ranks() > 1 else mx.distributed.init()


def _wait_for_all_ranks_to_start(timeout: float) -> Group:
    # `init` waits with the GIL held, so only faulthandler can end it. That prints nothing but
    # the stack, so this function's name is the message.
    seconds = min(max(timeout, _SHORTEST_START), 1e6)
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        return mx.distributed.init()
    except RuntimeError as error:
        raise ClusterError(
            f"Rank {os.environ.get('MLX_RANK', '?')} cannot join the others: {error} Check that "
            "every rank started, and that the hostfile's addresses can be reached."
        ) from error
    finally:
        faulthandler.cancel_dump_traceback_later()
