"""An optimizer that changes after wrapping is followed, or refused with nothing changed."""

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_optim.plan import rules
from sharded_optim.testing import run_ranks
from tests.support.loops import Loop, assert_equal_on_fake_ranks
from tests.support.parity import assert_same_run

DECAY = 0.0
TABLE = {"decay": 0.0}


class Decaying(optim.SGD):
    """It looks at a parameter's shape only once something asks for decay."""

    decay = noise = 0.0
    remembers = False

    def asked(self):
        return self.decay or DECAY or self.state.get("decay", 0.0)

    def init_single(self, parameter, state):
        super().init_single(parameter, state)
        if self.remembers:
            state["last"] = mx.zeros_like(parameter)

    def apply_single(self, gradient, parameter, state):
        if self.asked() and parameter.ndim > 1:
            parameter = parameter * (1 - self.asked())
        if self.noise:
            gradient = gradient + self.noise * mx.random.normal(gradient.shape)
        return super().apply_single(gradient, parameter, state)


class Tabled(Decaying):
    def asked(self):
        return TABLE["decay"]


def normalized(self, gradient, parameter, state):
    return parameter - self.learning_rate * gradient / mx.linalg.norm(gradient)


CHANGES = {
    "attribute": (Decaying, lambda o, patch: patch.setattr(o, "decay", 0.1), "shape"),
    "class": (Decaying, lambda _, patch: patch.setattr(Decaying, "decay", 0.1), "shape"),
    "global": (Decaying, lambda _, patch: patch.setitem(globals(), "DECAY", 0.1), "shape"),
    "dict": (Tabled, lambda _, patch: patch.setitem(TABLE, "decay", 0.1), "shape"),
    "state": (Decaying, lambda o, patch: patch.setitem(o.state, "decay", 0.1), "shape"),
    "patch": (Decaying, lambda _, p: p.setattr(optim.SGD, "apply_single", normalized), "values"),
    "noise": (Decaying, lambda o, patch: patch.setattr(o, "noise", 0.1), "random"),
    "moment": (Decaying, lambda o, patch: patch.setattr(o, "remembers", True), "keeps 'last'"),
}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_needs_more_of_a_parameter_is_refused(name, stage):
    kind, change, cause = CHANGES[name]
    loop = Loop(inner := kind(0.1), stage)
    loop.step(0)
    before = loop.result().weights
    with pytest.MonkeyPatch.context() as patch:
        change(inner, patch)
        with pytest.raises(ValueError, match=f"has changed since it was wrapped.*{cause}"):
            loop.step(1)
    np.testing.assert_equal(loop.result().weights, before)


@pytest.mark.parametrize("setting", ["decay", "noise"])
def test_a_compiled_step_is_refused_as_it_returns(setting):
    loop = Loop(Decaying(0.1), 3, "compiled")
    setattr(loop.optimizer, setting, 0.1)
    with pytest.raises(ValueError, match="has changed since it was wrapped"):
        loop.step(0)
    np.testing.assert_equal(loop.result().weights, loop.start)
    assert mx.random.uniform().item() < 1


def test_a_change_on_one_rank_stops_all():
    def rank(group):
        loop = Loop(Decaying(0.1), 3)
        loop.optimizer.decay = 0.1 * group.rank()
        with pytest.raises(Exception, match="has changed since it was wrapped"):
            loop.step(0)

    run_ranks(2, rank)


def test_a_setting_that_was_on_at_the_wrapping_may_come_and_go():
    def run(stage):
        inner = Decaying(0.1)
        inner.decay = 0.1
        loop = Loop(inner, stage)
        for number, decay in enumerate([0.0, 0.2, 0.0]):
            loop.optimizer.decay = decay
            loop.step(number)
        return loop.result()

    assert_equal_on_fake_ranks(run)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_change_that_stays_elementwise_is_followed(mode):
    def run(stage):
        loop = Loop(optim.SGD(0.1), stage, mode if stage else "eager")
        loop.optimizer.momentum, loop.optimizer.weight_decay = 0.9, 0.1
        loop.step(0)
        loop.step(1)
        return loop.result()

    assert_same_run(run(3), run(0))


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.Lion, optim.Adafactor, optim.Muon])
def test_an_optimizer_that_stays_the_same_is_not_judged_again(kind, monkeypatch):
    loop, traces = Loop(kind(learning_rate=optim.cosine_decay(0.01, 9)), 3), []
    trace = rules._trace
    monkeypatch.setattr(rules, "_trace", lambda *args: traces.append(args) or trace(*args))
    loop.step(0)
    loop.step(1)
    assert not traces


def test_a_setting_may_be_an_argument_of_a_compiled_step():
    def run(stage):
        loop = Loop(optim.AdamW(0.01), stage)

        def step(decay):
            loop.optimizer.weight_decay = decay
            loop.optimizer.update(loop.model, loop.gradients(0))

        step = mx.compile(step, loop.state, loop.state) if stage else step
        for decay in (0.5, 2.0):
            step(mx.array(decay))
        return loop.result()

    assert_same_run(run(3), run(0))
