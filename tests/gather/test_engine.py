"""Models that are not from mlx-lm get the plain optimizer's result, however they reach weights."""

import itertools
import random

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from sharded_optim import ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.support import cluster
from tests.support.models import Net, as_numpy, net_batch, net_loss
from tests.support.parity import assert_same_run, loop_run, whole_weights
from tests.support.release import released_share

WIDTH = 7


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Around(nn.Module):
    """`body(self, x)` between two layers, with `parts` as attributes."""

    def __init__(self, body, **parts):
        super().__init__()
        self.first, self.last, self.body = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 3), body
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, x):
        return self.last(mx.tanh(self.body(self, self.first(x))))


class Leaf(nn.Module):
    def __init__(self, body, **attributes):
        super().__init__()
        self.weight, self.body = mx.random.normal((WIDTH, WIDTH)) * 0.3, body
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, x, *args, **kwargs):
        return self.body(self, x, *args, **kwargs)


def leaf(body, **attributes):
    return Around(lambda m, x: m.leaf(x), leaf=Leaf(body, **attributes))


def in_turn(model, x):
    for block in model.blocks:
        x = mx.tanh(block(x))
    return x


def shared_module():
    shared = linear()
    return Around(in_turn, blocks=[nn.Sequential(shared, linear()) for _ in "ab"])


def one_array_two_names():
    blocks = [linear(), linear()]
    blocks[1].weight = blocks[0].weight
    return Around(in_turn, blocks=blocks)


def partly_frozen():
    model = Around(in_turn, blocks=[linear(), linear(), linear()])
    model.first.freeze(), model.blocks[0].freeze(), model.blocks[2].freeze(keys="weight")
    return model


def in_place(self, x):
    x += self.weight[0]
    x *= 2
    return mx.tanh(x) @ self.weight


def masking(model, x):
    weight = model.a.weight
    x, before = model.a(x), weight * 1
    weight *= mx.tri(WIDTH)
    x = model.a(model.b(x))
    weight[:] = before
    return model.a(x)


def doubling_a_gradient(self, x):
    self.weight[0] = 2 * self.weight[0] - mx.stop_gradient(self.weight[0])
    return x @ self.weight


def seeded_by_python(self, x):
    return (x @ self.weight) * random.random()


def counting(self, x):
    self.calls += 1
    return (x @ self.weight) / self.calls


def with_side_output(self, x):
    self._notes.append(mx.square(x @ self.weight.T))
    return x @ self.weight


def checkpointed(model, x):
    return nn.utils.checkpoint(model.blocks[1])(nn.utils.checkpoint(model.blocks[0])(x))


def nested_blocks():
    return [nn.Sequential(linear(), nn.Tanh(), linear()) for _ in "ab"]


def random_of(*shape):
    return mx.random.normal(shape) * 0.3


