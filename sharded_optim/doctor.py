"""Is this cluster sound? Run on every rank: `mlx.launch --hostfile hosts.json -- <this>`."""

import argparse
import platform
import sys
import warnings
from collections.abc import Sequence

import mlx.core as mx

from .checkup import benchmark, child
from .checkup.trial import Offload, Shape, train
from .disk.speed import measure_disk
from .distributed import selftest
from .distributed.cluster import Cluster
from .distributed.watchdog import die_soon
from .errors import ClusterError
from .plan.facts import versions
from .plan.memory import machine_memory, size_text
from .plan.options import Stage

# A share of the distance that training moved a tensor. Only the order of sums may differ.
_TOLERANCE = 1e-3


def _check_stages(cluster: Cluster) -> None:
    plain = train(cluster, Shape(), None)
    stages: tuple[Stage, ...] = (1, 2, 3)
    for stage in stages:
        error = train(cluster, Shape(), stage).error(plain, Shape())
        _say(cluster, f"stage {stage}", _judged(cluster, f"Stage {stage}", error))


def _check_offload(cluster: Cluster, folder: str | None) -> None:
    shape = Shape(partly_frozen=True)
    plain = train(cluster, shape, None)
    kinds: tuple[Offload, ...] = ("frozen", "all")
    for kind in kinds:
        error = train(cluster, shape, 3, offload=kind, offload_dir=folder).error(plain, shape)
        _say(cluster, "offload", f"{kind}: {_judged(cluster, f'offload={kind}', error)}")


def _judged(cluster: Cluster, what: str, own_error: float) -> str:
    errors = cluster.share("comparing with the plain optimizer", own_error)
    for rank, error in enumerate(errors):
        if not error <= _TOLERANCE:
            raise ClusterError(
                f"{what} differs from the plain optimizer on rank {rank}, by {error:.1e} of the "
                "update. Do not train with it here; report this output."
            )
    return f"ok, within {max(errors):.0e} of the plain optimizer"


def _check_loss_and_planner(cluster: Cluster) -> None:
    for rank, findings in enumerate(child.findings_by_rank(cluster)):
        for check, verdict, text in findings:
            if verdict == "failed":
                raise ClusterError(f"The {check} on rank {rank}: {text}. Report this output.")
            if verdict == "warning":
                _say(cluster, "warning", f"{check} {rank}: {text}")
            else:
                _say(cluster, f"{check} {rank}", f"ok, {text}")


def _check_machines(cluster: Cluster) -> None:
    ranks = f"{cluster.size} ranks"
    if cluster.size == 1:
        ranks = "1 rank: start this with mlx.launch to test a cluster"
    _say(cluster, "backend", f"{cluster.comm.backend.name}, {ranks}")
    facts = [platform.node(), platform.platform(terse=True), mx.default_device().type.name]
    facts += [f"{size_text(machine_memory())} usable", f"Python {platform.python_version()}"]
    facts += [f"{name} {version}" for name, version in versions().items()]
    for rank, line in enumerate(cluster.share("listing the machines", ", ".join(facts))):
        _say(cluster, f"rank {rank}", line)
    cluster.agree("comparing versions", {f"the version of {k}": v for k, v in versions().items()})


def _check_link(cluster: Cluster) -> None:
    selftest.check_collectives(cluster)
    _say(cluster, "self-test", f"ok, reduce-scatter by {cluster.comm.scatter}")
    _say(cluster, "latency", f"{1e3 * selftest.measure_link(cluster, 4, repeats=20):.2f} ms")
    _say(cluster, "bandwidth", f"{size_text(selftest.link_rate(cluster, 2**22))}/s into each rank")


def _check_disks(cluster: Cluster, folder: str | None) -> None:
    for rank in range(cluster.size):  # In turn, since ranks may share a disk.
        with cluster.together("measuring the disk"):
            rates = measure_disk(folder, rank) if rank == cluster.rank else ()
        read, write = map(size_text, cluster.share("measuring the disk", rates)[rank])
        _say(cluster, f"disk {rank}", f"reads {read}/s, writes {write}/s")


def _benchmark(cluster: Cluster) -> None:
    lines = list(benchmark.table(cluster))
    if cluster.rank == 0:
        print("", *lines, "", sep="\n", flush=True)


def _say(cluster: Cluster, what: str, text: str) -> None:
    if cluster.rank == 0:
        print(f"{what:<10} {text}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="sharded_optim.doctor",
        description="Test this cluster: its machines, link and disks, each stage and kind of "
        "offload against the plain optimizer, the chunked loss against stock's, and a plan against "
        "a real peak. Start it with mlx.launch, as you would start training.",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long to wait for a rank that makes no progress (default: %(default)s)",
    )
    parser.add_argument(
        "--offload-dir",
        metavar="PATH",
        help="the disk to measure and offload to (default: the temporary folder)",
    )
    parser.add_argument(
        "--benchmark", action="store_true", help="also compare memory and speed, in about a minute"
    )
    args = parser.parse_args(argv)
    timeout = args.timeout
    if not timeout > 0:
        parser.error(f"--timeout must be a number above 0, not {timeout:g}")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            cluster = Cluster(None, timeout)
            _check_machines(cluster)
            if cluster.size > 1:
                _check_link(cluster)
            _check_disks(cluster, args.offload_dir)
            _check_stages(cluster)
            _check_offload(cluster, args.offload_dir)
            _check_loss_and_planner(cluster)
            if args.benchmark:
                _benchmark(cluster)
        by_rank = cluster.share("collecting the warnings", [str(w.message) for w in caught])
    except (RuntimeError, ValueError, OSError) as error:
        print(f"sharded_optim.doctor: FAILED: {error}", file=sys.stderr, flush=True)
        if argv is None:
            die_soon()
        raise SystemExit(1) from None
    for message in dict.fromkeys(message for messages in by_rank for message in messages):
        _say(cluster, "warning", message)
    _say(cluster, "result", "all checks passed")


if __name__ == "__main__":
    main()
