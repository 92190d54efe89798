"""The manual's recipes for language models, and the examples that they point to."""

import re
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import pytest

from sharded_optim.testing import run_ranks
from tests.lm.head.test_per_token import batch, plain_kl, plain_logprobs
from tests.support import cluster, models
from tests.support.parity import assert_same_run, assert_same_weights, loop_run, whole_weights, wrap
from tests.support.tiny_model import write_model
from tests.test_recipes import RECIPES


def teacher():
    return models.llama(1, seed=1)


def cooked(title, **names):
    names |= {"mx": mx, "nn": nn, "optim": optim, "load_teacher": teacher}
    exec(RECIPES[title], names)
    return names


def plain_dpo(reference):
    def loss(model, chosen, rejected):
        def margin(model):
            return plain_logprobs(model, chosen).sum(1) - plain_logprobs(model, rejected).sum(1)

        return -nn.log_sigmoid(0.1 * (margin(model) - margin(reference))).mean()

    return loss


@pytest.mark.parametrize(
    ("title", "plain", "rows"),
    [
        ("DPO", plain_dpo, lambda step, rank: (*batch(step, rank), *batch(step + 9, 1 - rank))),
        ("Distillation", lambda one: lambda *given: plain_kl(one, *given).mean(), batch),
    ],
)
def test_a_loss_trains_as_its_plain_form_does(title, plain, rows):
    def on_rank(_):
        def run(stage, loss):
            return loop_run(models.llama(2), optim.SGD(0.1), stage, steps=2, loss=loss, batch=rows)

        assert_same_run(run(3, cooked(title)["loss"]), run(0, plain(teacher())))

    run_ranks(2, on_rank)


def test_a_loop_that_is_stopped_and_resumed_ends_as_one_that_is_not(tmp_path):
    def on_rank(group):
        def run(folder, steps):
            model = models.Net()
            start, optimizer = models.weights_of(model), wrap(optim.Adam(0.01), model, 3)
            gradient = nn.value_and_grad(model, models.net_loss)

            def step(number):
                optimizer.update(model, gradient(model, *models.net_batch(number, group.rank()))[1])

            recipe = cooked("Stopping and resuming your own loop", optimizer=optimizer)
            recipe["train_for"](steps, step, tmp_path / f"{folder}{group.rank()}")
            return whole_weights(model, optimizer), start

        run("stopped", 2)
        assert_same_weights(run("stopped", 4)[0], *run("straight", 4))

    run_ranks(2, on_rank)


def test_ranks_sample_answers_of_different_lengths():
    def answers(stage, end_token):
        def on_rank(group):
            model = models.llama(2)
            wrap(optim.SGD(0.1), model, stage)
            mx.random.seed(group.rank())
            sample = cooked("Sampling during training", model=model)["sample"]
            return sample([3, 9][: 1 + group.rank()], end_token, most=6)

        return run_ranks(2, on_rank)

    endless = answers(0, None)
    assert answers(3, endless[0][1]) == [endless[0][:2], endless[1]]


@pytest.mark.long
@pytest.mark.parametrize("name", ["dpo", "distil"])
def test_example_learns_and_saves(name, tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=2)
    command = [sys.executable, cluster.ROOT / "examples" / f"{name}.py", "--model", model]
    first, _ = cluster.succeed(2, [*command, "--steps=4"], tmp_path)
    start, *_, end = map(float, re.findall(r"loss ([\d.]+)", first.output))
    assert end < start
    if name == "dpo":
        assert start == pytest.approx(0.6931)
        mlx_lm.load(str(model), adapter_path=tmp_path / "rank0/out/dpo")
    else:
        saved = mx.load(str(tmp_path / "rank0/out/student.safetensors"))
        assert {name.split(".")[2] for name in saved if ".layers." in name} == {"0"}
