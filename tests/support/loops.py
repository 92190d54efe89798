"""A hand-written training loop whose parts a test can call in any order."""

import dataclasses
import functools

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.parity import Run, assert_same_run, whole_weights, wrap


def add(*trees):
    return tree_map(lambda *leaves: sum(leaves[1:], leaves[0]), *trees)


def times(factor, tree):
    return tree_map(lambda gradient: factor * gradient, tree)


def averaged(*trees):
    return nn.average_gradients(add(*trees))


class Loop:
    """`mode` says what is compiled: "eager", "compiled", "gradient" or "validation".

    `combine` turns the gradients of a step's `micro` backward passes into those for the update.
    """

    def __init__(
        self, optimizer, stage, mode="eager", model=None, combine=averaged, micro=1, **keywords
    ):
        self.model = model = model or models.Net()
        self.rank, self.micro = mx.distributed.init().rank(), micro
        self.start, self.losses = models.weights_of(model), []
        self.optimizer = optimizer = wrap(optimizer, model, stage, **keywords)
        self.state = state = [model.state, optimizer.state]

        def loss(x, y, scale):
            value = models.net_loss(model, x, y)
            return scale * value, value

        def update(batches):
            results = [self.value_and_grad(*batch) for batch in batches]
            optimizer.update(model, combine(*(gradients for _, gradients in results)))
            return results[-1][0][1]

        self.value_and_grad = nn.value_and_grad(model, loss)
        self._update, self._validate = update, functools.partial(models.net_loss, model)
        if mode == "compiled":
            self._update = mx.compile(update, inputs=state, outputs=state)
        elif mode == "gradient":
            self.value_and_grad = mx.compile(self.value_and_grad, model.state, model.state)
        elif mode == "validation":
            self._validate = mx.compile(lambda x, y: models.net_loss(model, x, y), model.state)

    def batch(self, number, scale=1.0):
        return (*models.net_batch(number, self.rank), mx.array(scale))

    def gradients(self, number, scale=1.0):
        return self.value_and_grad(*self.batch(number, scale))[1]

    def apply(self, gradients):
        self.optimizer.update(self.model, gradients)
        mx.eval(self.state)

    def step(self, number, scale=1.0):
        loss = self._update([self.batch(number * self.micro + i, scale) for i in range(self.micro)])
        mx.eval(self.state, loss)
        self.losses.append(loss.item())

    def validate(self):
        self.losses.append(self._validate(*models.net_batch(99, self.rank)).item())

    def result(self):
        weights = whole_weights(self.model, self.optimizer)
        return Run(self.start, weights, self.losses, optimizer=self.optimizer)


def assert_equal_on_fake_ranks(run, ranks=2, stages=(1, 2, 3), losses=True):
    """`run(stage)` gives on every rank what `run(0)`, the plain optimizer, gives."""
    wanted = run_ranks(ranks, lambda _: run(0))
    for stage in stages:
        for got, want in zip(run_ranks(ranks, lambda _, stage=stage: run(stage)), wanted):
            assert_same_run(got if losses else dataclasses.replace(got, losses=want.losses), want)
