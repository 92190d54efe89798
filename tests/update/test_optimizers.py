"""Any optimizer gives the result that it gives unsharded."""

import functools
import inspect
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten

from sharded_optim import ShardedOptimizer
from sharded_optim.compat.transforms import tracing
from sharded_optim.layout.pieces import Tensor
from sharded_optim.plan import rules
from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.loops import Loop, assert_equal_on_fake_ranks
from tests.support.parity import assert_same_run, loop_run

pytestmark = pytest.mark.filterwarnings("ignore:.*every rank holds all its state")

RESULTS = {
    "elements": "works; state sharded",
    "tensor": "works; state sharded, whole tensors shared out among the ranks",
    "tree": "works, with a warning: every rank holds all its state",
}


def schedule(rate=0.01):
    return optim.cosine_decay(rate, 6)


def is_matrix(_, weight):
    return weight.ndim == 2


# By class name: what it needs of a matrix, and ways to build it.
BUILT_IN = {
    "SGD": (
        "elements",
        lambda: optim.SGD(0.05),
        lambda: optim.SGD(schedule(0.05), 0.9, weight_decay=0.1, nesterov=True),
    ),
    "RMSprop": ("elements", lambda: optim.RMSprop(schedule())),
    "Adagrad": ("elements", lambda: optim.Adagrad(schedule())),
    "AdaDelta": ("elements", lambda: optim.AdaDelta(schedule(1.0))),
    "Adam": ("elements", lambda: optim.Adam(schedule(), eps=0.0, bias_correction=True)),
    "AdamW": ("elements", lambda: optim.AdamW(schedule(), weight_decay=0.3)),
    "Adamax": ("elements", lambda: optim.Adamax(schedule())),
    "Lion": ("elements", lambda: optim.Lion(schedule(), weight_decay=0.1)),
    "Adafactor": (
        "tensor",
        optim.Adafactor,
        lambda: optim.Adafactor(schedule(), beta_1=0.9, weight_decay=0.1, relative_step=False),
    ),
    "Muon": ("tensor", lambda: optim.Muon(schedule(0.05))),
    "MultiOptimizer": (
        "tensor",
        lambda: optim.MultiOptimizer([optim.Muon(0.05), optim.AdamW(schedule())], [is_matrix]),
    ),
}


class Custom(optim.Optimizer):
    """Momentum along `direction`."""

    def __init__(self):
        super().__init__()
        self._maybe_schedule("learning_rate", 0.05)

    def init_single(self, parameter, state):
        state["v"] = mx.zeros_like(parameter)

    def apply_single(self, gradient, parameter, state):
        state["v"] = 0.5 * state["v"] + self.direction(gradient, parameter)
        return parameter - self.learning_rate * state["v"]


def along(direction):
    return type("Along", (Custom,), {"direction": direction})


class InPlace(Custom):
    def apply_single(self, gradient, parameter, state):
        state["v"] += gradient
        parameter -= self.learning_rate * state["v"]
        return parameter


class ScalarState(Custom):
    def init_single(self, parameter, state):
        state["mean"] = {"square": mx.array(1.0)}

    def apply_single(self, gradient, parameter, state):
        state["mean"]["square"] = 0.5 * state["mean"]["square"] + mx.square(gradient).mean()
        return parameter - self.learning_rate * gradient * mx.rsqrt(state["mean"]["square"])


class LateState(Custom):
    def init_single(self, parameter, state):
        pass

    def apply_single(self, gradient, parameter, state):
        state["v"] = 0.5 * state.get("v", 0.0) + gradient
        return parameter - self.learning_rate * state["v"]


class IntState(Custom):
    def init_single(self, parameter, state):
        state["count"] = 0

    def apply_single(self, gradient, parameter, state):
        state["count"] += 1
        return parameter - self.learning_rate * gradient / state["count"]


class Counting(Custom):
    calls = 0

    def direction(self, gradient, _):
        self.calls += 1
        return gradient / self.calls


class CountingInState(Custom):
    def __init__(self):
        super().__init__()
        self.state["calls"] = mx.array(0.0)

    def direction(self, gradient, _):
        self.state["calls"] += 1
        return gradient / self.state["calls"]


class GlobalNorm(optim.SGD):
    def __init__(self):
        super().__init__(0.05, momentum=0.9)

    def apply_gradients(self, gradients, parameters):
        return super().apply_gradients(optim.clip_grad_norm(gradients, 0.1)[0], parameters)


