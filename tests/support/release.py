"""How much of a model's weights is let go between forward and backward, by measured memory."""

import gc

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_flatten

from sharded_optim import ShardedOptimizer
from sharded_optim.testing import rehearse


def _held_for_backward(model, loss):
    """Bytes that stay allocated once the loss is evaluated, while its gradients are not yet."""
    mx.eval(model.state)
    mx.synchronize()
    before = mx.get_active_memory()
    value, gradients = nn.value_and_grad(model, loss)(model)
    mx.eval(value)
    mx.synchronize()
    held = mx.get_active_memory() - before
    del gradients
    return held


def released_share(make_model, loss, **keywords):
    """The share of the weights' bytes that stage 3 does not hold when backward begins.

    The plain model holds its activations then. What stage 3 holds beyond that is weights, and
    so is what it never sharded. `loss` should use few tokens.
    """
    limit = mx.set_cache_limit(0)  # A cached buffer may be larger than the one asked for.
    gc.collect()
    gc.disable()
    try:
        plain = make_model()
        sizes = {name: weight.nbytes for name, weight in tree_flatten(plain.parameters())}
        activations = _held_for_backward(plain, loss)
        with rehearse(2):
            model = make_model()
            ShardedOptimizer(optim.SGD(0.1), model, stage=3, **keywords)
            sharded = [n for n, w in tree_flatten(model.parameters()) if mx.any(mx.isnan(w))]
            kept = _held_for_backward(model, loss) - activations
    finally:
        gc.enable()
        mx.set_cache_limit(limit)
    return (sum(sizes[name] for name in sharded) - kept) / sum(sizes.values())
