"""Proves the collectives that training will use, before it uses them."""

import os
import time

import mlx.core as mx
import numpy as np

from ..errors import ClusterError, RankWarning, warn
from .cluster import Cluster

# Metal kills a process whose GPU waits about five seconds.
RISKY_SECONDS = 3.0
_PROBE_BYTES = 2**20
# Equal lengths make a swap of two messages show in their values, and not as a hang. The long
# one makes the ring backend split a message over its sockets.
_LENGTHS = (5, 5, 140_003, 5)


def check_collectives(cluster: Cluster) -> None:
    """Raise on every rank if a collective is wrong. Fall back if only the fast one is."""
    comm = cluster.comm
    cluster.agree("the self-test", {"the backend": comm.backend.name})
    wrong = _first_wrong(cluster)
    if wrong and comm.scatter != "all_sum":
        fast, comm.scatter = comm.scatter, "all_sum"
        if not (still_wrong := _first_wrong(cluster)):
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


def _values(rank: int, part: int, message: int, length: int, dtype: mx.Dtype) -> np.ndarray:
    """Whole numbers that depend on rank, message and position, and sum exactly."""
    limit = 4 if dtype.size == 2 else 2**16
    generator = np.random.default_rng([rank, part, message])
    return generator.integers(limit, size=length).astype(np.float32)


def _first_wrong(cluster: Cluster) -> str | None:
    comm, rank, size = cluster.comm, cluster.rank, cluster.size
    cluster.meet("the self-test")
    cases = [(length, mx.float32) for length in _LENGTHS] + [(64, mx.bfloat16), (64, mx.float16)]
    checks = []
    for message, (length, dtype) in enumerate(cases):
        parts = [_values(rank, part, message, length, dtype) for part in range(size)]
        mine = mx.array(np.concatenate(parts)).astype(dtype)
        firsts = np.concatenate([_values(r, 0, message, length, dtype) for r in range(size)])
        total = np.sum([_values(r, rank, message, length, dtype) for r in range(size)], axis=0)
        checks += [
            ("all_gather", comm.gather(mine[:length], "test"), firsts),
            ("reduce-scatter", comm.reduce_scatter(mine, "test"), total),
        ]
    # The trainer averages with all_sum, whichever reduce-scatter we use.
    fast, comm.scatter = comm.scatter, "all_sum"
    rows = np.stack([_values(r, 0, len(cases), 37 * size, mx.float32) for r in range(size)])
    total = rows.sum(axis=0).reshape(size, -1)[rank]
    checks.append(("all_sum", comm.reduce_scatter(mx.array(rows[rank]), "test"), total))
    comm.scatter = fast
    # Ranks ask for the results in different orders. Only the chain keeps them in step.
    comm.chain.evaluate([got for _, got, _ in checks][:: -1 if rank % 2 else 1])
    checks.append(("all_sum", comm.broadcast(mx.array(rows[rank])), rows[0]))
    mx.eval(checks[-1][1])
    names = [n for n, got, want in checks if not np.array_equal(got.astype(mx.float32), want)]
    reports = cluster.share("the self-test", names)
    failures = (f"{n[0]} gave wrong values on rank {r}" for r, n in enumerate(reports) if n)
    return next(failures, None)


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


def warn_about_metal(cluster: Cluster, name: str, nbytes: int) -> None:
    """Warn of what gets a process killed on Metal. `name` is the largest unit, of `nbytes`."""
    if os.environ.get("MLX_METAL_FAST_SYNCH", "0") not in ("", "0"):
        warn(
            f"MLX_METAL_FAST_SYNCH is set on rank {cluster.rank}. It makes the GPU spin on "
            "transfers and can deadlock: unset it for training.",
            RankWarning,
        )
    if nbytes < 8 * _PROBE_BYTES:
        return
    seconds = measure_link(cluster, _PROBE_BYTES) * nbytes / (cluster.size * _PROBE_BYTES)
    if seconds > RISKY_SECONDS and cluster.rank == 0:
        warn(
            f"On this link, gathering {name} ({nbytes / 1e6:.0f} MB) takes about {seconds:.1f} s, "
            "and Metal kills a process whose GPU waits about five. Use a faster link, smaller "
            "`units`, or a stage that keeps this unit resident."
        )
