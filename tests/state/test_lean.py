"""`lean_state`: a third of the bytes, and the course of training with float32 state."""

import functools

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from sharded_optim import ShardedOptimizer
from sharded_optim.plan.memory import footprint
from sharded_optim.plan.rules import STATE_KEY
from sharded_optim.testing import rehearse, run_ranks
from sharded_optim.update import moments
from tests.support import cluster, models
from tests.support.checkpoints import Session, contents, tensor_file
from tests.support.loops import Loop
from tests.support.marks import slow
from tests.support.parity import assert_same_weights

LEAN = {
    "Adam": lambda: optim.Adam(0.003),
    "AdamW": lambda: optim.AdamW(0.003, bias_correction=True),
    "Lion": lambda: optim.Lion(0.003),
    "SGD": lambda: optim.SGD(0.02, momentum=0.9),
}


def test_it_holds_five_and_a_quarter_bytes_a_parameter():
    with rehearse(4):
        model = models.llama(layers=2, width=128, dtype=mx.bfloat16)
        count = sum(weight.size for _, weight in tree_flatten(model.parameters()))
        optimizer = ShardedOptimizer(optim.AdamW(1e-5), model, lean_state=True)
    held = sum(array.nbytes for _, array in tree_flatten(optimizer.state[STATE_KEY]))
    assert 5.25 <= 4 * held / count <= 5.3
    assert footprint(optimizer._sharding.plan).resting == pytest.approx(held, rel=1e-3)


def trained(name, stage, lean, mode="eager", dtype=mx.float32):
    model = models.Net()
    model.set_dtype(dtype)
    loop = Loop(LEAN[name](), stage, mode, model, lean_state=lean)
    for step in range(4):
        loop.step(step)
    return loop.result()


def assert_close(name, stage, **keywords):
    got, want = (trained(name, stage, lean, **keywords) for lean in (True, False))
    # A moment's code is within a twentieth of it. Lion's sign may flip where that is all it has.
    assert_same_weights(got.weights, want.weights, want.start, 0.3 if name == "Lion" else 0.05)
    assert any((got.weights[key] != value).any() for key, value in want.weights.items())


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (1, 3), (2, 1), (2, 2), (3, 3)])
@pytest.mark.parametrize("name", LEAN)
def test_it_trains_as_float32_state_does(name, ranks, stage):
    run_ranks(ranks, lambda _: assert_close(name, stage))


def compiled_on_a_real_rank():
    runs = [trained("AdamW", stage, True, "compiled", mx.bfloat16) for stage in (1, 2, 3)]
    for run in runs[:2]:
        assert_same_weights(run.weights, runs[2].weights, run.start, 0.05)
    assert_close("AdamW", 3, mode="compiled")


def test_compiled_steps_on_real_ranks(tmp_path):
    cluster.launch(2, compiled_on_a_real_rank, tmp_path)


