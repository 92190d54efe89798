"""Hand-written loops give the plain optimizer's result, and nothing leaks between updates."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.loops import Loop, add, assert_equal_on_fake_ranks, averaged
from tests.support.parity import assert_same_run

MODES = {
    "eager": "eager",
    "compiled": "compiled",
    "gradient": "only the gradient function compiled",
    "validation": "only validation compiled",
}


def sgd():
    return optim.SGD(0.05, momentum=0.9)


def trained(stage, mode="eager", combine=averaged, micro=1):
    loop = Loop(sgd(), stage, mode, combine=combine, micro=micro)
    for step in range(3):
        loop.validate()
        loop.step(step)
    loop.validate()
    return loop.result()


def on_a_real_rank():
    wanted = {micro: trained(0, micro=micro) for micro in (1, 2)}

    def check(_, case):
        assert_same_run(trained(*case), wanted[case[-1]])

    cases = {
        f"{mode} {combine.__name__} {stage}": (stage, mode, combine, micro)
        for mode in MODES
        for combine, micro in ((averaged, 2), (add, 1))
        for stage in (1, 2, 3)
    }
    return cluster.verdicts(cases, check)


@pytest.fixture(scope="module")
def real_results(tmp_path_factory):
    return cluster.launch(2, on_a_real_rank, tmp_path_factory.mktemp("loops"), deadline=550)


@pytest.mark.parametrize("mode", MODES)
def test_loop_on_real_ranks_equals_reference(mode, real_results, record_property):
    for results in real_results:
        assert [why for name, why in results.items() if name.startswith(mode)] == [None] * 6
    row = [f"Hand-written loop, {MODES[mode]}", "works, with or without average_gradients"]
    record_property("compatibility", ["Trainers", *row])


@pytest.mark.parametrize("mode", MODES)
def test_loop_on_one_rank_equals_reference(mode):
    want = trained(0, micro=2)
    for stage in (1, 2, 3):
        assert_same_run(trained(stage, mode, micro=2), want)


@pytest.mark.parametrize("stage", [2, 3])
def test_function_compiled_without_the_models_state_is_refused(stage):
    loop = Loop(sgd(), stage)
    with pytest.raises(RuntimeError, match=r"inputs=model\.state"):
        mx.compile(loop.value_and_grad)(*loop.batch(0))


@pytest.mark.parametrize("stage", [2, 3])
def test_gradient_function_compiled_without_outputs_fails_at_the_update(stage):
    loop = Loop(sgd(), stage)
    _, gradients = mx.compile(loop.value_and_grad, inputs=loop.model.state)(*loop.batch(0))
    with pytest.raises(RuntimeError, match="inputs and outputs are captured"):
        loop.apply(gradients)


def test_init_and_apply_gradients_equal_reference():
    def run(stage):
        loop = Loop(sgd(), stage)
        model, optimizer = loop.model, loop.optimizer
        optimizer.init(model.trainable_parameters())
        for step in range(3):
            gradients = averaged(loop.gradients(step))
            parameters = model.trainable_parameters() if step else model
            model.update(optimizer.apply_gradients(gradients, parameters))
            mx.eval(model.parameters(), optimizer.state)
        return loop.result()

    assert_equal_on_fake_ranks(run)


def test_gradient_of_a_function_of_the_parameters_equals_reference():
    def run(stage):
        loop = Loop(sgd(), stage)

        def loss(parameters, x, y):
            return models.net_loss(loop.model.update(parameters), x, y)

        for step in range(2):
            batch = models.net_batch(step, loop.rank)
            loop.apply(averaged(mx.grad(loss)(loop.model.trainable_parameters(), *batch)))
        return loop.result()

    assert_equal_on_fake_ranks(run)


def test_two_backward_passes_with_different_losses_are_summed():
    def run(stage):
        loop = Loop(sgd(), stage)
        partial = nn.value_and_grad(loop.model, lambda x: mx.square(loop.model.first(x)).mean())
        for step in range(2):
            first = loop.gradients(step)
            loop.validate()
            loop.apply(averaged(first, partial(loop.batch(step)[0])[1]))
        return loop.result()

    assert_equal_on_fake_ranks(run)


def test_discarded_gradients_leave_no_trace():
    def run(stage):
        loop = Loop(sgd(), stage)
        for step, scale in enumerate([1.0, float("nan")]):
            loop.gradients(9, scale)
            if stage:
                loop.optimizer.discard_gradients()
            loop.step(step)
        return loop.result()

    assert_equal_on_fake_ranks(run)


@pytest.mark.parametrize("evaluated", [True, False])
def test_gradients_thrown_away_are_caught_and_training_can_go_on(evaluated):
    def run(stage):
        loop = Loop(sgd(), stage)
        thrown = loop.gradients(9)
        mx.eval(thrown if evaluated else [])
        if stage > 1:
            with pytest.raises(RuntimeError, match=r"optimizer\.discard_gradients\(\)"):
                loop.step(0)
        loop.step(0)
        return loop.result()

    assert_equal_on_fake_ranks(run)


class Fragile(models.Net):
    """Raises where it is told to, between its two blocks."""

    fails = None

    def __call__(self, x):
        @mx.custom_function
        def tripwire(x):
            self.trip("forward")
            return x

        tripwire.vjp(lambda _, cotangent, __: self.trip("backward") or cotangent)
        x = tripwire(self.blocks[0](self.first(x)))
        return self.gain * self.blocks[1](x) @ self.head.T

    def trip(self, place):
        if self.fails == place:
            self.fails = None
            raise ZeroDivisionError


def interrupted(stage, place, mode="eager"):
    """An exception in the second of three micro-batches, which the loop then leaves out."""
    loop = Loop(sgd(), stage, mode, Fragile())

    def failing(x, y, _):
        models.net_loss(loop.model, x, y)
        raise ZeroDivisionError

    doomed = nn.value_and_grad(loop.model, failing) if place == "loss" else loop.value_and_grad
    loop.step(0)
    first = loop.gradients(1)
    if stage:
        loop.model.fails = place
        with pytest.raises(ZeroDivisionError):
            doomed(*loop.batch(9))
    loop.apply(averaged(first, loop.gradients(2)))
    loop.validate()
    loop.step(3)
    return loop.result()


@pytest.mark.parametrize("place", ["forward", "loss", "backward"])
def test_exception_in_a_pass_leaks_nothing_into_the_update(place):
    assert_equal_on_fake_ranks(lambda stage: interrupted(stage, place))


@pytest.mark.parametrize("place", ["forward", "loss", "backward"])
def test_exception_between_compiled_steps_leaks_nothing(place):
    want = interrupted(0, place)
    for stage in (1, 2, 3):
        assert_same_run(interrupted(stage, place, "compiled"), want)


def test_exception_between_backward_and_update_is_caught_at_the_next():
    def run(_):
        for stage in (2, 3):
            loop = Loop(sgd(), stage)
            with pytest.raises(ValueError, match="The gradients lack"):
                loop.apply({"head": loop.gradients(0)["head"]})
            with pytest.raises(RuntimeError, match=r"optimizer\.discard_gradients\(\)"):
                loop.step(0)

    run_ranks(2, run)


@pytest.mark.parametrize("stage", [2, 3])
def test_gradient_with_respect_to_the_module_itself_is_refused(stage):
    loop = Loop(sgd(), stage)
    with pytest.raises((ValueError, RuntimeError), match=r"nn\.value_and_grad"):
        loop.apply(mx.grad(models.net_loss)(loop.model, *models.net_batch(0, 0)))
