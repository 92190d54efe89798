"""`tile_tokens`: a block takes a batch a tile at a time, and the result is the same."""

import gc

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner.trainer import default_loss

import sharded_lm
from sharded_optim import ShardedOptimizer
from sharded_optim.gather.tiles import running, trial
from sharded_optim.testing import rehearse, run_ranks
from tests.support import cluster, models
from tests.support.parity import assert_same_run, loop_run, trainer_run


def batch(step, rank):
    """Rank 0's rows are shorter than a tile of 20, and rank 1's are longer."""
    length = (11, 35)[rank]
    tokens = np.random.default_rng([step, rank]).integers(1, 60, (3, length))
    return mx.array(tokens), mx.array([[0, length], [3, length - 4], [5, 9]])


def loss(model, *batch):
    return default_loss(model, *batch)[0]


def runs(make, stage=3, loss=loss, batch=batch, **keywords):
    def on_rank(_):
        return loop_run(make(), optim.SGD(0.1), stage, steps=2, loss=loss, batch=batch, **keywords)

    return run_ranks(2, on_rank)


def assert_same(got, want, tolerance=1e-3):
    for one, reference in zip(got, want):
        assert_same_run(one, reference, tolerance)


def llama(kind="all", **keywords):
    return lambda: models.tuned(models.llama(2, **keywords), kind).train()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "stage", "keywords"),
    [
        ("all", 2, {}),
        ("all", 3, {"shares": [1, 3], "micro": 2}),
        ("all", 3, {"offload": "all"}),
        ("qlora", 3, {"offload": "frozen"}),
        ("dora", 3, {}),
    ],
)
def test_tiles_give_the_plain_optimizers_weights(kind, stage, keywords):
    want = runs(llama(kind), 0, micro=keywords.get("micro", 1))
    assert_same(runs(llama(kind), stage, tile_tokens=20, **keywords), want)


def test_the_comparison_notices_a_tile_whose_gradient_is_lost(monkeypatch):
    tile = running._Backward._tile

    def forgetful(backward, *arguments):
        backward.totals.clear()
        return tile(backward, *arguments)

    monkeypatch.setattr(running._Backward, "_tile", forgetful)
    with pytest.raises(AssertionError):
        assert_same(runs(llama(), tile_tokens=20), runs(llama(), 0))


@pytest.mark.parametrize(
    ("dtype", "keywords"), [(mx.float32, {"lean_state": True}), (mx.float16, {})], ids=str
)
def test_with_rounded_state_or_a_loss_scale_the_gradient_is_the_untiled_one(dtype, keywords):
    tiled, whole = (runs(llama(dtype=dtype), tile_tokens=t, **keywords)[0] for t in (20, None))
    assert tiled.optimizer.skipped_steps == 0
    np.testing.assert_allclose(tiled.losses, whole.losses, rtol=2e-3)
    assert tiled.optimizer.grad_norm.item() == pytest.approx(whole.optimizer.grad_norm.item(), 0.01)


def under_the_trainer():
    args = {"batch_size": 4, "iters": 2, "data": models.rows(longest=30)}
    for kind, more in (("all", {"grad_checkpoint": True}), ("qlora", {})):
        want = trainer_run(llama(kind)(), optim.SGD(0.1), 0, f"{kind}-stock", **args)
        keywords = {"tile_tokens": 20}
        got = trainer_run(llama(kind)(), optim.SGD(0.1), 3, kind, keywords=keywords, **args | more)
        assert_same_run(got, want)


@pytest.mark.long
def test_compiled_under_the_trainer_on_real_ranks(tmp_path):
    cluster.launch(2, under_the_trainer, tmp_path)


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.between, self.down = nn.Linear(8, 16), between(), nn.Linear(16, 8)

    def __call__(self, x):
        return x + self.down(self.between(mx.tanh(self.up(x))))


class Stack(nn.Module):
    def __init__(self, between):
        super().__init__()
        mx.random.seed(0)
        self.blocks = [Block(between) for _ in range(2)]

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class MixesRows(nn.Module):
    def __call__(self, x):
        return x - 0.01 * x.mean(axis=0)


class MixesOnlyGradients(nn.Module):
    def __call__(self, x):
        mean = x.mean(axis=0)
        return x + (mean - mx.stop_gradient(mean))


class MixesPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def __call__(self, x):
        return mx.cumsum(self.inner(x), axis=1) / 10


class MixesPairsOfPositions(MixesPositions):
    def __call__(self, x):
        pair = mx.arange(x.shape[1]) // 2
        return (pair[:, None] == pair).astype(x.dtype) @ self.inner(x)


def floats(step, rank):
    return (mx.array(np.random.default_rng([step, rank]).normal(size=(4, 14, 8)), mx.float32),)


def squares(model, x):
    return mx.square(model(x)).mean()


def stack_runs(between, stage, **keywords):
    return runs(lambda: Stack(between), stage, squares, floats, **keywords)


@pytest.mark.parametrize(
    ("between", "why"),
    [
        (MixesRows, "not cut by rows.*depends on the others"),
        (MixesOnlyGradients, "not cut by rows.*depends on the others"),
        (lambda: nn.BatchNorm(16), "depends on the others|stores values"),
    ],
)
def test_a_block_whose_rows_interact_is_not_cut_and_says_so(between, why):
    with pytest.warns(RuntimeWarning, match=why):
        got = stack_runs(between, 3, tile_tokens=14)
    assert_same(got, stack_runs(between, 0))


def test_without_the_trial_rows_that_interact_would_train_wrongly(monkeypatch):
    monkeypatch.setattr(trial, "_compare", lambda *_: "")
    with pytest.raises(AssertionError):
        assert_same(stack_runs(MixesRows, 3, tile_tokens=14), stack_runs(MixesRows, 0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("between", [MixesPositions, MixesPairsOfPositions])
def test_a_module_that_mixes_positions_gets_its_whole_row(between):
    assert_same(stack_runs(between, 3, tile_tokens=5), stack_runs(between, 0))


@pytest.mark.parametrize("tile_tokens", [14, 5])
def test_with_dropout_the_gradient_is_that_of_the_loss_that_was_drawn(tile_tokens, monkeypatch):
    def fall_over_its_first_order_forecast():
        model, (x,) = Stack(lambda: nn.Dropout(0.5)), floats(0, 0)
        optimizer = ShardedOptimizer(optim.SGD(1e-3), model, tile_tokens=tile_tokens)
        step = nn.value_and_grad(model, squares)
        mx.random.seed(3)
        before, gradients = step(model, x)
        optimizer.update(model, gradients)
        mx.random.seed(3)
        after, _ = step(model, x)
        return (before - after).item() / (1e-3 * optimizer.grad_norm.item() ** 2)

    assert fall_over_its_first_order_forecast() == pytest.approx(1, abs=0.01)
    monkeypatch.setattr(running, "drawing_from", lambda _, real=running.drawing_from: real(None))
    assert fall_over_its_first_order_forecast() != pytest.approx(1, abs=0.01)


WIDTH, TOKENS, LAYERS = 64, 256, 4


def peak(rows, tile_tokens):
    with rehearse(1):
        model = models.llama(LAYERS, WIDTH, hidden=4 * WIDTH).train()
        optimizer = ShardedOptimizer(optim.SGD(0.1), model, tile_tokens=tile_tokens)
        batch = mx.ones((rows, TOKENS + 1), mx.int32), mx.array([[0, TOKENS]] * rows)
        step = nn.value_and_grad(model, sharded_lm.loss)
        gc.collect()
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        optimizer.update(model, step(model, *batch)[1])
        mx.eval(model.state)
        return mx.get_peak_memory() - before


@pytest.mark.long
def test_eight_rows_in_tiles_take_the_memory_of_one_and_the_units_inputs():
    # The blocks, the last norm and the head, and their gradients on the way back.
    inputs = (LAYERS + 2) * 7 * TOKENS * WIDTH * 4
    bound = 1.15 * (peak(1, TOKENS) + inputs)
    assert peak(8, TOKENS) <= bound < peak(8, 8 * TOKENS) / 2


def test_stage_1_refuses_tiles():
    with pytest.raises(ValueError, match="tile_tokens needs stage 2 or 3"):
        ShardedOptimizer(optim.SGD(0.1), models.llama(), stage=1, tile_tokens=64)
