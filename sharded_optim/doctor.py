"""Is this cluster sound? Run on every rank: `mlx.launch --hostfile hosts.json -- <this>`."""

import argparse
import functools
import platform
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Embedding, Linear, Module, RMSNorm, average_gradients, value_and_grad
from mlx.optimizers import SGD, Optimizer

from .distributed import selftest
from .distributed.cluster import Cluster
from .distributed.watchdog import die_soon
from .errors import ClusterError
from .layout.units import flatten
from .optimizer import ShardedOptimizer
from .plan.facts import versions
from .plan.memory import machine_memory, size_text
from .plan.options import Stage
from .state.speed import measure_disk

_STEPS = 4
_VOCABULARY, _WIDTH = 53, 19
# A share of the distance that training moved a tensor. Only the order of sums may differ.
_TOLERANCE = 1e-3

Weights = dict[str, np.ndarray]


class _Block(Module):
    def __init__(self) -> None:
        Module.__init__(self)
        self.norm = RMSNorm(_WIDTH)
        self.up, self.down = Linear(_WIDTH, 2 * _WIDTH), Linear(2 * _WIDTH, _WIDTH)

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.down(mx.tanh(self.up(self.norm(x))))
        return x + y


class _Model(Module):
    """Sizes that few numbers of ranks divide, and a head tied to the embedding."""

    def __init__(self) -> None:
        Module.__init__(self)
        self.embedding = Embedding(_VOCABULARY, _WIDTH)
        self.layers = [_Block() for _ in range(3)]

    def __call__(self, tokens: mx.array) -> Any:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.embedding.as_linear(x)


def _loss(model: _Model, tokens: mx.array) -> mx.array:
    logits = model(tokens[:, :-1])
    chosen = mx.take_along_axis(logits, tokens[:, 1:, None], axis=-1)
    return mx.mean(mx.logsumexp(logits, axis=-1, keepdims=True) - chosen)


def _weights(model: Module) -> Weights:
    return {name: np.array(value) for name, value in flatten(Module.parameters(model)).items()}


def _new_model() -> _Model:
    """The same bits on every machine, which MLX's own generator does not promise."""
    model, generator = _Model(), np.random.default_rng(0)
    shapes = {name: value.shape for name, value in _weights(model).items()}
    values = {name: generator.uniform(-0.3, 0.3, shape) for name, shape in shapes.items()}
    model.load_weights([(name, mx.array(v, mx.float32)) for name, v in values.items()])
    return model


def _train(cluster: Cluster, stage: Stage | None) -> Weights:
    """A compiled loop like mlx-lm's. SGD, because Adam would hide a wrong scale."""
    model = _new_model()
    optimizer: Optimizer = SGD(0.5, momentum=0.9)
    if stage:
        optimizer = ShardedOptimizer(
            optimizer, model, stage=stage, timeout=cluster.watchdog.timeout
        )
    optimizer.init(Module.trainable_parameters(model))
    state = [model.state, optimizer.state]

    @functools.partial(mx.compile, inputs=state, outputs=state)
    def step(tokens: mx.array) -> None:
        _, gradients = value_and_grad(model, _loss)(model, tokens)
        optimizer.update(model, average_gradients(gradients))

    generator = np.random.default_rng(cluster.rank)
    for _ in range(_STEPS):
        # Lengths differ between ranks, as those of padded batches do.
        step(mx.array(generator.integers(_VOCABULARY, size=(4, 8 + cluster.rank % 2))))
        if not stage:
            cluster.meet("a step of the plain optimizer")
        mx.eval(state)
    if isinstance(optimizer, ShardedOptimizer):
        optimizer.unshard()
    return _weights(model)


def _check_stages(cluster: Cluster) -> None:
    start, plain = _weights(_new_model()), _train(cluster, None)
    stages: tuple[Stage, ...] = (1, 2, 3)
    for stage in stages:
        got = _train(cluster, stage)
        errors = [
            np.linalg.norm(got[n] - w) / np.linalg.norm(w - start[n]) for n, w in plain.items()
        ]
        worst = cluster.share("comparing with the plain optimizer", float(np.max(errors)))
        for rank, error in enumerate(worst):
            if not error <= _TOLERANCE:
                raise ClusterError(
                    f"Stage {stage} differs from the plain optimizer on rank {rank}, by "
                    f"{error:.1e} of the update. Do not train with it here; report this output."
                )
        _say(cluster, f"stage {stage}", f"ok, within {max(worst):.0e} of the plain optimizer")


def _check_machines(cluster: Cluster) -> None:
    ranks = "1 rank: start this with mlx.launch to test a cluster"
    ranks = f"{cluster.size} ranks" if cluster.size > 1 else ranks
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
    _say(cluster, "bandwidth", f"{size_text(selftest.link_rate(cluster))}/s into each rank")


def _check_disks(cluster: Cluster, folder: str | None) -> None:
    for rank in range(cluster.size):  # In turn, since ranks may share a disk.
        with cluster.together("measuring the disk"):
            rates = measure_disk(folder, rank) if rank == cluster.rank else ()
        read, write = map(size_text, cluster.share("measuring the disk", rates)[rank])
        _say(cluster, f"disk {rank}", f"reads {read}/s, writes {write}/s")


def _say(cluster: Cluster, what: str, text: str) -> None:
    if cluster.rank == 0:
        print(f"{what:<10} {text}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="sharded_optim.doctor",
        description="Test this cluster: its machines, link and disks, and each stage against the "
        "plain optimizer. Start it with mlx.launch, as you would start training.",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long to wait for a rank that makes no progress (default: %(default)s)",
    )
    parser.add_argument(
        "--offload-dir", metavar="PATH", help="the disk to measure (default: the temporary folder)"
    )
    args = parser.parse_args(argv)
    if not (timeout := args.timeout) > 0:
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
