"""A vocabulary's many small probabilities are all counted."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from sharded_lm.compat.softmax import logsumexp, softmax
from sharded_lm.head.chunks import cross_entropy

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU adds in a tree")


def of_a_sure_model(vocabulary):
    """Logits whose first is the target, and their probabilities in float64."""
    logits = np.random.default_rng(0).normal(size=(4, vocabulary)).astype(np.float32)
    logits[:, 0] = 18
    logits[:, 300:600] = -np.inf
    weights = np.exp(logits.astype(np.float64))
    return logits, weights / weights.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("vocabulary", [49152, 50257])
def test_losses_and_gradients_are_those_of_float64(vocabulary):
    logits, want = of_a_sure_model(vocabulary)
    logits, targets = mx.array(logits), mx.zeros(4, mx.int32)
    (each,), (gradient,) = mx.vjp(lambda x: cross_entropy(x, targets), [logits], [mx.ones(4)])
    np.testing.assert_allclose(each, -np.log(want[:, 0]), atol=1e-5)
    np.testing.assert_allclose(18 - logsumexp(logits)[:, 0], np.log(want[:, 0]), atol=1e-5)
    np.testing.assert_allclose(softmax(logits), want, rtol=1e-5)
    want[:, 0] -= 1
    np.testing.assert_allclose(gradient, want, atol=1e-5)


def test_a_second_derivative_is_mlxs():
    logits, targets = mx.random.normal((4, 300)), mx.arange(4)

    def second(loss):
        first = mx.grad(lambda x: loss(x, targets).sum())
        return mx.grad(lambda x: first(x).square().sum())(logits)

    np.testing.assert_allclose(second(cross_entropy), second(nn.losses.cross_entropy), atol=1e-6)


def test_mlxs_own_still_loses_terms():
    logits, _ = of_a_sure_model(49152)
    sums = np.array(mx.softmax(mx.array(logits), axis=-1), np.float64).sum(axis=-1)
    assert sums.min() > 1 + 2e-5