class Vector(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = mx.ones(32, mx.bfloat16)


def moved(optimizer, gradient_at, steps, lean, tmp_path):
    """How far the masters move from 1."""
    model = Vector()
    optimizer = ShardedOptimizer(optimizer, model, stage=1, lean_state=lean)
    state = [model.state, optimizer.state]
    update = mx.compile(lambda g: optimizer.update(model, {"w": g}), state, state)
    for step in range(steps):
        update(gradient_at(step))
        mx.eval(state)
    optimizer.save_checkpoint(tmp_path)
    return 1 - np.array(mx.load(str(tensor_file(tmp_path)))["master/w"])


@pytest.mark.parametrize(("rate", "steps"), [(1e-5, 1000), slow(2.5e-6, 4000)])
def test_updates_too_small_for_bfloat16_add_up(rate, steps, tmp_path, monkeypatch):
    run = functools.partial(
        moved, gradient_at=lambda _: mx.ones(32), steps=steps, tmp_path=tmp_path
    )
    np.testing.assert_allclose(run(optim.SGD(rate), lean=True), 0.01, rtol=0.01)
    monkeypatch.setattr(moments, "dithers", lambda _, count: [mx.array(0.5)] * count)
    assert abs(run(optim.SGD(rate), lean=True)[0] / 0.01 - 1) > 0.3, "rounding to nearest passes"


# In one block: gradients from 1 down to 1e-5, steady, or else in one step of 50 each.
SIZES = mx.array(np.logspace(0, -5, 32), mx.float32)
GRADIENTS = {
    "steady": lambda step: SIZES,
    "rare": lambda step: SIZES * ((step + 7 * mx.arange(32)) % 50 == 0),
    "shrinking": lambda step: SIZES * mx.where(mx.arange(32) % 2, 0.02 ** (step > 100), 1.0),
}


@pytest.mark.long
@pytest.mark.parametrize("name", [n if n == "rare" else slow(n) for n in GRADIENTS])
def test_long_runs_do_not_stall(name, tmp_path):
    got, want = (
        moved(optim.Adam(2e-5), GRADIENTS[name], 3000, lean, tmp_path) for lean in (True, False)
    )
    np.testing.assert_allclose(got, want, rtol=0.2)


def test_another_optimizer_keeps_exact_moments_and_is_told():
    def run(_):
        lean = Session(optim.Adafactor(0.01), lean_state=True).train(0, 1).weights()
        exact = Session(optim.Adafactor(0.01)).train(0, 1).weights()
        assert_same_weights(lean, exact, models.weights_of(models.Net()), 0.01)

    with pytest.warns(RuntimeWarning, match="Adafactor keeps exact moments"):
        run_ranks(2, run)


def test_it_cannot_do_without_masters():
    with pytest.raises(ValueError, match="Choose one"):
        ShardedOptimizer(optim.SGD(0.1), models.Net(), lean_state=True, master_dtype="model")


def session(lean, stage=3):
    model = models.Net()
    model.set_dtype(mx.bfloat16)
    return Session(optim.AdamW(0.003), stage, model, lean_state=lean)


def convert(source, target, ranks, lean, stage):
    def rank(_):
        loaded = session(lean, stage)
        loaded.optimizer.load_checkpoint(source)
        loaded.optimizer.save_checkpoint(target)

    run_ranks(ranks, rank)
    return contents(target)


def test_checkpoints_pass_both_ways_at_any_rank_count(tmp_path):
    lean, exact, back = (tmp_path / name for name in ("lean", "exact", "back"))
    run_ranks(2, lambda _: session(True).train(0, 1).optimizer.save_checkpoint(lean))
    assert convert(lean, exact, 3, False, 2) == contents(lean)
    for ranks, stage in ((1, 1), (5, 3)):
        assert convert(exact, back, ranks, True, stage) == contents(lean)
    run_ranks(2, lambda _: session(False).train(0, 1).optimizer.save_checkpoint(exact))
    convert(exact, back, 3, True, 3)
    got, want = (mx.load(str(tensor_file(folder))) for folder in (back, exact))
    for name, value in want.items():
        share = 2**-15 if name.startswith("master") else 0.02
        assert mx.abs(got[name] - value).max() <= share * mx.abs(value).max(), name


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:All ranks")
def test_resuming_skipping_and_gathering_change_no_bit(stage, tmp_path):
    def rank(_):
        session(True, stage).train(0, 1, 2).optimizer.save_checkpoint(tmp_path / "straight")
        session(True, stage).train(0).optimizer.save_checkpoint(tmp_path / "resumed")
        resumed = session(True, stage)
        resumed.optimizer.load_checkpoint(tmp_path / "resumed")
        resumed.train(1).weights()
        resumed.train(2).optimizer.save_checkpoint(tmp_path / "resumed")

    run_ranks(2, rank)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "straight")
    loop = Loop(optim.AdamW(0.003), stage, "compiled", lean_state=True)
    for step, (scale, name) in enumerate([(1.0, "before"), (float("nan"), "after")]):
        loop.step(step, scale)
        loop.optimizer.save_checkpoint(tmp_path / name)
    before, after = (contents(tmp_path / name) for name in ("before", "after"))
    assert {name for name in before if before[name] != after[name]} == {
        f"status/{key}" for key in ("grad_norm", "skipped", "skipped_in_a_row")
    }
