"""Proves the collectives that training will use, before it uses them."""

import os
import time

import mlx.core as mx
import numpy as np

from ..errors import ClusterError, RankWarning, warn
from .cluster import Cluster

# Equal lengths make a swap of two messages show in their values, and not as a hang. The long
# one makes the ring backend split a message over its sockets.
_LENGTHS = (5, 5, 140_003, 5)


def check_collectives(cluster: Cluster) -> None:
    """Raise on every rank if a collective is wrong. Fall back if only the fast one is."""
    comm = cluster.comm
    cluster.agree("the self-test", {"the backend": comm.backend.name})
    wrong = _first_wrong(cluster)
    if wrong and comm.scatter != "all_sum":
        fast = comm.scatter
        comm.scatter = "all_sum"
        still_wrong = _first_wrong(cluster)
        if not still_wrong:
            warn(
                f"The {comm.backend.name} backend failed the self-test of the fast ({fast}) "
                f"reduce-scatter: {wrong}. Falling back to all_sum, which sends twice the bytes."
            )
        wrong = still_wrong
    if wrong:
        raise ClusterError(
            f"The {comm.backend.name} backend failed the self-test: {wrong}. Training on it would "
            "corrupt the model. Try another backend or MLX release."
        )


def _values(rank: int, message: int, length: int, dtype: mx.Dtype) -> np.ndarray:
    """Whole numbers that depend on rank, message and position, and sum exactly."""
    limit = 4 if dtype.size == 2 else 2**16
    return np.random.default_rng([rank, message]).integers(limit, size=length).astype(np.float32)


def _first_wrong(cluster: Cluster) -> str | None:
    """In words, the first collective that gives any rank a wrong value."""
    comm, rank, size = cluster.comm, cluster.rank, cluster.size
    cluster.meet("the self-test")
    cases = [(length, mx.float32) for length in _LENGTHS] + [(64, mx.bfloat16), (64, mx.float16)]
    # The collective's name, what it gave, and what it should have given.
    checks: list[tuple[str, mx.array, np.ndarray]] = []

    def messages(number: int, length: int, dtype: mx.Dtype) -> tuple[np.ndarray, list[range]]:
        """Each rank's message, and the part of a message that is each rank's shard."""
        length = comm.partition.padded(length * size)
        rows = np.stack([_values(r, number, length, dtype) for r in range(size)])
        return rows, [comm.partition.span(length, r) for r in range(size)]

    for number, (length, dtype) in enumerate(cases):
        rows, spans = messages(number, length, dtype)
        mine = mx.array(rows[rank]).astype(dtype)
        whole = np.concatenate([row[span] for row, span in zip(rows, spans)])
        checks.append(("all_gather", comm.gather(comm.partition.shard(mine, rank), "test"), whole))
        total = rows.sum(axis=0)[spans[rank]]
        checks.append(("reduce-scatter", comm.reduce_scatter(mine, "test"), total))

    # The trainer averages with all_sum, whichever reduce-scatter we use.
    rows, spans = messages(len(cases), 37, mx.float32)
    fast = comm.scatter
    comm.scatter = "all_sum"
    summed = comm.reduce_scatter(mx.array(rows[rank]), "test")
    comm.scatter = fast
    checks.append(("all_sum", summed, rows.sum(axis=0)[spans[rank]]))

    # Ranks ask for the results in different orders. Only the chain keeps them in step.
    results = [got for _, got, _ in checks]
    if rank % 2 == 1:
        results.reverse()
    comm.chain.evaluate(results)
    copied = comm.broadcast(mx.array(rows[rank]))
    mx.eval(copied)
    checks.append(("all_sum", copied, rows[0]))

    wrong = [name for name, got, want in checks if not np.array_equal(got.astype(mx.float32), want)]
    for other, names in enumerate(cluster.share("the self-test", wrong)):
        if names:
            return f"{names[0]} gave wrong values on rank {other}"
    return None


def measure_link(cluster: Cluster, nbytes: int, repeats: int = 3) -> float:
    """Seconds for a gather of `nbytes` from each rank: the best try, on the slowest rank."""
    row = mx.zeros(nbytes, mx.uint8)
    times = []
    for _ in range(repeats):
        cluster.meet("measuring the link")
        start = time.perf_counter()
        mx.eval(cluster.comm.exchange(row))
        times.append(time.perf_counter() - start)
    return float(max(cluster.share("measuring the link", min(times))))


def link_rate(cluster: Cluster, nbytes: int) -> float:
    """The bytes a second that a gather brings into each rank."""
    return (cluster.size - 1) * nbytes / measure_link(cluster, nbytes)


def warn_about_metal(rank: int) -> None:
    if os.environ.get("MLX_METAL_FAST_SYNCH", "0") not in ("", "0"):
        warn(
            f"MLX_METAL_FAST_SYNCH is set on rank {rank}. It makes the GPU spin on transfers and "
            "can deadlock: unset it for training.",
            RankWarning,
        )
