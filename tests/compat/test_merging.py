"""A replay must not lead `mx.compile` into its fault with three equal operations."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import grad_checkpoint

from sharded_optim.compat.history import History
from sharded_optim.compat.merging import unmerged
from sharded_optim.gather import replay
from sharded_optim.gather.opening import OpenUnits
from tests.support import models
from tests.support.parity import assert_same_weights, whole_weights, wrap


def three_equal_operations(hide):
    def function(x):
        shared = mx.exp(x) + 1
        # The tape has these as written. The array's users have its own first, then each copy's.
        first = mx.sort(hide(shared))
        second = mx.sort(shared)
        third = mx.sort(hide(shared))
        return first.sum(), second.max(), third.min()

    return [value.item() for value in mx.compile(function)(mx.zeros(3))]


def test_mlx_loses_one_of_three_equal_operations_unless_they_are_kept_apart():
    with pytest.raises(IndexError):
        three_equal_operations(mx.stop_gradient)
    assert three_equal_operations(lambda x: unmerged([x])[0]) == [6, 2, 2]


def checkpointed_dora(stage, **keywords):
    """A compiled step's loss and state, unevaluated, and a function that gives its weights."""
    model = models.tuned(models.llama(2, tied=False), "dora")
    mx.eval(model.state)
    optimizer = wrap(optim.SGD(0.1), model, stage, **keywords)
    value_and_grad = nn.value_and_grad(model, lambda tokens: model(tokens).square().mean())

    def step(tokens):
        loss, gradients = value_and_grad(tokens)
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state]
    loss = mx.compile(step, state, state)(mx.arange(32).reshape(2, 16))
    arrays = [loss, *(a for _, a in tree_flatten(state) if isinstance(a, mx.array))]
    return arrays, lambda: whole_weights(model, optimizer)


@pytest.fixture
def start():
    model = models.tuned(models.llama(2, tied=False), "dora")
    grad_checkpoint(model.layers[0])  # It patches the class.
    return models.weights_of(model)


# With these units, the block that is run again has several, and so its layers are replayed.
PARTS = ["model.layers.*.self_attn", "model.layers.*.mlp"]


@pytest.mark.parametrize("units", [None, PARTS])
def test_compiled_dora_with_checkpointing_gives_the_plain_weights(units, start):
    assert_same_weights(checkpointed_dora(3, units=units)[1](), checkpointed_dora(0)[1](), start)


def test_a_block_that_is_run_again_has_no_more_products_than_stocks(start):
    def products(stage, **keywords):
        nodes = History(checkpointed_dora(stage, **keywords)[0]).nodes
        return sum(node.kind == "Matmul" for node in nodes)

    assert products(3) == products(0) < products(3, units=PARTS)


def test_a_replay_in_a_rerun_compiles_only_if_it_is_kept_apart(start, monkeypatch):
    # So every layer is replayed.
    monkeypatch.setattr(OpenUnits, "being_rerun", property(lambda _: None, lambda *_: None), False)
    checkpointed_dora(3)
    if mx.default_device() == mx.cpu:  # A GPU's graph of this model does not meet the fault.
        monkeypatch.setattr(replay, "unmerged", list)
        with pytest.raises(IndexError):
            checkpointed_dora(3)
