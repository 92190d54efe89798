"""Tiny runs that save and load, and reading their files with no help from the product."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from sharded_optim import ShardedOptimizer
from tests.support import models


def raw(path):
    """Each tensor of a safetensors file, as MLX reads it: dtype, shape and exact values."""
    tensors = mx.load(str(path))
    return {k: (str(v.dtype), v.shape, models.as_numpy(v).tobytes()) for k, v in tensors.items()}


def tensor_file(folder):
    fields = json.loads(Path(folder, "checkpoint.json").read_text())
    return Path(folder, fields["tensors"]["file"])


def contents(folder):
    return raw(tensor_file(folder))


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def on_every_rank(error_type, action):
    """The message of the error that `action` must raise."""
    try:
        action()
    except error_type as error:
        return str(error)
    raise AssertionError("nothing was raised")


class Session:
    """A model and its optimizer on one rank. All ranks see the same data, so any count agrees."""

    def __init__(self, optimizer, stage=3, model=None, **keywords):
        self.model = models.Net() if model is None else model
        self.optimizer = optimizer
        if stage:
            self.optimizer = ShardedOptimizer(optimizer, self.model, stage=stage, **keywords)

    def gradients(self, step):
        value_and_grad = nn.value_and_grad(self.model, models.net_loss)
        return value_and_grad(self.model, *models.net_batch(step, 0))[1]

    def train(self, *steps):
        for step in steps:
            self.optimizer.update(self.model, nn.average_gradients(self.gradients(step)))
            mx.eval(self.model.state, self.optimizer.state)
        return self

    def weights(self):
        if not isinstance(self.optimizer, ShardedOptimizer):
            return models.weights_of(self.model)
        with self.optimizer.gathered():
            return models.weights_of(self.model)


class Bigram(nn.Module):
    """The fixture's model. It never changes: a frozen table and vector, and a shared layer."""

    def __init__(self):
        super().__init__()

        def ramp(*shape):
            values = (np.arange(np.prod(shape)) * 7 % 11 - 5) / 8
            return mx.array(values.reshape(shape).astype(np.float32))

        self.table, self.norm = nn.Embedding(5, 3), nn.RMSNorm(3)
        self.first = self.second = nn.Linear(3, 3, bias=False)
        self.head = nn.Linear(3, 5)
        self.table.weight, self.first.weight = ramp(5, 3), ramp(3, 3)
        self.head.weight, self.head.bias = ramp(5, 3), ramp(5).astype(mx.bfloat16)
        self.table.freeze()
        self.norm.freeze()

    def __call__(self, tokens):
        return self.head(self.second(self.first(self.norm(self.table(tokens)))))
