"""Blocks that mix tokens only in long rows, or only for some values, pass any small trial.

Tiles that the run has chosen by itself must give them the untiled result all the same.
"""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_optim.gather.tiles import positions, rows
from sharded_optim.integration import wrap_as_planned
from tests.support import models
from tests.support.parity import assert_same_weights, whole_weights

ROWS, TOKENS, WIDTH = 4, 200, 8


def earlier(x, by):
    return mx.pad(x, [(0, 0), (by, 0), (0, 0)])[:, : x.shape[1]]


def places(x):
    return mx.arange(x.shape[1])[:, None]


def above_the_64th(x):
    scores = mx.stop_gradient(x[..., :1])
    return scores >= mx.sort(scores, axis=1)[:, -min(64, x.shape[1]), None]


def within_a_batchs_capacity(x):
    return (mx.cumsum(x[..., :1].reshape(-1) > 0) <= 128).reshape(*x.shape[:2], 1)


MIXES = {
    "a capacity for each row": lambda x: x * (mx.cumsum(x[..., :1] > 0, axis=1) <= 64),
    "a capacity for the batch": lambda x: x * within_a_batchs_capacity(x),
    "a dilated convolution": lambda x: x + earlier(x, 32),
    "a mixture of depths": lambda x: x * above_the_64th(x),
    "scaling by late positions": lambda x: x * (1 + places(x) // 50),
    "scaling by a long row's length": lambda x: x * max(1, x.shape[1] / 32),
    "scaling by a large batch's size": lambda x: x * max(1, len(x) - 2),
    "means over blocks of 64": lambda x: x + (x.mean(1, keepdims=True) if x.shape[1] > 64 else 0),
    "rows that meet at large values": lambda x: x + mx.maximum(x - 9, 0).sum(0),
    "a scale from an outlier": lambda x: x / mx.maximum(1, mx.abs(x).max() / 9),
    "a far row": lambda x: x + (x[3] if len(x) > 3 else 0),
    "gradients that meet far away": lambda x: x + earlier(x - mx.stop_gradient(x), 100),
}


class Mixer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.up, self.down = name, nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)

    def __call__(self, x):
        return self.down(mx.tanh(self.mix(self.up(x))))


class Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(WIDTH), mixer

    def __call__(self, x):
        return x + self.mlp(x + self.norm(x))


def trained(name, tile_tokens):
    mx.random.seed(0)
    kind = type("Mixer", (Mixer,), {"mix": staticmethod(MIXES[name])})
    model = nn.Sequential(Block(kind(name)), Block(kind(name)))
    start, optimizer = models.weights_of(model), optim.SGD(0.01)
    if tile_tokens:
        optimizer = wrap_as_planned(optimizer, model, {"tile_tokens": tile_tokens}, kept=())
    x = 10 * mx.array(np.random.default_rng(0).normal(size=(ROWS, TOKENS, WIDTH)), mx.float32)
    optimizer.update(model, nn.value_and_grad(model, lambda: model(x).square().mean())()[1])
    return whole_weights(model, optimizer), start


@pytest.mark.parametrize("name", MIXES)
def test_the_runs_own_tiles_give_the_untiled_weights(name, monkeypatch):
    want, start = trained(name, None)
    with pytest.warns(RuntimeWarning, match="not cut by rows.*set tile_tokens yourself"):
        assert_same_weights(trained(name, 25)[0], want, start)

    monkeypatch.setattr(rows, "treats_rows_alone", lambda _: True)
    monkeypatch.setattr(positions, "treats_tokens_alone", lambda _: True)
    monkeypatch.setattr(positions, "is_token_class", lambda _: True)
    with pytest.raises(AssertionError):
        assert_same_weights(trained(name, 25)[0], want, start)