MODELS = {
    "no layers, a scalar and a raw head": Net,
    "the root is a leaf": lambda: nn.Linear(5, 3),
    "the root is a Sequential": lambda: nn.Sequential(nn.Linear(5, 4), nn.GELU(), nn.Linear(4, 3)),
    "a module shared by two blocks": shared_module,
    "one block listed twice": lambda: Around(in_turn, blocks=[linear()] * 2),
    "one array under two names": one_array_two_names,
    "a module used twice": lambda: Around(lambda m, x: m.a(m.b(m.a(x))), a=linear(), b=linear()),
    "a module never used": lambda: Around(lambda m, x: x, spare=linear()),
    "a result never used": lambda: Around(lambda m, x: (m.a(x), x)[1], a=linear()),
    "a stopped gradient": lambda: Around(lambda m, x: x + mx.stop_gradient(m.a(x)), a=linear()),
    "partly frozen": partly_frozen,
    "a dict of modules": lambda: Around(
        lambda m, x: m.named["a"](x) * m.named["b"](x), named={"a": linear(), "b": linear()}
    ),
    "lists and dicts of arrays": lambda: Around(
        lambda m, x: x @ m.listed[0] @ m.listed[1] + m.named["shift"],
        listed=[random_of(WIDTH, WIDTH), random_of(WIDTH, WIDTH)],
        named={"shift": random_of(WIDTH)},
    ),
    "reads by key": lambda: leaf(
        lambda m, x: x @ m["weight"] + x @ m.get("weight").T + ("bias" in m)
    ),
    "a parent reads a weight that is also called": lambda: Around(
        lambda m, x: m.a(x) @ m.a.weight, a=linear()
    ),
    "a leaf is given another's weight": lambda: Around(
        lambda m, x: m.leaf(x, other=m.a.weight),
        a=linear(),
        leaf=Leaf(lambda m, x, other: x @ m.weight @ other),
    ),
    "a leaf with two outputs": lambda: Around(
        lambda m, x: mx.multiply(*m.leaf(x)), leaf=Leaf(lambda m, x: (x @ m.weight, x @ m.weight.T))
    ),
    "a leaf with a side output": lambda: Around(
        lambda m, x: m.leaf(x) + m.leaf._notes.pop(), leaf=Leaf(with_side_output, _notes=[])
    ),
    "a leaf changes its input in place": lambda: leaf(in_place),
    "a parent masks a weight in place for one call": lambda: Around(
        masking, a=linear(), b=linear()
    ),
    "a leaf changes a row's gradient in place": lambda: leaf(doubling_a_gradient),
    "a leaf counts its calls": lambda: leaf(counting, calls=0),
    "a leaf draws from MLX": lambda: leaf(lambda m, x: x @ (m.weight * random_of(WIDTH, WIDTH))),
    "a leaf draws from NumPy": lambda: leaf(lambda m, x: (x @ m.weight) * np.random.rand()),
    "a leaf draws from its own generator": lambda: leaf(
        lambda m, x: (x @ m.weight) * m.generator.random(), generator=np.random.default_rng(0)
    ),
    "dropout": lambda: Around(in_turn, blocks=[linear(), nn.Dropout(0.5), linear()]),
    "BatchNorm": lambda: Around(in_turn, blocks=[nn.BatchNorm(WIDTH), linear()]),
    "convolution and recurrence": lambda: Around(
        lambda m, x: m.gru(m.lstm(m.conv(x[None]))[0])[0],
        conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
        lstm=nn.LSTM(WIDTH, WIDTH),
        gru=nn.GRU(WIDTH, WIDTH),
    ),
    "MLX's checkpointed encoder": lambda: Around(
        lambda m, x: m.encoder(x[None], None)[0],
        encoder=nn.TransformerEncoder(2, WIDTH, 1, checkpoint=True),
    ),
    "checkpointed leaves": lambda: Around(checkpointed, blocks=[linear(), linear()]),
    "checkpointed blocks": lambda: Around(checkpointed, blocks=nested_blocks()),
    "a checkpointed part of a block": lambda: Around(
        in_turn,
        blocks=[
            Leaf(lambda m, x: m.b(nn.utils.checkpoint(m.a)(x @ m.weight)), a=linear(), b=linear())
            for _ in "ab"
        ],
    ),
}

LOSSES = {
    "reads the head": lambda m, x, y: net_loss(m, x, y) + mx.square(m.head).sum(),
    "reads a weight first": lambda m, x, y: net_loss(m, x * m.first.weight[0], y),
    "calls the model twice": lambda m, x, y: mx.mean(m(x) * m(2 * x) - y),
    "calls only parts": lambda m, x, y: mx.mean(m.blocks[1](m.first(x)) @ m.head.T * y),
    "checkpoints the root": lambda m, x, y: net_loss(nn.utils.checkpoint(m), x, y),
    "checkpoints the root twice": lambda m, x, y: mx.mean(
        nn.utils.checkpoint(m)(x) * nn.utils.checkpoint(m)(2 * x) - y
    ),
}


