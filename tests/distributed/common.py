"""What the cluster tests share."""

import functools
import sys
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from sharded_optim import ShardedOptimizer
from tests.support import cluster, models

NO_KERNELS = {"MLX_DISABLE_COMPILE": "1"}
NEEDS_MPI = pytest.mark.skipif(not cluster.has_mpi(), reason="needs Open MPI on Linux")
SLOW_MPI = [NEEDS_MPI, pytest.mark.slow]
REAL_BACKENDS = ["ring", pytest.param("mpi", marks=SLOW_MPI)]


def mlx_launch(ranks):
    (port,) = cluster.free_ports(1)
    launcher = Path(sys.executable).with_name("mlx.launch")
    return [str(launcher), "-n", str(ranks), "--starting-port", str(port)]


def this_rank():
    return mx.distributed.init().rank()


class Job:
    """A model, its sharded optimizer and a step like mlx-lm's."""

    def __init__(self, model=None, compiled=False, **keywords):
        self.model = model = model or models.Net()
        self.optimizer = ShardedOptimizer(optim.SGD(0.05, momentum=0.9), model, **keywords)
        self.state = [model.state, self.optimizer.state]
        self.build = functools.partial(_step, model, self.optimizer)
        if compiled:
            self.build = mx.compile(self.build, inputs=self.state, outputs=self.state)
        self.steps = 0

    def step(self, count=1):
        for _ in range(count):
            mx.eval(self.build(*models.net_batch(self.steps, this_rank())), self.state)
            self.steps += 1

    def shorten_timeout(self, seconds):
        """From here on. Start-up keeps the long one, so a loaded machine cannot fail it."""
        self.optimizer._sharding.cluster.watchdog.timeout = seconds


def _step(model, optimizer, x, y):
    loss, gradients = nn.value_and_grad(model, models.net_loss)(model, x, y)
    optimizer.update(model, nn.average_gradients(gradients))
    return loss


def failure_of(function, *args, **keywords):
    """The kind and text of what the call raises, or None."""
    try:
        function(*args, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def wait_until(test, deadline=120):
    end = time.monotonic() + deadline
    while not test():
        assert time.monotonic() < end, f"still waiting after {deadline} s"
        time.sleep(0.05)
