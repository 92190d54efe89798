"""Ranks that differ are told so, all of them, before the first step."""

import json
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.plan import facts
from sharded_optim.testing import run_ranks
from tests.distributed.common import failure_of, this_rank
from tests.support import cluster, models, parity


def changed(change):
    model = models.Net()
    change(model)
    return model


def reordered():
    model = models.Net()
    model["first"] = model.pop("first")
    return model


def split_at(prefix):
    parts = [optim.SGD(0.1), optim.SGD(0.2)]
    return optim.MultiOptimizer(parts, [lambda name, _: name.startswith(prefix)])


def wrap(model=models.Net, optimizer=lambda: optim.Adam(0.1), **keywords):
    return ShardedOptimizer(optimizer(), model(), **keywords)


def case(odd, *words, usual=None):
    return usual or {}, odd, words


DIFFERENCES = {
    "shape": case({"model": lambda: models.Net(width=14)}, "the parameter ", "13", "14"),
    "dtype": case(
        {"model": lambda: changed(lambda m: m.first.set_dtype(mx.bfloat16))},
        *("the parameter first.", "float32", "bfloat16"),
    ),
    "extra parameter": case(
        {"model": lambda: changed(lambda m: setattr(m, "more", mx.ones(2)))},
        "the parameter more: absent on rank 0",
    ),
    "missing parameter": case(
        {"model": lambda: changed(lambda m: m.pop("gain"))}, "gain", "absent on rank 2"
    ),
    "trainable": case(
        {"model": lambda: changed(lambda m: m.first.freeze())}, "first.", "trainable", "frozen"
    ),
    "order": case({"model": reordered}, "the order of the parameters"),
    "units": case({"units": [nn.Linear]}, "in unit"),
    "stage": case({"stage": 2}, "the stage: 3 on rank 0, 2 on rank 2"),
    "master dtype": case({"master_dtype": "model"}, "master_dtype: float32 on rank 0, model"),
    "compute dtype": case({"compute_dtype": mx.bfloat16}, "compute_dtype"),
    "reduce dtype": case({"reduce_dtype": mx.bfloat16}, "reduce_dtype"),
    "clipping": case({"max_grad_norm": 1.0}, "max_grad_norm"),
    "budget": case({"memory_budget": 2**30}, "memory_budget"),
    "optimizer": case({"optimizer": lambda: optim.SGD(0.1)}, "Adam on rank 0, SGD on rank 2"),
    "rate": case({"optimizer": lambda: optim.Adam(0.2)}, "learning_rate: 0.1 on rank 0, 0.2"),
    "betas": case({"optimizer": lambda: optim.Adam(0.1, betas=(0.9, 0.95))}, "betas", "0.95"),
    "flag": case({"optimizer": lambda: optim.Adam(0.1, bias_correction=True)}, "bias_correction"),
    "schedule": case(
        {"optimizer": lambda: optim.Adam(optim.cosine_decay(0.1, 2000))},
        "schedule for learning_rate",
        usual={"optimizer": lambda: optim.Adam(optim.cosine_decay(0.1, 1000))},
    ),
    "filter": case(
        {"optimizer": lambda: split_at("head")},
        "the optimizer for ",
        usual={"optimizer": lambda: split_at("first")},
    ),
}


@pytest.mark.parametrize(("usual", "odd", "words"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_every_rank_is_told_what_differs(usual, odd, words):
    told = run_ranks(3, lambda group: failure_of(wrap, **odd if group.rank() == 2 else usual))
    assert len(set(told)) == 1
    for word in ("ClusterError: The ranks differ in", "on rank 2", *words):
        assert word in told[0]


@pytest.mark.parametrize("package", ["MLX", "sharded-optim"])
def test_versions_are_compared_first(package, monkeypatch):
    real = facts.versions()
    monkeypatch.setattr(facts, "versions", lambda: real | {package: f"9.{this_rank()}"})
    for told in run_ranks(2, lambda group: failure_of(wrap, stage=1 + group.rank())):
        assert f"the version of {package}: 9.0 on rank 0, 9.1 on rank 1" in told


def test_machines_may_differ_in_timeout_and_budget():
    def play(group):
        return wrap(timeout=100 + group.rank(), memory_budget=2**30 + group.rank()).stage

    assert run_ranks(2, play) == [3, 3]


def test_a_bad_keyword_on_one_rank_is_raised_on_all():
    told = run_ranks(2, lambda group: failure_of(wrap, stage=3 + group.rank()))
    assert told[0].startswith("ClusterError: Rank 1 failed at wrapping the optimizer: stage must")
    assert told[1].startswith("ValueError: stage must be")


def test_a_refused_model_is_left_as_it_was_and_can_be_wrapped_again():
    def play(group):
        model = models.Net()
        before = models.weights_of(model)
        with pytest.raises(ClusterError):
            wrap(lambda: model, stage=2 + group.rank())
        np.testing.assert_equal(models.weights_of(model), before)
        return wrap(lambda: model).stage

    assert run_ranks(2, play) == [3, 3]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_different_initial_weights_end_as_rank_zeros(stage):
    def play(group, stage):
        model = models.Net(seed=group.rank() if stage else 0)
        model.first.freeze()
        return parity.loop_run(model, parity.OPTIMIZERS["sgd"](), stage)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = run_ranks(3, lambda group: play(group, stage))
    assert sum("All now hold rank 0's" in str(warning.message) for warning in caught) == 3
    for got, want in zip(runs, run_ranks(3, lambda group: play(group, 0))):
        parity.assert_same_run(got, want)


def wrap_alone():
    return [failure_of(wrap), failure_of(wrap, group=mx.distributed.init())]


@pytest.mark.parametrize("launcher", ["jaccl", "nccl", "mpi"])
def test_a_lone_rank_under_a_launcher_is_an_error(launcher, tmp_path):
    """Each launcher's variables, on a machine where its backend does not start."""
    devices = tmp_path / "devices.json"
    devices.write_text(json.dumps([[None, "rdma_en2"], ["rdma_en2", None]]))
    env = {
        "jaccl": {"MLX_RANK": "0", "MLX_IBV_DEVICES": str(devices)},
        "nccl": {"MLX_RANK": "0", "MLX_WORLD_SIZE": "2"},
        "mpi": {"OMPI_COMM_WORLD_SIZE": "2", "MLX_MPI_LIBNAME": "no-such-library"},
    }[launcher]
    for told in cluster.launch(1, wrap_alone, tmp_path, env=env)[0]:
        assert told.startswith("ClusterError: The launcher started at least 2 ranks")


def test_one_rank_without_a_launcher_is_no_error(tmp_path):
    assert cluster.launch(1, wrap_alone, tmp_path) == [[None, None]]
