"""Float16 gradients that would underflow come out right, and `compute_dtype` is a cast."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_map
from mlx_lm.tuner.trainer import grad_checkpoint

from sharded_optim import ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.models import Net, net_batch, net_loss
from tests.support.parity import Run, assert_same_weights, loop_run, whole_weights

# Gradients of a loss this faint are below float16's smallest normal number, 6e-5.
FAINT = 2.0**-17
# Float16 keeps 11 bits, and the models are a few layers deep.
TOLERANCE = 2e-2


def rounded(model, dtype):
    """The same weights in either dtype."""
    model.set_dtype(mx.float16)
    model.set_dtype(dtype)
    return model


def tokens(step, rank):
    return (mx.array(np.random.default_rng([step, rank]).integers(0, 64, (2, 9))),)


def faint_loss(model, tokens):
    logits = model(tokens[:, :-1])
    return FAINT * nn.losses.cross_entropy(logits, tokens[:, 1:]).astype(mx.float32).mean()


def llama_run(dtype, stage, kind="all", checkpointed=False, micro=1):
    model = rounded(models.llama(layers=2), dtype)
    models.tuned(model, kind)
    own = type("Block", (type(model.layers[0]),), {})
    for layer in model.layers:
        layer.__class__ = own

    def batch(step, rank):
        if checkpointed and step == 0:
            grad_checkpoint(model.layers[0])
        return tokens(step, rank)

    optimizer = optim.SGD(1 / FAINT)
    return loop_run(model, optimizer, stage, steps=2, micro=micro, loss=faint_loss, batch=batch)


def on_two_ranks(function, *args, **keywords):
    return run_ranks(2, lambda _: function(*args, **keywords))[0]


def assert_close(got, want, tolerance=TOLERANCE):
    """As `assert_same_weights`, for weights that are handed back rounded to float16."""
    for name, value in want.weights.items():
        moved = np.linalg.norm(value - want.start[name])
        rounding = np.linalg.norm(value.astype(np.float16) - value)
        assert moved > 5 * rounding, f"{name} moved too little to tell"
        assert np.linalg.norm(got.weights[name] - value) <= tolerance * moved + 2 * rounding, name


@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize(
    "case",
    [{}, {"kind": "lora"}, {"kind": "mixed"}, {"checkpointed": True, "micro": 2}],
    ids=["all", "lora", "mixed", "checkpoint and accumulation"],
)
def test_gradients_that_would_underflow_equal_float32(case, stage):
    want = on_two_ranks(llama_run, mx.float32, 0, **case)
    assert_close(on_two_ranks(llama_run, mx.float16, stage, **case), want)


def test_stage_two_scales_too():
    want = on_two_ranks(llama_run, mx.float32, 0)
    assert_close(on_two_ranks(llama_run, mx.float16, 2), want)


def test_stage_one_warns_and_does_underflow():
    want = on_two_ranks(llama_run, mx.float32, 0)
    with pytest.warns(RuntimeWarning, match="Stage 1 cannot scale the loss"):
        got = on_two_ranks(llama_run, mx.float16, 1)
    with pytest.raises(AssertionError):
        assert_close(got, want)


class Pair(NamedTuple):
    y: Any
    extra: Any


@dataclass(frozen=True, slots=True)
class Slotted:
    y: Any
    extra: Any


class Plain:
    def __init__(self, y=None, extra=None):
        self.y, self.extra = y, extra


class Leaky(nn.Module):
    """`leave(self, batch, y, extra)` hands an auxiliary loss out of the call."""

    def __init__(self, leave, dtype):
        super().__init__()
        mx.random.seed(0)
        self.first, self.last, self.leave = nn.Linear(5, 7), nn.Linear(7, 3), leave
        rounded(self, dtype)
        self.prompts = [mx.ones(5)]
        self.notes = Plain()

    def __call__(self, batch):
        hidden = self.first(batch["x"].astype(self.first.weight.dtype))
        return self.leave(self, batch, self.last(mx.tanh(hidden)), mx.square(hidden))


def leaving_by(put):
    return lambda model, batch, y, extra: (put(model, batch, extra), y)[1]


# How two results leave the call, and how the loss finds them.
EXITS = {
    "tuple": (lambda m, b, *two: two, lambda m, b, out: out),
    "named tuple": (lambda m, b, *two: Pair(*two), lambda m, b, out: (out.y, out.extra)),
    "ordered dict": (lambda m, b, *two: OrderedDict(enumerate(two)), lambda m, b, o: o.values()),
    "frozen dataclass": (lambda m, b, *two: Slotted(*two), lambda m, b, out: (out.y, out.extra)),
    "object": (lambda m, b, *two: Plain(*two), lambda m, b, out: (out.y, out.extra)),
    "attribute": (
        leaving_by(lambda m, b, extra: setattr(m.first, "_extra", extra)),
        lambda m, b, out: (out, m.first.pop("_extra")),
    ),
    "list on a module": (
        leaving_by(lambda m, b, extra: setattr(m, "_extras", [extra])),
        lambda m, b, out: (out, m._extras.pop()),
    ),
    "object on a module": (
        leaving_by(lambda m, b, extra: setattr(m.notes, "extra", extra)),
        lambda m, b, out: (out, m.notes.extra),
    ),
    "argument": (
        leaving_by(lambda m, b, extra: b.update(extra=extra)),
        lambda m, b, out: (out, b["extra"]),
    ),
    "result and argument": (
        lambda m, b, *two: (b.update(both=(both := list(two))), both)[1],
        lambda m, b, out: (out[0], b["both"][1]),
    ),
}


@pytest.mark.parametrize("way", EXITS)
def test_whatever_enters_or_leaves_the_call_has_the_right_scale(way):
    leave, find = EXITS[way]

    def loss(model, x, target):
        batch = {"x": x * model.prompts[0]}
        y, extra = find(model, batch, model(batch))
        return mx.square(y - target).mean() + extra.mean()

    def run(dtype, stage):
        return loop_run(Leaky(leave, dtype), optim.SGD(0.1), stage, loss=loss)

    assert_close(run(mx.float16, 3), run(mx.float32, 0))


class InPlace(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        mx.random.seed(0)
        self.layer = nn.Linear(5, 5)
        rounded(self, dtype)

    def __call__(self, x):
        x += self.layer(x)
        self._extra += mx.square(x).mean()
        return x


def test_arrays_changed_in_place_have_the_right_value_and_scale():
    def loss(model, x, y):
        model._extra = mx.array(0.0)
        return mx.square(model(x)[:, :3] - y).mean() + model._extra

    def run(dtype, stage):
        return loop_run(InPlace(dtype), optim.SGD(0.1), stage, loss=loss, batch=half_batch)

    assert_close(run(mx.float16, 3), run(mx.float32, 0))


def half_batch(step, rank):
    return tuple(array.astype(mx.float16) for array in net_batch(step, rank))


def net_run(dtype, stage, loss, **keywords):
    model = rounded(Net(), dtype)
    return loop_run(model, optim.SGD(0.1), stage, loss=loss, batch=half_batch, **keywords)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: mx.square(m(x) - y).mean() + mx.square(m(2 * x)).mean(),
        lambda m, x, y: net_loss(m, x + m(x)[:, :1].astype(x.dtype), y),
        lambda m, x, y: net_loss(nn.utils.checkpoint(m), x, y),
    ],
    ids=["two calls", "a call feeds another", "checkpointed root"],
)
def test_loss_may_call_the_model_in_any_way(loss):
    want = on_two_ranks(net_run, mx.float32, 0, loss)
    assert_close(on_two_ranks(net_run, mx.float16, 3, loss), want)


def test_clipping_sees_the_unscaled_norm():
    def clip(gradients):
        return optim.clip_grad_norm(gradients, 0.5)[0]

    want = on_two_ranks(net_run, mx.float32, 0, net_loss, treat=clip)
    assert_close(on_two_ranks(net_run, mx.float16, 3, net_loss, treat=clip), want)
    assert_close(on_two_ranks(net_run, mx.float16, 3, net_loss, max_grad_norm=0.5), want)


def test_loss_that_uses_the_model_and_its_parts_is_refused():
    with pytest.raises(RuntimeError, match="cannot be given one loss scale"):
        net_run(mx.float16, 3, lambda m, x, y: net_loss(m, x, y) + m.head.sum())


def test_loss_that_uses_only_parts_is_right_and_warned_about():
    def loss(model, x, y):
        hidden = model.blocks[1](model.blocks[0](model.first(x)))
        return mx.square(model.gain * hidden @ model.head.T - y).mean()

    with pytest.warns(RuntimeWarning, match="never the model itself"):
        got = net_run(mx.float16, 3, loss)
    assert_close(got, net_run(mx.float32, 0, loss))


def test_result_that_cannot_be_found_is_refused():
    def run():
        model = Leaky(lambda m, b, y, extra: lambda: y, mx.float16)
        loop_run(model, optim.SGD(0.1), 3, loss=lambda m, x, _: m({"x": x})().sum())

    with pytest.raises(RuntimeError, match="cannot be given one loss scale"):
        run()


def loud_run(dtype, stage, steps, compiled=False):
    """Rank 1's gradients overflow float16 until the scale has been halved a few times."""
    model, optimizer = rounded(Net(), dtype), optim.SGD(2e-4)
    start, rank = models.weights_of(model), mx.distributed.init().rank()
    optimizer = ShardedOptimizer(optimizer, model, stage=stage) if stage else optimizer

    def step(*batch):
        loss = nn.value_and_grad(model, lambda *args: (1 + 999 * rank) * net_loss(*args))
        optimizer.update(model, nn.average_gradients(loss(model, *batch)[1]))

    state = [model.state, optimizer.state]
    step = mx.compile(step, inputs=state, outputs=state) if compiled else step
    for _ in range(steps):
        step(*half_batch(0, rank))
        mx.eval(state)
    return Run(start, whole_weights(model, optimizer), [], optimizer=optimizer)