def train(make, stage, **keywords):
    mx.random.seed(0), np.random.seed(0)
    return loop_run(make(), optim.SGD(0.1, weight_decay=0.01), stage, **keywords)


def assert_equals_reference(make, stage, **keywords):
    runs = [run_ranks(2, lambda _, s=s: train(make, s, steps=2, **keywords)) for s in (stage, 0)]
    for got, want in zip(*runs):
        assert_same_run(got, want)


STAGES = [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow), 3]


@pytest.mark.filterwarnings("ignore:The ranks held different values")
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", MODELS)
def test_model_equals_reference(name, stage):
    assert_equals_reference(MODELS[name], stage)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", LOSSES)
def test_loss_equals_reference(name, stage):
    assert_equals_reference(Net, stage, loss=LOSSES[name], micro=2)


def test_leaf_that_draws_from_python_equals_reference():
    def run(stage):
        random.seed(0)
        return train(lambda: leaf(seeded_by_python), stage)

    assert_same_run(run(3), run(0))


@pytest.mark.filterwarnings("ignore:The ranks held different values")
def test_running_statistics_follow_each_rank_s_batches():
    def statistics(stage):
        mx.random.seed(0)
        model = MODELS["BatchNorm"]()
        seen = []

        def batch(step, rank):
            seen.append(as_numpy(model.blocks[0].running_var))
            return net_batch(step, rank)

        loop_run(model, optim.SGD(0.1), stage, batch=batch)
        return np.stack(seen)

    want, got = (run_ranks(2, lambda _, s=stage: statistics(s)) for stage in (0, 3))
    assert not np.allclose(want[0], want[1])
    np.testing.assert_allclose(got, want, rtol=1e-5)


def compiled_run(make, stage, loss):
    mx.random.seed(0)
    model, optimizer = make(), optim.SGD(0.1)
    optimizer = ShardedOptimizer(optimizer, model, stage=stage) if stage else optimizer
    state = [model.state, optimizer.state, mx.random.state]

    def step(*batch):
        value, gradients = nn.value_and_grad(model, loss)(model, *batch)
        optimizer.update(model, nn.average_gradients(gradients))
        return value

    step = mx.compile(step, inputs=state, outputs=state)
    for number in range(3):
        mx.eval(step(*net_batch(number, mx.distributed.init().rank())), state)
    return whole_weights(model, optimizer)


def compare_compiled():
    def check(_, case):
        want, got = (compiled_run(case[0], stage, case[1]) for stage in (0, 3))
        for name in want:
            np.testing.assert_allclose(got[name], want[name], atol=2e-6, err_msg=name)

    names = ["a module shared by two blocks", "a result never used", "a leaf draws from MLX"]
    names += ["BatchNorm", "checkpointed blocks", "lists and dicts of arrays"]
    cases = {name: (MODELS[name], net_loss) for name in names}
    cases |= {name: (Net, LOSSES[name]) for name in ("reads the head", "checkpoints the root")}
    return cluster.verdicts(cases, check)


@pytest.mark.slow
def test_compiled_real_ranks_equal_reference(tmp_path):
    for verdicts in cluster.launch(2, compare_compiled, tmp_path, deadline=500):
        assert list(verdicts.values()) == [None] * 8, verdicts


def regularised(model, x, y):
    return net_loss(model, x, y) + sum(
        mx.square(w).sum() for _, w in tree_flatten(model.trainable_parameters())
    )


def penalised(model, x, y):
    slope = mx.grad(lambda x: model(x).sum())(x)
    return net_loss(model, x, y) + mx.square(slope).sum()


def adversarial(model, x, y):
    slope = mx.grad(lambda x: net_loss(model, x, y))(x)
    return net_loss(model, x + mx.stop_gradient(slope), y)


