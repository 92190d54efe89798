"""Telling the backends apart, and asking of each only what it has."""

import types

import mlx.core as mx
import pytest

from sharded_optim.distributed import backends
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.distributed.transport import connect
from sharded_optim.testing import run_ranks
from tests.distributed.common import REAL_BACKENDS, failure_of
from tests.support import cluster, models, parity

RING = {"MLX_HOSTFILE": "hosts.json", "MLX_RANK": "0"}
MPI = {"OMPI_COMM_WORLD_SIZE": "2"}
JACCL = {"MLX_JACCL_COORDINATOR": "host:1", "MLX_IBV_DEVICES": "devices.json", "MLX_RANK": "0"}
NCCL = {"NCCL_HOST_IP": "host", "NCCL_PORT": "1", "MLX_RANK": "0", "MLX_WORLD_SIZE": "2"}
GROUP = types.SimpleNamespace(rank=lambda: 0, size=lambda: 2)


@pytest.mark.parametrize(
    ("variables", "cuda", "name"),
    [
        (RING, False, "ring"),
        (MPI, False, "mpi"),
        (JACCL, False, "jaccl"),
        ({"JACCL_COORDINATOR": "host:1", "JACCL_RANK": "0"}, False, "jaccl"),
        (NCCL, True, "nccl"),
        (NCCL | RING, True, "nccl"),
        (NCCL | RING, False, "ring"),
        ({"NCCL_HOST_IP": "host"} | RING, True, "ring"),
        (RING | MPI | JACCL, False, "ring"),
        (MPI | JACCL, False, "mpi"),
        ({"MLX_HOSTFILE": "hosts.json"} | MPI, False, "mpi"),
        ({}, False, "unknown"),
    ],
)
def test_the_backend_is_the_one_that_mlx_tries_first(variables, cuda, name, monkeypatch):
    monkeypatch.setattr(backends, "os", types.SimpleNamespace(environ=variables))
    monkeypatch.setattr(mx.cuda, "is_available", lambda: cuda)
    assert backends.backend_of(GROUP).name == name


def test_an_unknown_backend_is_asked_only_for_what_all_have():
    assert [backends.Backend("unknown").scatter(n) for n in (2, 3)] == ["swap", "all_sum"]


@pytest.mark.parametrize(("variables", "device"), [(NCCL, mx.gpu), (JACCL, mx.cpu)])
def test_collectives_go_on_the_device_that_the_backend_needs(variables, device, monkeypatch):
    monkeypatch.setattr(backends, "os", types.SimpleNamespace(environ=variables))
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    monkeypatch.setenv("MLX_USE_CUDA_GRAPHS", "0")
    monkeypatch.setattr(mx, "default_stream", lambda device: device)
    assert Collectives(connect(GROUP, 60)).stream == mx.Device(device)


@pytest.mark.parametrize(
    ("backend", "operation", "dtype", "exists"),
    [
        ("nccl", "all_gather", mx.uint32, True),
        ("nccl", "sum_scatter", mx.bfloat16, True),
        *[("nccl", "all_gather", t, False) for t in (mx.bool_, mx.int16, mx.uint16, mx.complex64)],
        ("nccl", "send", mx.float32, False),
        ("jaccl", "sum_scatter", mx.float16, True),
        ("jaccl", "all_gather", mx.bool_, True),
        ("jaccl", "send", mx.float32, True),
        ("ring", "sum_scatter", mx.float32, False),
        ("mpi", "sum_scatter", mx.float32, False),
    ],
)
def test_a_double_has_only_what_its_backend_has(backend, operation, dtype, exists):
    def play(group):
        peer = [1 - group.rank()] if operation == "send" else []
        return failure_of(getattr(mx.distributed, operation), mx.ones(4, dtype), *peer)

    for told in run_ranks(2, play, backend=backend):
        assert told is None if exists else f"The {backend} backend has no" in told


def awkward(seed):
    """Frozen arrays of every dtype that NCCL lacks, beside ordinary weights."""
    model = models.Net(seed)
    for index, dtype in enumerate((mx.bool_, mx.int16, mx.uint16, mx.complex64, mx.uint32)):
        model.first[f"table{index}"] = (mx.arange(7) % (3 + seed)).astype(dtype)
        model.first.freeze(keys=f"table{index}")
    return model


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The ranks held different values")
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("backend", ["jaccl", "nccl"])
def test_training_and_saving_on_a_double_equal_the_reference(backend, stage, tmp_path):
    def play(group, stage):
        used, collective = set(), group.collective
        group.collective = lambda name, x: (used.add(name), collective(name, x))[1]
        model = awkward(group.rank() if stage else 0)
        run = parity.loop_run(model, parity.OPTIMIZERS["sgd"](), stage, micro=2)
        if stage:
            run.optimizer.save_checkpoint(tmp_path / "checkpoint")
            run.optimizer.load_checkpoint(tmp_path / "checkpoint")
            run.optimizer.save_trainable_weights(tmp_path / "weights")
            run.optimizer.unshard()
            assert "sum_scatter" in used
        return run, [model.first[f"table{index}"].tolist() for index in range(5)]

    runs = run_ranks(3, lambda group: play(group, stage), backend=backend)
    references = run_ranks(3, lambda group: play(group, 0))
    for (got, tables), (want, want_tables) in zip(runs, references):
        parity.assert_same_run(got, want)
        assert tables == want_tables
    _, saved = parity.read_files(tmp_path)["weights.safetensors"]
    parity.assert_same_weights(saved, want.weights, want.start)


def real_backend():
    comm = Collectives(connect(mx.distributed.init(), 60))
    scatter = failure_of(lambda: mx.eval(mx.distributed.sum_scatter(mx.ones(4))))
    return [comm.backend.name, backends.launched_ranks(), scatter is None]


@pytest.mark.parametrize("backend", REAL_BACKENDS)
def test_a_real_backend_is_recognised(backend, tmp_path):
    expected = [backend, 2, backends.BACKENDS[backend].sum_scatter]
    assert cluster.launch(2, real_backend, tmp_path, backend=backend) == [expected] * 2
