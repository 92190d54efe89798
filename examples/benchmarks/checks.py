"""The per-step checks by themselves: mlx.launch -n 2 -- python examples/benchmarks/checks.py"""

import statistics
import time

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from sharded_optim import ShardedOptimizer
from sharded_optim.state.sync import STEP

mx.random.seed(0)
optimizer = ShardedOptimizer(optim.SGD(0.1), nn.Linear(8, 8))
state = optimizer.state
# A compiled step that does nothing but meet, compare schedules and read the last step's status.
step = mx.compile(lambda: optimizer._sharding.sync.announce(STEP), inputs=state, outputs=state)
times = []
for _ in range(500):
    start = time.perf_counter()
    step()
    times.append(time.perf_counter() - start)
if mx.distributed.init().rank() == 0:
    median, mean = statistics.median(times[1:]), statistics.mean(times[1:])
    print(f"per step: median {1e3 * median:.2f} ms, mean {1e3 * mean:.2f} ms")
