"""Hundreds of steps with random delays: no hang, no drift and no growth."""

import gc
import random
import resource
import sys
import time

import mlx.core as mx
import pytest

from tests.distributed.common import NEEDS_MPI, Job, this_rank
from tests.support import cluster, models, parity


def memory():
    gc.collect()
    mx.synchronize()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resident *= 1 if sys.platform == "darwin" else 1024
    return [mx.get_active_memory(), mx.get_cache_memory(), resident]


def train(steps):
    delays, samples = random.Random(this_rank()), []
    job = Job(compiled=True)
    for step in range(1, steps + 1):
        time.sleep(delays.choice([0, 0, 0, 0.002, 0.02]))
        graph = job.build(*models.net_batch(step - 1, this_rank()))
        time.sleep(delays.choice([0, 0, 0, 0.002, 0.02]))
        mx.eval(graph, job.state)
        if step == 10:
            # Later, rounding differences have grown: compare early, and the ranks at the end.
            early = parity.whole_weights(job.model, job.optimizer)
        if step % (steps // 5) == 0:
            samples.append(memory())
    want = parity.loop_run(models.Net(), parity.OPTIMIZERS["sgd"](), 0, steps=10)
    parity.assert_same_weights(early, want.weights, want.start)
    assert job.optimizer.step.item() == steps
    return samples, parity.whole_weights(job.model, job.optimizer)["head"].tolist()


@pytest.mark.slow
@pytest.mark.timeout(1600)
@pytest.mark.parametrize(
    ("backend", "ranks", "steps"),
    [
        ("ring", 3, 50),
        ("ring", 3, 500),
        ("ring", 4, 200),
        pytest.param("mpi", 3, 500, marks=NEEDS_MPI),
    ],
)
def test_steps_with_random_delays_finish_with_level_memory(backend, ranks, steps, tmp_path):
    results = cluster.launch(ranks, train, tmp_path, steps, backend=backend, deadline=1500)
    for samples, head in results:
        assert head == results[0][1]
        # A leak of one scalar a step would show in the first, of one graph in the last.
        for early, late, slack in zip(samples[0], samples[-1], (1000, 2**18, 2**22)):
            assert late <= early + slack, samples
