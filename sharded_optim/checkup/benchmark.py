"""Each stage beside the plain optimizer on these machines, as a Markdown table."""

import gc
from collections.abc import Iterator

import mlx.core as mx

from ..distributed.cluster import Cluster
from ..plan.memory import size_text
from ..plan.options import Stage
from ..testing.rehearsal import rehearse
from .trial import Result, Shape, first_weights, train

_ON_GPU = Shape(vocabulary=4096, width=1024, blocks=8, tokens=512, steps=8)
_ON_CPU = Shape(vocabulary=1024, width=384, blocks=8, tokens=16, steps=8)
_COMPARING = "comparing the benchmark's figures"


def hidden_share(alone: float, serial: float, overlapped: float) -> float | None:
    """Of the time that could be hidden, which is the shorter of compute and the transfers.

    None where that is too little to tell from noise.
    """
    hideable = min(alone, serial - alone)
    return (serial - overlapped) / hideable if hideable > serial / 10 else None


def table(cluster: Cluster) -> Iterator[str]:
    """All ranks."""
    on_gpu = mx.default_device() == mx.gpu
    stream = mx.new_stream(mx.Device(mx.cpu))
    shape = _ON_GPU if all(cluster.share(_COMPARING, on_gpu)) else _ON_CPU

    def trial(stage: Stage | None, overlap: bool = True) -> Result:
        gc.collect()  # Or the last trial's arrays would count in this one's peak.
        # On a CPU, compute gets a stream of its own, as it has on a GPU.
        return train(cluster, shape, stage, overlap, None if on_gpu else stream)

    def worst(value: float) -> float:
        return float(max(cluster.share(_COMPARING, value)))

    size = sum(weight.size for weight in first_weights(shape).values())
    yield f"{size / 1e6:.0f}M float32 parameters, SGD, {4 * shape.tokens} tokens on each rank"
    yield ""
    yield "| Optimizer | Differs by | Peak | Step | Over plain | Transfers hidden |"
    yield "|---" * 6 + "|"
    plain = trial(None)
    stages: tuple[Stage | None, ...] = (None, 1, 2, 3)
    for stage in stages:
        result = trial(stage) if stage else plain
        hidden = None
        if stage in (2, 3) and cluster.size > 1:
            serial = worst(trial(stage, overlap=False).seconds)
            with rehearse(cluster.size):
                alone = trial(stage).seconds
            hidden = hidden_share(worst(alone), serial, worst(result.seconds))
        seconds = worst(result.seconds)
        cells = [
            f"stage {stage}" if stage else "plain",
            f"{worst(result.error(plain, shape)):.0e}",
            size_text(worst(result.peak_bytes)),
            f"{seconds:.3f} s",
            f"{seconds / worst(plain.seconds):.2f}",
            "" if hidden is None else f"{hidden:.2f}",
        ]
        yield f"| {' | '.join(cells)} |"
