"""A replay must not lead `mx.compile` into its fault with three equal operations."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx_lm.tuner.trainer import grad_checkpoint

from sharded_optim.compat.merging import unmerged
from sharded_optim.gather import replay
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


def checkpointed_dora(stage):
    model = models.tuned(models.llama(1, tied=False), "dora")
    start, optimizer = models.weights_of(model), wrap(optim.SGD(0.1), model, stage)
    if not stage:  # It patches the class, and so serves the later models too.
        grad_checkpoint(model.layers[0])
    value_and_grad = nn.value_and_grad(model, lambda tokens: model(tokens).square().mean())

    def step(tokens):
        loss, gradients = value_and_grad(tokens)
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state]
    step = mx.compile(step, state, state) if stage else step
    mx.eval(step(mx.arange(32).reshape(2, 16)), state)
    return whole_weights(model, optimizer), start


def test_compiled_dora_with_checkpointing_gives_the_plain_weights(monkeypatch):
    want, start = checkpointed_dora(0)
    assert_same_weights(checkpointed_dora(3)[0], want, start)
    monkeypatch.setattr(replay, "unmerged", list)
    with pytest.raises(IndexError):
        checkpointed_dora(3)
