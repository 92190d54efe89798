"""A test of your own model on eight ranks, in one process: pytest examples/test_on_fake_ranks.py"""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from sharded_optim import ShardedOptimizer
from sharded_optim.testing import run_ranks


def train(group, sharded):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = optim.SGD(0.1)  # Adam would hide a wrongly scaled gradient.
    if sharded:
        optimizer = ShardedOptimizer(optimizer, model)
    mx.random.seed(1 + group.rank())
    gradient = nn.value_and_grad(model, lambda x: mx.square(model(x) - 1).mean())
    for _ in range(3):
        _, gradients = gradient(mx.random.normal((2, 4)))
        optimizer.update(model, nn.average_gradients(gradients))
    if sharded:
        optimizer.unshard()
    return model.layers[0].weight


def test_sharding_changes_nothing():
    plain = run_ranks(8, lambda group: train(group, sharded=False))
    sharded = run_ranks(8, lambda group: train(group, sharded=True))
    assert all(mx.allclose(a, b, atol=1e-6) for a, b in zip(plain, sharded))