def inner_step(model, x, y):
    value, gradients = nn.value_and_grad(model, net_loss)(model, x, y)
    return value + mx.square(gradients["first"]["weight"]).sum()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("loss", [regularised, penalised, adversarial, inner_step])
def test_loss_that_placeholders_cannot_serve_is_refused_with_the_way_out(loss, stage):
    with pytest.raises(RuntimeError, match=r"takes a gradient inside itself.*stage=1"):
        train(Net, stage, loss=loss)
    # Fake collectives evaluate, which after an inner gradient cuts the graph: another error.
    with pytest.raises(RuntimeError, match="stage=1"):
        run_ranks(2, lambda _: train(Net, stage, loss=loss))


def test_vmap_over_a_sharded_layer_is_refused_with_the_way_out():
    with pytest.raises(RuntimeError, match=r"mx\.vmap.*stage=1"):
        train(lambda: Around(lambda m, x: mx.vmap(m.a)(x), a=linear()), 3)


@pytest.mark.parametrize("loss", [regularised, penalised, adversarial])
def test_stage_one_serves_any_loss(loss):
    want, got = (run_ranks(2, lambda _, s=s: train(Net, s, loss=loss))[0] for s in (0, 1))
    assert_same_run(got, want)


def shrinking(self, x):
    self.weight = 0.9 * self.weight
    return x @ self.weight


def shrinking_in_place(self, x):
    self.weight *= 0.9
    return x @ self.weight


def shrinking_by_key(self, x):
    self["weight"] = 0.9 * self["weight"]
    return x @ self.weight


def shrinking_by_alias(self, x):
    weight = self.weight
    weight *= 0.9
    return x @ weight


def zeroing_a_row(self, x):
    self.weight[0] = 0
    return x @ self.weight


def zeroing_after_the_call(model, x):
    weight, x = model.a.weight, model.a(x)
    weight[0] = 0
    return x


BODIES = [shrinking, shrinking_in_place, shrinking_by_key, shrinking_by_alias, zeroing_a_row]
CHANGING = {body.__name__: lambda body=body: leaf(body) for body in BODIES} | {
    "by a parent": lambda: Around(zeroing_after_the_call, a=linear()),
    "in a checkpoint": lambda: Around(checkpointed, blocks=[Leaf(zeroing_a_row), linear()]),
}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", CHANGING)
def test_forward_that_changes_a_weight_is_refused(name, stage):
    with pytest.raises(RuntimeError, match="forward pass changes the value"):
        run_ranks(2, lambda _: train(CHANGING[name], stage))


@pytest.mark.parametrize("body", [shrinking, zeroing_a_row])
def test_forward_that_changes_a_frozen_weight_is_refused_when_no_trained_one_is_sharded(body):
    def make():
        model = Around(lambda m, x: m.leaf(x) + m.extra[0], leaf=Leaf(body)).freeze()
        model.extra = [random_of(WIDTH)]
        return model

    with pytest.raises(RuntimeError, match="forward pass changes the value"):
        run_ranks(2, lambda _: train(make, 3))


def test_call_compiled_without_the_state_is_refused():
    model = Net()
    ShardedOptimizer(optim.SGD(0.1), model)
    with pytest.raises(RuntimeError, match=r"inputs=model\.state"):
        mx.compile(lambda x: model(x))(net_batch(0, 0)[0])


def test_weights_that_a_parent_reads_stay_and_called_ones_go():
    def share(body):
        def make():
            sizes = [WIDTH, *[64] * 10, WIDTH]
            return Around(body, blocks=[nn.Linear(*pair) for pair in itertools.pairwise(sizes)])

        return released_share(make, lambda model: model(mx.ones((1, 5))).sum())

    def by_reading(model, x):
        for block in model.blocks:
            x = mx.tanh(x @ block.weight.T + block.bias)
        return x

    assert share(in_turn) > 0.9
    assert share(by_reading) < 0.1
