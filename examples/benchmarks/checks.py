"""What the checks cost: mlx.launch -n 2 -- python examples/benchmarks/checks.py

The share of tracing, and of an uncompiled step, that is spent in the checks of what a loop does;
and the time of the ranks' meeting by itself.
"""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_lm.tuner.trainer import default_loss
from mlx_rank import build
from workloads import WORKLOADS

from sharded_optim import ShardedOptimizer, sharding
from sharded_optim.gather import proxies
from sharded_optim.state.sync import STEP
from sharded_optim.update.gradients import Update

CHECKS = [(Update, "_judge"), (proxies, "check_rebinding"), (proxies.Proxies, "shown")]
CHECKS += [(sharding, "changes_since"), (sharding.Sharding, "follow_state")]
spent = [0.0]


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*args, **keywords)
        finally:
            spent[0] += time.perf_counter() - start

    return run


def share_of(work: Callable[[], Any]) -> float:
    spent[0], start = 0.0, time.perf_counter()
    work()
    return spent[0] / (time.perf_counter() - start - spent[0])


def main() -> None:
    work, rank = WORKLOADS["speed"], mx.distributed.init().rank()
    model = build(work)
    optimizer = ShardedOptimizer(optim.AdamW(1e-5), model)
    state, gradient = [model.state, optimizer.state], nn.value_and_grad(model, default_loss)

    def step(length: int) -> None:
        tokens = mx.arange(length + 1)[None] + rank
        gradients = gradient(model, tokens, mx.array([[0, length]]))[1]
        optimizer.update(model, nn.average_gradients(gradients))

    compiled, tracing, eager = mx.compile(step, state, state), [], []
    with contextlib.ExitStack() as stack:
        for owner, name in CHECKS:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        for turn in range(3):
            tracing.append(share_of(lambda length=work.tokens - turn: compiled(length)))
            mx.eval(state)
            eager.append(share_of(lambda: (step(work.tokens), mx.eval(state))))
    meet, times = mx.compile(lambda: optimizer._sharding.sync.announce(STEP), state, state), []
    for _ in range(200):
        start = time.perf_counter()
        meet()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(f"the checks add {statistics.median(tracing):.1%} to tracing, ", end="")
        print(f"and {statistics.median(eager):.2%} to an uncompiled step")
        print(f"a compiled step that only meets takes {1e3 * statistics.median(times):.1f} ms")


if __name__ == "__main__":
    main()
