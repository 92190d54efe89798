"""Which parameters are gathered together, by default and when the user says."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.layout.units import survey
from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.models import Net
from tests.support.parity import assert_same_run, loop_run

BLOCKS = {"", "first", "blocks.0", "blocks.1"}
LEAVES = {"", "first"} | {f"blocks.{i}.layers.{j}" for i in (0, 1) for j in (0, 1)}

# How to name units in a Net, and the units that result.
FORMS = {
    "default": (lambda _: None, BLOCKS),
    "modules": (lambda model: model.blocks, BLOCKS),
    "a class": (lambda _: nn.Sequential, BLOCKS),
    "a pattern": (lambda _: "blocks.*", BLOCKS),
    "a test": (lambda _: lambda path, module: isinstance(module, nn.Sequential), BLOCKS),
    "a mixture": (
        lambda model: ["blocks.0", model.blocks[1], type(model.first)],
        LEAVES - {"blocks.0.layers.0", "blocks.1.layers.0"} | BLOCKS,
    ),
    "one module": (
        lambda model: model.blocks[0],
        BLOCKS - {"blocks.1"} | {"blocks.1.layers.0", "blocks.1.layers.1"},
    ),
    "the root": (lambda model: [model], {""}),
    "none": (lambda _: [], LEAVES),
}


def units_of(model, units=None):
    return {param.unit for param in survey(model, units)}


@pytest.mark.parametrize("form", FORMS)
def test_named_units_are_used_and_leave_the_result_alone(form):
    name, expected = FORMS[form]

    def train(stage):
        model = Net()
        assert units_of(model, name(model)) == expected
        return loop_run(model, optim.SGD(0.1), stage, units=name(model))

    want, got = (run_ranks(2, lambda _, s=stage: train(s))[0] for stage in (0, 3))
    assert_same_run(got, want)


def test_default_units_are_blocks_and_what_lies_outside_them():
    blocks = {f"model.layers.{index}" for index in range(3)}
    outside = {"model.embed_tokens", "model.norm", "lm_head"}
    assert units_of(models.llama(tied=False)) == blocks | outside


def test_container_that_is_most_of_the_model_is_looked_into():
    body = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))
    model = nn.Sequential(body, nn.Linear(9, 1))
    assert units_of(model) == {"layers.0.layers.0", "layers.0.layers.1", "layers.1"}


@pytest.mark.parametrize("units", ["block.*", ["first", "*.*.*"], [nn.GRU], [nn.ReLU()], [3]])
def test_unit_that_is_not_in_the_model_is_refused(units):
    with pytest.raises(ValueError, match="is not a module of the model"):
        ShardedOptimizer(optim.SGD(0.1), Net(), units=units)


def test_units_of_another_type_are_refused():
    with pytest.raises(ValueError, match="Give modules, their classes, or paths"):
        ShardedOptimizer(optim.SGD(0.1), Net(), units=3)


class Routed(nn.Module):
    """Each rank calls another expert."""

    def __init__(self):
        super().__init__()
        mx.random.seed(0)
        self.experts = [nn.Linear(5, 3), nn.Linear(5, 3)]

    def __call__(self, x):
        return self.experts[mx.distributed.init().rank()](x)


def test_ranks_that_call_different_modules_train_if_those_share_a_unit():
    def train(stage):
        return loop_run(Routed(), optim.SGD(0.1), stage, units=Routed)

    want, got = (run_ranks(2, lambda _, s=stage: train(s))[0] for stage in (0, 3))
    assert_same_run(got, want)


def test_ranks_that_call_different_units_are_stopped():
    with pytest.raises(ClusterError, match="units"):
        run_ranks(2, lambda _: loop_run(Routed(), optim.SGD(0.1), 3))
