"""Our gradient for a tied `Embedding` has the values of MLX's own, at less cost."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_optim.compat.library import is_lookup
from sharded_optim.gather import backward, lookup
from sharded_optim.testing import run_ranks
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
        return lookup.look_up(table, indices, lambda: earlier if waiting else None)

    (rows,), (got,) = mx.vjp(ours, [table], [cotangent])
    _, (want,) = mx.vjp(lambda table: table[indices], [table], [cotangent])
    assert rows.tolist() == table[indices].tolist()
    assert got.tolist() == (earlier + want if waiting else want).tolist()


class Tied(nn.Module):
    """Enough beside the table that its gradient may wait for the lookup's."""

    kind = nn.Embedding

    def __init__(self, body):
        super().__init__()
        mx.random.seed(0)
        self.table, self.body = self.kind(ROWS, WIDTH), body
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


def mapped(m, i):
    shift = m.table.weight[0]  # Gathers it, which cannot be done under vmap.
    return m.table.as_linear(m.mix(shift + mx.vmap(m.table)(i)))


def masked(m, i):
    weight = m.table.weight
    before = weight * 1
    weight *= mx.array([2.0, 0, 2, 2, 0, 2])[:, None]
    rows = m.table(i)
    weight[:] = before
    return m.table.as_linear(m.mix(rows))


def shifted(m, i):
    weight = m.table.weight
    weight += 0.1
    rows = m.table(i)
    weight -= 0.1
    return m.table.as_linear(m.mix(rows))


def padded(m, i):
    weight = m.table.weight
    weight[0] = mx.stop_gradient(weight[0])
    return usual(m, i)


BODIES = {
    "lookup, then head": usual,
    "two lookups in a row": lambda m, i: m.table.as_linear(m.mix(m.table(i) * m.table(i[::-1]))),
    "a lookup between two heads": lambda m, i: usual(m, i) * usual(m, i[::-1]),
    "a lookup after the head": after_the_head,
    "a stopped lookup": lambda m, i: m.table.as_linear(m.mix(mx.stop_gradient(m.table(i)))),
    "a checkpointed lookup": checkpointed,
    "the head reads the weight": lambda m, i: m.mix(m.table(i)) @ m.table.weight.T,
    "a lookup under vmap": mapped,
    "a mask, undone before the head": masked,
    "a shift, undone but for rounding": shifted,
    "a row that gets no gradient": padded,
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


def test_mlxs_own_lookup_is_recognised():
    assert is_lookup(nn.Embedding.__call__, nn.Embedding)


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


class Doubled(nn.Embedding):
    def __getattr__(self, key):
        value = super().__getattr__(key)
        return 2 * value if key == "weight" else value


def test_a_subclass_that_changes_its_weight_keeps_its_own_lookup(monkeypatch):
    monkeypatch.setattr(Tied, "kind", Doubled)
    assert_equals_reference(usual, 3)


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
        return mx.grad(lambda table: lookup.look_up(table, indices, take).sum())(table)

    assert tables_made(ours) < 0.1
    assert tables_made(lambda take: take() + mx.grad(lambda t: t[indices].sum())(table)) >= 1
