"""A hand-written, compiled loop: mlx.launch -n 2 -- python examples/loop.py"""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from sharded_optim import ShardedOptimizer

rank = mx.distributed.init().rank()
mx.random.seed(0)  # The same weights on every rank.
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = ShardedOptimizer(optim.AdamW(3e-3), model, stage=3, max_grad_norm=1.0)
mx.random.seed(1 + rank)  # Different data.


def loss_fn(x: mx.array, y: mx.array) -> mx.array:
    return nn.losses.mse_loss(model(x), y)


state = [model.state, optimizer.state]


@partial(mx.compile, inputs=state, outputs=state)
def step(x: mx.array, y: mx.array) -> mx.array:
    loss, gradients = nn.value_and_grad(model, loss_fn)(x, y)
    optimizer.update(model, nn.average_gradients(gradients))
    return loss


for iteration in range(1, 101):
    x = mx.random.normal((32, 8))
    loss = step(x, x.mean(axis=1, keepdims=True))
    mx.eval(loss, state)
    if rank == 0 and iteration % 20 == 0:
        print(
            f"{iteration}: loss {loss.item():.5f}, gradient norm {optimizer.grad_norm.item():.3f}"
        )

optimizer.save_trainable_weights("out/loop.safetensors")  # Every rank calls it. Rank 0 writes.
with optimizer.gathered():  # Every rank enters. Inside, any may use the model alone.
    if rank == 0:
        print(f"the mean of eight halves is about {model(mx.full((1, 8), 0.5)).item():.2f}")
