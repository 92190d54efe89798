"""The recipes, as the manual writes them, give what they give with the plain optimizer."""

import contextlib
import math
import re

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.cluster import ROOT
from tests.support.edits import Words
from tests.support.parity import assert_same_weights, whole_weights, wrap

PAGE = (ROOT / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.S | re.M))
STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


def data_loss(model, words):
    return mx.square(model(words) - 1).mean()


class Cook:
    def __init__(self, title, stage):
        self.model = Words()
        self.start = models.weights_of(self.model)
        self.names = names = {"mx": mx, "nn": nn, "optim": optim, "model": self.model}
        names |= {"data_loss": data_loss, "loss": data_loss}
        names["ShardedOptimizer"] = lambda optimizer, model: wrap(optimizer, model, stage)
        exec(RECIPES[title], names)
        self.optimizer = names.get("optimizer") or wrap(optim.SGD(0.1), self.model, stage)
        if not stage:
            self.optimizer.gathered = contextlib.nullcontext
        names["optimizer"] = self.optimizer

    def step(self, *batch):
        batch = batch or [mx.arange(20)[mx.distributed.init().rank() :: 2]]
        gradients = nn.value_and_grad(self.model, self.names["loss"])(self.model, *batch)[1]
        self.optimizer.update(self.model, nn.average_gradients(gradients))
        return self

    def weights(self):
        return whole_weights(self.model, self.optimizer)


@STAGES
@pytest.mark.parametrize("title", list(RECIPES)[:3])
def test_training_recipe(title, stage):
    def rank(_):
        got, want = (Cook(title, s).step().step() for s in (stage, 0))
        assert_same_weights(got.weights(), want.weights(), want.start)
        return (got.weights()["embed.weight"] != got.start["embed.weight"]).any(axis=1).tolist()

    first = 16 if "some rows" in title else 0
    assert run_ranks(2, rank)[0] == [row >= first for row in range(20)]


@STAGES
def test_running_average(stage):
    def average(stage):
        cook, average = Cook("A running average of the weights", stage), None
        for _ in range(3):
            average = cook.step().names["averaged"](average)
        return {name: np.array(value) for name, value in tree_flatten(average)}

    run_ranks(
        2,
        lambda _: assert_same_weights(average(stage), average(0), Cook("Two optimizers", 0).start),
    )


@STAGES
def test_best_weights(stage, tmp_path, monkeypatch):
    def rank(group):
        cook, best, seen = Cook("Keeping the best weights", stage), math.inf, []
        for losses in ([3.0, 3.0], [4.0, 1.0], [1.0, 9.0]):
            seen.append(cook.step().weights())
            best = cook.names["keep_if_best"](mx.array(losses[group.rank()]), best)
        return seen[1]

    monkeypatch.chdir(tmp_path)
    want = run_ranks(2, rank)[0]
    np.testing.assert_equal({k: np.array(v) for k, v in mx.load("best.safetensors").items()}, want)


@STAGES
def test_weighting_by_tokens_gives_the_whole_batchs_update(stage):
    def rank(group):
        cook = Cook("Weighting by tokens across ranks", stage)
        words = mx.arange(3, 20) if group.rank() else mx.arange(3)
        return cook.step(cook.names["weight_of"](mx.array(words.size)), words).weights()

    whole = Cook("Weighting by tokens across ranks", 0).step(1.0, mx.arange(20))
    assert_same_weights(run_ranks(2, rank)[0], whole.weights(), whole.start)