norm = mx.linalg.norm
CUSTOM = {
    "elementwise": ("elements", along(lambda _, g, p: mx.tanh(g) + 0.1 * mx.sign(p))),
    "updates in place": ("elements", InPlace),
    "depends on the step": ("elements", along(lambda o, g, p: mx.where(o.step > 1, g, 3 * g))),
    "per-tensor norm": ("tensor", along(lambda _, g, p: g * (norm(p) + 1) / norm(g))),
    "per-tensor norm in later steps": (
        "tensor",
        along(lambda o, g, p: mx.where(o.step > 2, g / norm(g), g)),
    ),
    "depends on ndim": ("tensor", along(lambda _, g, p: g + 0.5 * p if p.ndim > 1 else g)),
    "depends on the size": ("tensor", along(lambda _, g, p: g * (1 + p.size % 2))),
    "scalar state per tensor": ("tensor", ScalarState),
    "branches on step.item()": (
        "tree",
        along(lambda o, g, p: g / norm(g) if o.step.item() > 2 else g),
    ),
    "makes its state late": ("tree", LateState),
    "Python counter per tensor": ("tree", IntState),
    "Python counter": ("tree", Counting),
    "counter in its state": ("tree", CountingInState),
    "overrides apply_gradients": ("tree", GlobalNorm),
    "stochastic": ("tree", along(lambda _, g, p: g + 0.1 * mx.random.normal(g.shape))),
}


def needs(optimizer, shape=(4, 6), dtype=mx.float32):
    (rule,) = rules.Rules(optimizer).assign({Tensor("weight", shape, dtype): dtype}).values()
    return rule.needs


def assert_equals_reference(make, model=models.Net, ranks=2):
    assert_equal_on_fake_ranks(lambda stage: loop_run(model(), make(), stage), ranks)


def test_every_optimizer_of_mlx_is_covered():
    classes = dict(inspect.getmembers(optim, inspect.isclass))
    found = {name for name, kind in classes.items() if issubclass(kind, optim.Optimizer)}
    assert found - {"Optimizer"} == BUILT_IN.keys()


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_optimizer_equals_reference(name, record_property):
    kind, *makers = BUILT_IN[name]
    for make in makers:
        assert type(make()) is getattr(optim, name)
        assert needs(make()) == needs(make(), dtype=mx.bfloat16) == kind
        assert_equals_reference(make, ranks=3 if name in ("Muon", "AdamW") else 2)
    record_property("compatibility", ["Optimizers", name, RESULTS[kind]])


@pytest.mark.parametrize("name", CUSTOM)
def test_own_subclass_equals_reference(name, record_property):
    kind, make = CUSTOM[name]
    assert needs(make()) == kind
    assert_equals_reference(make)
    record_property("compatibility", ["Optimizers", f"Own subclass: {name}", RESULTS[kind]])


def test_comparison_notices_muon_on_flat_shards(monkeypatch):
    monkeypatch.setattr(rules.Rules, "_graph", lambda *_: ())
    with pytest.raises(AssertionError):
        assert_equals_reference(lambda: optim.Muon(0.05))


@pytest.mark.parametrize(
    "name", ["updates in place", "counter in its state", "makes its state late"]
)
@pytest.mark.filterwarnings("ignore:All ranks skipped")
def test_skipped_update_leaves_no_mark_on_an_own_subclass(name):
    def run(stage):
        loop = Loop(CUSTOM[name][1](), stage)
        for step in range(2):
            if stage:
                loop.step(step, scale=float("nan"))
            loop.step(step)
        return loop.result()

    assert_equal_on_fake_ranks(run, losses=False)


def test_state_that_cannot_be_sharded_is_announced():
    with pytest.warns(RuntimeWarning, match="GlobalNorm .* every rank holds all its state"):
        ShardedOptimizer(GlobalNorm(), models.Net())
    with warnings.catch_warnings(action="error"):
        ShardedOptimizer(optim.Muon(0.1), models.Net())


def test_override_of_update_is_refused(record_property):
    class Own(optim.SGD):
        def update(self, model, gradients):
            super().update(model, gradients)

    def wrap(_):
        for stage in (1, 2, 3):
            with pytest.raises(ValueError, match=r"Own overrides `update`.*`apply_gradients`"):
                ShardedOptimizer(Own(0.1), models.Net(), stage=stage)

    run_ranks(2, wrap)
    row = ["Own subclass: overrides update", "refused: move the logic into apply_gradients"]
    record_property("compatibility", ["Optimizers", *row])


FILTERS = {
    "path": lambda path, _: path.startswith("blocks.1.") or path == "head",
    "shape": lambda _, weight: weight.shape == (13, 13),
    "dtype": lambda _, weight: weight.dtype == mx.bfloat16,
}


@pytest.mark.parametrize("name", FILTERS)
def test_filter_sees_the_true_parameter(name):
    def run(stage):
        model = models.Net()
        model.first.set_dtype(mx.bfloat16)
        # A rate of 0 keeps the chosen weights, and so bfloat16's rounding, out of the comparison.
        still = [FILTERS[name], FILTERS["dtype"]]
        optimizer = optim.MultiOptimizer([optim.SGD(0.0), optim.SGD(0.0), optim.SGD(0.05)], still)
        if name == "dtype":
            optimizer = optim.MultiOptimizer([optim.SGD(0.0), optim.SGD(0.05)], still[:1])
        return loop_run(model, optimizer, stage)

    assert_equal_on_fake_ranks(run)


