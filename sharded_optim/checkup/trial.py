"""A small model, trained by a compiled loop like mlx-lm's."""

import functools
import time
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np
from mlx.nn import Embedding, Linear, Module, RMSNorm, average_gradients, value_and_grad
from mlx.optimizers import SGD, Optimizer

from ..distributed.cluster import Cluster
from ..layout.units import flatten
from ..optimizer import ShardedOptimizer
from ..plan.options import Stage

Weights = dict[str, np.ndarray]
Offload = Literal["none", "frozen", "all"]


@dataclass(frozen=True)
class Shape:
    """By default, sizes that few numbers of ranks divide."""

    vocabulary: int = 53
    width: int = 19
    blocks: int = 3
    tokens: int = 8
    steps: int = 4
    # Whether each block's first matrix is frozen, as a base is under its adapters.
    partly_frozen: bool = False


class _Block(Module):
    def __init__(self, width: int) -> None:
        Module.__init__(self)
        self.norm = RMSNorm(width)
        self.up, self.down = Linear(width, 2 * width), Linear(2 * width, width)

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.down(mx.tanh(self.up(self.norm(x))))
        return x + y


class _Model(Module):
    """Its head is tied to the embedding."""

    def __init__(self, shape: Shape) -> None:
        Module.__init__(self)
        self.embedding = Embedding(shape.vocabulary, shape.width)
        self.layers = [_Block(shape.width) for _ in range(shape.blocks)]
        if shape.partly_frozen:
            for layer in self.layers:
                layer.up.freeze(keys="weight")

    def __call__(self, tokens: mx.array) -> Any:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.embedding.as_linear(x)


def _loss(model: _Model, tokens: mx.array) -> mx.array:
    logits = model(tokens[:, :-1])
    chosen = mx.take_along_axis(logits, tokens[:, 1:, None], axis=-1)
    return mx.mean(mx.logsumexp(logits, axis=-1, keepdims=True) - chosen)


@functools.cache
def first_weights(shape: Shape) -> Weights:
    """The same bits on every machine, which MLX's own generator does not promise."""
    generator = np.random.default_rng(0)
    bound = 1.3 / shape.width**0.5
    return {
        name: generator.uniform(-bound, bound, value.shape).astype(np.float32)
        for name, value in flatten(Module.parameters(_Model(shape))).items()
    }


@dataclass(frozen=True)
class Result:
    weights: Weights  # The trainable ones.
    peak_bytes: int
    seconds: float  # The median of the later half of the steps.

    def error(self, plain: "Result", shape: Shape) -> float:
        """In the worst tensor, as a share of the distance that training moved it."""
        start = first_weights(shape)
        errors = []
        for name, expected in plain.weights.items():
            moved = np.linalg.norm(expected - start[name])
            errors.append(np.linalg.norm(self.weights[name] - expected) / moved)
        return float(np.max(errors))


def train(
    cluster: Cluster,
    shape: Shape,
    stage: Stage | None,
    overlap: bool = True,
    compute: mx.Stream | None = None,
    offload: Offload = "none",
    offload_dir: str | None = None,
) -> Result:
    """With SGD, because Adam would hide a wrong scale. With no `stage`, it is not wrapped."""
    model = _Model(shape)
    model.load_weights([(name, mx.array(v)) for name, v in first_weights(shape).items()])
    optimizer: Optimizer = SGD(9.5 / shape.width, momentum=0.9)
    if stage:
        timeout = cluster.watchdog.timeout
        optimizer = ShardedOptimizer(
            optimizer, model, stage=stage, timeout=timeout, offload=offload, offload_dir=offload_dir
        )
        if not overlap:
            optimizer._sharding.cluster.comm.may_overlap = False
    optimizer.init(Module.trainable_parameters(model))
    state = [model.state, optimizer.state]

    @functools.partial(mx.compile, inputs=state, outputs=state)
    def step(tokens: mx.array) -> None:
        _, gradients = value_and_grad(model, _loss)(model, tokens)
        optimizer.update(model, average_gradients(gradients))

    generator = np.random.default_rng(cluster.rank)
    times = []
    mx.reset_peak_memory()
    for _ in range(shape.steps):
        start = time.perf_counter()
        # Lengths differ between ranks, as those of padded batches do.
        size = (4, shape.tokens + cluster.rank % 2)
        with mx.stream(compute or mx.default_stream(mx.default_device())):
            step(mx.array(generator.integers(shape.vocabulary, size=size)))
        if not stage:
            cluster.meet("a step of the plain optimizer")
        mx.eval(state)
        times.append(time.perf_counter() - start)
    peak = mx.get_peak_memory()
    if isinstance(optimizer, ShardedOptimizer):
        optimizer.unshard()
    trained = flatten(Module.trainable_parameters(model))
    weights = {name: np.array(value) for name, value in trained.items()}
    return Result(weights, peak, float(np.median(times[len(times) // 2 :])))
