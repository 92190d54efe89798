"""What a GPU needs, shown with a second CPU stream in its place."""

import threading
import time
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx_lm.tuner import trainer

from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.compat.scheduling import depends
from sharded_optim.distributed import collectives, transport
from sharded_optim.distributed.backends import BACKENDS
from sharded_optim.state.store import Store
from sharded_optim.testing import rehearse, run_ranks
from tests.distributed.common import this_rank
from tests.support import cluster, models
from tests.support.parity import OPTIMIZERS, assert_same_run, trainer_run

ON_CPU = pytest.mark.skipif(
    mx.default_device() != mx.cpu, reason="only the thread that made a GPU's stream may wait for it"
)


def longest_wait(kind, stage, late, on_the_host=True):
    """On a rank: the longest that its compute stream is stuck, if rank 1 is `late` with a step."""
    if not on_the_host:
        collectives.awaited = lambda link, after: depends([link], after or [link])[0]
    stream, waits, done = mx.new_stream(mx.cpu), [], threading.Event()

    def probe():
        while not done.wait(0.05):
            start = time.monotonic()
            mx.synchronize(stream)
            waits.append(time.monotonic() - start)

    model = models.tuned(models.llama(layers=2), kind)
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, stage=stage)
    with mx.stream(stream):
        state = [model.state, optimizer.state]

        def step(*batch):
            gradients = nn.value_and_grad(model, trainer.default_loss)(model, *batch)[1]
            optimizer.update(model, nn.average_gradients(gradients))

        compiled, batch = mx.compile(step, state, state), (mx.arange(9)[None], mx.array([[0, 8]]))
        mx.eval(compiled(*batch), state)
        (thread := threading.Thread(target=probe)).start()
        compiled(*batch)
        time.sleep(late * this_rank())  # After the meeting, so the other rank is inside its step.
        mx.eval(state)
        done.set()
        thread.join()
    return max(waits, default=0)


@pytest.mark.slow
@ON_CPU
@pytest.mark.parametrize("kind", ["all", "lora"])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_that_is_ten_seconds_slower_keeps_no_compute_stream_waiting(kind, stage, tmp_path):
    assert cluster.launch(2, longest_wait, tmp_path, kind, stage, 10)[0] < 2


@ON_CPU
@pytest.mark.slow
def test_without_the_hosts_wait_the_compute_stream_would_wait(tmp_path):
    assert cluster.launch(2, longest_wait, tmp_path, "all", 3, 4, False)[0] > 2


def on_two_streams(shares):
    def train(*args, **keywords):
        with mx.stream(mx.new_stream(mx.cpu)):
            trainer.train(*args, **keywords)

    def run(kind, stage):
        model, folder = models.tuned(models.llama(layers=2), kind), f"{kind}{stage}"
        more = {"train": train, "data": models.rows(longest=20), "grad_accumulation_steps": 2}
        return trainer_run(
            model, OPTIMIZERS["sgd"](), stage, folder, keywords={"shares": shares}, **more
        )

    for kind, stages in (("all", (2, 3)), ("lora", (3,))):
        want = run(kind, 0)
        for stage in stages:
            assert_same_run(run(kind, stage), want)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "shares"), [(2, None), pytest.param(3, [5, 1, 2], marks=pytest.mark.slow)]
)
def test_overlapped_transfers_give_the_plain_optimizers_weights(ranks, shares, tmp_path):
    cluster.launch(ranks, on_two_streams, tmp_path, shares)


def test_masters_are_cast_and_gradients_added_on_the_compute_stream(monkeypatch):
    stream, seen = mx.new_stream(mx.cpu), []
    weights, scatter = Store.weights, collectives.Collectives.start_reduce_scatter

    def noted(*args, **keywords):
        seen.append(mx.default_stream(mx.cpu) == stream)
        return weights(*args, **keywords)

    def unadded(*args):
        seen.append(len(terms := scatter(*args)) == 2)
        return terms

    monkeypatch.setattr(Store, "weights", noted)
    monkeypatch.setattr(collectives.Collectives, "start_reduce_scatter", unadded)
    with rehearse(2):
        model = models.llama(layers=2, dtype=mx.bfloat16)
        ShardedOptimizer(optim.SGD(0.1), model)
        with mx.stream(stream):
            nn.value_and_grad(model, lambda: model(mx.array([[1, 2]])).sum())()
    assert len(seen) > 6 and all(seen)


def test_nccl_is_refused_inside_cuda_graphs(monkeypatch):
    monkeypatch.setattr(transport, "backend_of", lambda _: BACKENDS["nccl"])
    monkeypatch.delenv("MLX_USE_CUDA_GRAPHS", raising=False)
    group = SimpleNamespace(rank=lambda: 0, size=lambda: 2)
    with pytest.raises(ClusterError, match="MLX_USE_CUDA_GRAPHS=0"):
        transport.MlxTransport(group)
    monkeypatch.setenv("MLX_USE_CUDA_GRAPHS", "0")
    assert transport.MlxTransport(group).backend.name == "nccl"


def test_nccl_is_refused_under_a_trainer_that_sums_on_the_cpu(tmp_path):
    with pytest.raises(RuntimeError, match="which NCCL cannot do"):
        run_ranks(
            2, lambda _: trainer_run(models.llama(), optim.SGD(0.1), 3, tmp_path), backend="nccl"
        )


def test_the_wired_limit_is_set_where_the_device_has_one(monkeypatch):
    limits = []
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 10**9})
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    ShardedOptimizer(optim.SGD(0.1), models.Net())
    assert limits == [10**9]