def test_nested_multi_optimizer_with_every_kind_of_rule_and_an_idle_part():
    def make():
        inner = optim.MultiOptimizer([optim.Adafactor(), optim.Adam(0.01)], [is_matrix])
        filters = [lambda *_: False, FILTERS["path"]]
        return optim.MultiOptimizer([optim.Lion(1.0), GlobalNorm(), inner], filters)

    assert_equals_reference(make)


@pytest.mark.parametrize("name", ["SGD", "Muon", "MultiOptimizer"])
def test_learning_rate_can_be_set_in_mid_run(name):
    make = {"Muon": lambda: optim.Muon(0.05)}.get(name, BUILT_IN[name][1])
    assert_equal_on_fake_ranks(lambda stage: changing_rate(make(), stage, "eager"))


def changing_rate(optimizer, stage, mode):
    loop = Loop(optimizer, stage, mode)
    for step, rate in enumerate([0.05, 0.2, 0.0, 0.01]):
        loop.optimizer.learning_rate = rate
        loop.step(step)
    assert not stage or loop.optimizer.step.item() == 4
    return loop.result()


def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 96)) for _ in range(4)))


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("kind", [optim.Muon, optim.Adafactor])
def test_state_and_work_fall_with_the_number_of_ranks(kind, stage, monkeypatch):
    seen, apply_single = [], kind.apply_single

    def counted(self, gradient, parameter, state):
        if gradient.ndim == 2 and not tracing():  # The patch has its graph read again.
            seen.append(mx.distributed.init().rank())
        return apply_single(self, gradient, parameter, state)

    def state_bytes(_, stage):
        model, optimizer = stack(), kind(0.01)
        if stage:
            optimizer = ShardedOptimizer(optimizer, model, stage=stage)
        gradients = nn.value_and_grad(model, lambda x: model(x).sum())(mx.ones((1, 96)))[1]
        mx.eval(gradients, mx.distributed.all_sum(mx.array(0)))
        monkeypatch.setattr(kind, "apply_single", counted)
        optimizer.update(model, gradients)
        state = optimizer.state[rules.STATE_KEY][0][0]["moments"] if stage else optimizer.state
        return sum(array.nbytes for _, array in tree_flatten(state))

    (whole,) = run_ranks(1, functools.partial(state_bytes, stage=0))
    for ranks in (2, 4):
        monkeypatch.undo()
        seen.clear()
        held = run_ranks(ranks, functools.partial(state_bytes, stage=stage))
        assert all(0.95 * whole / ranks < size < 1.05 * whole / ranks for size in held)
        assert sorted(seen) == sorted(list(range(ranks)) * (8 // ranks))


@pytest.mark.parametrize("kind", [optim.Muon, optim.Adafactor])
def test_tensors_of_three_dimensions_are_updated_whole(kind):
    class Convolved(models.Net):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(5, 5, 3, padding=1)

        def __call__(self, x):
            return super().__call__(self.conv(x[None])[0])

    assert_equals_reference(lambda: kind(0.05), Convolved)


def test_optimizer_that_was_initialised_before_wrapping_keeps_no_whole_state():
    def run(stage):
        model, optimizer = models.Net(), optim.Adam(0.01)
        optimizer.init(model.trainable_parameters())
        result = loop_run(model, optimizer, stage)
        moment = optimizer.state["blocks"][0]["layers"][1]["weight"]["m"]
        assert moment.size == (13 * 2 if stage else 13 * 13)
        return result

    assert_equal_on_fake_ranks(run)


COMPILED = {
    "Muon": lambda: optim.Muon(0.05),
    "Adafactor": lambda: optim.Adafactor(0.01, relative_step=False),
    "MultiOptimizer": BUILT_IN["MultiOptimizer"][1],
    "GlobalNorm": GlobalNorm,
}


def on_a_real_rank():
    results = {}
    for name, make in COMPILED.items():
        want, *runs = (changing_rate(make(), s, "compiled" if s else "eager") for s in range(4))
        cases = {f"{name}, stage {stage}": (run, want) for stage, run in enumerate(runs, 1)}
        results |= cluster.verdicts(cases, lambda _, pair: assert_same_run(*pair))
    return results


@pytest.mark.slow
def test_compiled_steps_on_real_ranks_equal_reference(tmp_path):
    for results in cluster.launch(2, on_a_real_rank, tmp_path, deadline=550):
        assert list(results.values()) == [None] * 3 * len(COMPILED), results
