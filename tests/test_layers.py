"""Our gradients for MLX's `Linear` and `Embedding` have the values of its own, at less cost."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_optim import backward, layers
from sharded_optim.testing import run_ranks
from sharded_optim.workarounds import same_buffer
from tests.support.parity import assert_same_run, loop_run

ROWS, WIDTH = 6, 8
INDICES = {
    "repeats": mx.array([[1, 4, 1], [1, 0, 4]]),
    "a row by both its names": mx.array([-1, ROWS - 1, 2, -1]),
    "unsigned": mx.array([3, 3], mx.uint32),
    "a scalar": mx.array(2),
    "none": mx.zeros((0,), mx.int32),
}


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("waiting", [False, True])
@pytest.mark.parametrize("name", INDICES)
def test_lookup_adds_mlxs_gradient_to_the_earlier_one_bit_for_bit(name, waiting, dtype):
    mx.random.seed(0)
    indices = INDICES[name]
    table, earlier = (mx.random.normal((ROWS, WIDTH), dtype) for _ in "ab")
    cotangent = mx.random.normal((*indices.shape, WIDTH), dtype)

    def ours(table):
        return layers.look_up(table, indices, lambda: earlier if waiting else None)

    (rows,), (got,) = mx.vjp(ours, [table], [cotangent])
    _, (want,) = mx.vjp(lambda table: table[indices], [table], [cotangent])
    assert rows.tolist() == table[indices].tolist()
    assert got.tolist() == (earlier + want if waiting else want).tolist()


def test_a_matmuls_gradient_is_mlxs_and_flattens_without_a_copy():
    mx.random.seed(0)
    x, weight, cotangent = map(mx.random.normal, [(2, 3, WIDTH), (ROWS, WIDTH), (2, 3, ROWS)])
    got = layers.matmul_vjp(nn.Linear, x, {"weight": weight}, cotangent)
    _, want = mx.vjp(lambda x, weight: x @ weight.T, [x, weight], [cotangent])
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert same_buffer(got[1].reshape(-1), got[1])
    assert not same_buffer(want[1].reshape(-1), want[1])


class Tied(nn.Module):
    """Enough beside the table that its gradient may wait for the lookup's."""

    def __init__(self, body):
        super().__init__()
        mx.random.seed(0)
        self.table, self.body = nn.Embedding(ROWS, WIDTH), body
        self.blocks = [nn.Linear(WIDTH, WIDTH) for _ in range(6)]

    def __call__(self, indices):
        return self.body(self, indices)

    def mix(self, x):
        for block in self.blocks:
            x = x + mx.tanh(block(x))
        return x


def usual(m, i):
    return m.table.as_linear(m.mix(m.table(i)))


def after_the_head(m, i):
    logits = usual(m, i)
    return logits * m.table(mx.stop_gradient(logits.argmax(-1)))[:, :ROWS]


def checkpointed(m, i):
    return m.table.as_linear(m.mix(nn.utils.checkpoint(m.table, lambda: m.table(i))()))


BODIES = {
    "lookup, then head": usual,
    "two lookups in a row": lambda m, i: m.table.as_linear(m.mix(m.table(i) * m.table(i[::-1]))),
    "a lookup between two heads": lambda m, i: usual(m, i) * usual(m, i[::-1]),
    "a lookup after the head": after_the_head,
    "a stopped lookup": lambda m, i: m.table.as_linear(m.mix(mx.stop_gradient(m.table(i)))),
    "a checkpointed lookup": checkpointed,
    "the head reads the weight": lambda m, i: m.mix(m.table(i)) @ m.table.weight.T,
    "a keyword": lambda m, i: m.table.as_linear(m.mix(m.table(x=i))),
    "a Python index": lambda m, i: m.table.as_linear(m.mix(m.table(i) + m.table(2))),
}


def batch(step, rank):
    rng = np.random.default_rng([step, rank])
    return mx.array(rng.integers(0, ROWS, 9)), mx.array(rng.normal(size=(9, ROWS)), mx.float32)


def assert_equals_reference(body, stage):
    def run(stage):
        return loop_run(Tied(body), optim.SGD(0.01), stage, steps=2, micro=2, batch=batch)

    for got, want in zip(*(run_ranks(2, lambda _, s=s: run(s)) for s in (stage, 0))):
        assert_same_run(got, want)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", BODIES)
def test_tied_model_equals_reference(name, stage):
    assert_equals_reference(BODIES[name], stage)


def test_the_tied_check_notices_a_lost_gradient_of_the_head(monkeypatch):
    take = backward.BackwardPass.take
    monkeypatch.setattr(backward.BackwardPass, "take", lambda *args: (take(*args), None)[1])
    with pytest.raises(AssertionError):
        assert_equals_reference(usual, 3)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("kind", "name"),
    [(nn.Linear, "__call__"), (nn.Embedding, "__call__"), (nn.Embedding, "as_linear")],
)
def test_a_layer_that_the_user_patched_keeps_its_own_gradient(kind, name, stage, monkeypatch):
    method = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda self, x: mx.sin(method(self, x)))
    assert_equals_reference(usual, stage)


class Mapping(nn.Module):
    """A block that maps its own layer, which is gathered by then."""

    def __init__(self, transform):
        super().__init__()
        self.a, self.b, self.transform = nn.Linear(5, 5), nn.Linear(5, 5), transform

    def __call__(self, x):
        return self.transform(self.b, self.a(x))


@pytest.mark.parametrize(
    "transform",
    [lambda f, x: mx.vmap(f)(x), lambda f, x: mx.jvp(f, [x], [x])[1][0]],
    ids=["vmap", "jvp"],
)
def test_a_transform_inside_a_block_equals_reference_at_stage_two(transform):
    def run(stage):
        mx.random.seed(0)
        model = nn.Sequential(Mapping(transform), Mapping(transform), nn.Linear(5, 3))
        return loop_run(model, optim.SGD(0.1), stage)

    assert_same_run(run(2), run(0))


def test_lookups_gradient_is_added_in_place():
    table, indices = mx.ones((4096, 256)), mx.array([1, 2, 1])

    def tables_made(gradient):
        earlier = [table * 2]
        mx.eval(table, earlier)
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(gradient(earlier.pop))
        return (mx.get_peak_memory() - before) / table.nbytes

    def ours(take):
        return mx.grad(lambda table: layers.look_up(table, indices, take).sum())(table)

    assert tables_made(ours) < 0.1
    assert tables_made(lambda take: take() + mx.grad(lambda t: t[indices].sum())(table)) >= 1


@pytest.mark.parametrize("size", [5, 2**16, 2**16 + 1])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_squared_norm_counts_every_element_in_float32(size, dtype):
    # Squares too large for float16, whose sum float32 holds exactly.
    values = 256 * np.random.default_rng(0).integers(1, 8, size)
    assert backward.squared_norm(mx.array(values).astype(dtype)).item() == np.square(values).sum()