def back_off(compiled):
    got = loud_run(mx.float16, 3, 9, compiled)
    skipped = got.optimizer.skipped_steps
    assert 2 <= skipped <= 7
    assert got.optimizer.step.item() == 9 - skipped
    assert_close(got, loud_run(mx.float32, 0, 9 - skipped))
    return skipped


def test_overflow_on_one_rank_skips_updates_until_the_scale_fits():
    with pytest.warns(RuntimeWarning, match="skipped an update"):
        assert len(set(run_ranks(2, lambda _: back_off(False)))) == 1


@pytest.mark.slow
def test_scale_backs_off_inside_a_compiled_step_on_real_ranks(tmp_path):
    assert len(set(cluster.launch(2, back_off, tmp_path, True, deadline=500))) == 1


@pytest.mark.parametrize(("kind", "stage"), [("all", 2), ("all", 3), ("lora", 3)])
def test_compute_dtype_equals_casting_the_weights_in_the_loss(kind, stage):
    def cast_loss(model, tokens):
        masters = model.parameters()
        model.update(tree_map(lambda weight: weight.astype(mx.bfloat16), masters))
        value = faint_loss(model, tokens)
        model.update(masters)
        return value

    def run(stage, loss, **keywords):
        model = models.tuned(models.llama(layers=2), kind)
        optimizer = optim.SGD(1 / FAINT)
        return loop_run(model, optimizer, stage, steps=1, loss=loss, batch=tokens, **keywords)

    want = on_two_ranks(run, 0, cast_loss)
    got = on_two_ranks(run, stage, faint_loss, compute_dtype=mx.bfloat16, reduce_dtype=mx.float32)
    assert got.losses == want.losses != on_two_ranks(run, 0, faint_loss).losses
    assert_same_weights(got.weights, want.weights, want.start, 2**-7)


def test_float16_compute_dtype_is_scaled_and_keeps_float32_weights():
    def run(stage, **keywords):
        model = models.llama(layers=2)
        optimizer = optim.SGD(1 / FAINT)
        return loop_run(model, optimizer, stage, steps=2, loss=faint_loss, batch=tokens, **keywords)

    want, got = on_two_ranks(run, 0), on_two_ranks(run, 3, compute_dtype=mx.float16)
    assert_same_weights(got.weights, want.weights, want.start, TOLERANCE)
    assert all(np.any(weight.astype(np.float16) != weight) for weight in got.weights.values())


def test_compute_dtype_leaves_running_statistics_to_the_forward_pass():
    def run(stage, **keywords):
        mx.random.seed(0)
        model = nn.Sequential(nn.Linear(5, 3, bias=False), nn.BatchNorm(3))
        loop_run(model, optim.SGD(0.1), stage, **keywords)
        return model.layers[1].running_var

    np.testing.assert_allclose(run(3, compute_dtype=mx.float16), run(0), rtol=TOLERANCE)
