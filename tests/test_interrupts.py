"""An interrupt at any line leaves state that is whole, or that refuses to be saved."""

import contextlib
import functools
import os
import random
import signal
import sys

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner.lora import LoRALinear

import sharded_optim
from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.state.integrity import Integrity
from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.loops import Loop
from tests.support.parity import assert_same_run

SOURCE = os.path.dirname(sharded_optim.__file__)
SETUPS = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 3": {"stage": 3},
    "on disk": {"stage": 3, "offload": "all"},
}
POINTS = [4, pytest.param(60, marks=pytest.mark.slow)]
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def throw():
    """As a second Ctrl-C does, or any exception."""
    raise KeyboardInterrupt


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def calls_in(action, strike=None, at=None):
    """Count the calls of our functions, where Python handles signals, and strike at one."""
    count = 0

    def trace(frame, *_):
        nonlocal count
        # A generator is left out: one that is being closed would swallow the exception.
        code = frame.f_code
        if code.co_filename.startswith(SOURCE) and not code.co_flags & 0x20:
            count += 1
            if count == at:
                strike()

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            action()
    finally:
        sys.settrace(before)
    return count


def some(count, points):
    """Seeded, with one in each equal part."""
    draw = random.Random(count)
    return [1 + int((part + draw.random()) * count / points) for part in range(points)]


def saved(loop, folder):
    """What a checkpoint holds, or None if it is refused."""
    try:
        loop.optimizer.save_checkpoint(folder)
    except RuntimeError as error:
        assert "was cut short" in str(error)
        return None
    (file,) = folder.glob("*.safetensors")
    arrays = mx.load(str(file))
    return {k: np.array(v).tobytes() for k, v in arrays.items() if not k.startswith("status/")}


def stepped(setup, folder, mode="eager"):
    loop = Loop(optim.Adam(0.1), mode=mode, offload_dir=folder, **SETUPS[setup])
    loop.step(0)
    return loop


def enter_and_leave(loop):
    with loop.optimizer.gathered():
        pass


@pytest.mark.parametrize("points", [6, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("strike", [throw, press_ctrl_c])
@pytest.mark.parametrize("setup", SETUPS)
def test_an_update_is_whole_or_cannot_be_saved(setup, strike, points, tmp_path):
    loop = stepped(setup, tmp_path)
    before = saved(loop, tmp_path / "before")
    count = calls_in(functools.partial(loop.apply, loop.gradients(1)))
    after, refusals = saved(loop, tmp_path / "after"), 0
    for at in some(count, points):
        # This also shows that a load mends whatever the last interrupt left.
        loop.optimizer.load_checkpoint(tmp_path / "before")
        calls_in(functools.partial(loop.apply, loop.gradients(1)), strike, at)
        state = saved(loop, tmp_path / "struck")
        assert state in (before, after, None), at
        refusals += state is None
    assert bool(refusals) == (strike is throw)
    loop.optimizer.load_checkpoint(tmp_path / "before")
    loop.step(1)
    assert saved(loop, tmp_path / "again") == after


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("setup", ["stage 2", "stage 3", "on disk"])
def test_a_pass_that_is_taken_again_gives_the_same_update_or_is_refused(setup, points, tmp_path):
    loop = stepped(setup, tmp_path)
    loop.optimizer.save_checkpoint(tmp_path / "before")
    count = calls_in(lambda: loop.gradients(1))
    loop.optimizer.discard_gradients()
    loop.step(1)
    after = saved(loop, tmp_path / "after")
    # Gradients are stored at the very end.
    for at in [*some(count, points), *(count - back for back in some(count // 10, points))]:
        loop.optimizer.load_checkpoint(tmp_path / "before")
        calls_in(lambda: loop.gradients(1), throw, at)
        try:
            loop.step(1)
        except (RuntimeError, ValueError):
            loop.optimizer.discard_gradients()
            loop.step(1)
        assert saved(loop, tmp_path / "struck") == after, at


@pytest.mark.parametrize("points", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("setup", ["stage 1", "stage 3"])
@pytest.mark.parametrize("model_first", [True, False])
def test_a_compiled_step_is_whole_or_cannot_be_saved(model_first, setup, points, tmp_path):
    def adapted():
        """Small adapters stay in the model, apart from the rest of the state."""
        model = models.Net(width=400).freeze()
        for block in model.blocks:
            block.layers[1] = LoRALinear.from_base(block.layers[1], r=1, scale=1.0)
        return model

    loop = Loop(optim.SGD(0.1, momentum=0.9), model=adapted(), **SETUPS[setup])
    state = loop.state if model_first else loop.state[::-1]
    loop._update = mx.compile(loop._update, state, state)
    for number in range(2):
        loop.step(number)
    before = saved(loop, tmp_path / "before")
    count = calls_in(lambda: loop.step(2))
    after = saved(loop, tmp_path / "after")
    for at in sorted(set(some(count, points))):
        loop.optimizer.load_checkpoint(tmp_path / "before")
        calls_in(lambda: loop.step(2), throw, at)
        assert saved(loop, tmp_path / "struck") in (before, after, None), at
    loop.optimizer.load_checkpoint(tmp_path / "before")
    loop.step(2)
    assert saved(loop, tmp_path / "again") == after


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("strike", [throw, press_ctrl_c])
@pytest.mark.parametrize("setup", ["stage 1", "on disk"])
def test_a_load_is_whole_or_cannot_be_saved(setup, strike, points, tmp_path):
    loop = stepped(setup, tmp_path)
    first = saved(loop, tmp_path / "first")
    loop.step(1)
    second = saved(loop, tmp_path / "second")
    load = functools.partial(loop.optimizer.load_checkpoint, tmp_path / "first")
    states = []
    for at in some(calls_in(load), points):
        loop.optimizer.load_checkpoint(tmp_path / "second")
        calls_in(load, strike, at)
        states.append(saved(loop, tmp_path / "struck"))
        assert states[-1] in (first, second, None), at
    assert (None in states) == (strike is throw)


def plain_weights(model, path):
    """What the model saves by itself, or None if it refuses."""
    try:
        model.save_weights(str(path))
    except RuntimeError:
        return None
    return {name: np.array(value).tobytes() for name, value in mx.load(str(path)).items()}


@pytest.mark.parametrize("points", POINTS)
@pytest.mark.parametrize("strike", [throw, press_ctrl_c])
@pytest.mark.parametrize("setup", ["stage 2", "on disk"])
@pytest.mark.parametrize("action", [enter_and_leave, lambda loop: loop.optimizer.unshard()])
def test_gathering_leaves_the_same_state_or_refuses(action, setup, strike, points, tmp_path):
    loop, path = stepped(setup, tmp_path), tmp_path / "weights.safetensors"
    before = saved(loop, tmp_path / "before")
    with loop.optimizer.gathered():
        weights = plain_weights(loop.model, path)
    for at in some(calls_in(functools.partial(action, loop)), points):
        loop = stepped(setup, tmp_path)
        calls_in(functools.partial(action, loop), strike, at)
        assert plain_weights(loop.model, path) in (weights, None), at
        if strike is press_ctrl_c and action is not enter_and_leave:
            loop.optimizer.unshard()
            assert plain_weights(loop.model, path) == weights, at
        elif strike is press_ctrl_c:
            assert saved(loop, tmp_path / "struck") == before, at
            loop.step(1)
        elif loop.optimizer._sharding.phase.name != "RETIRED":
            assert saved(loop, tmp_path / "struck") in (before, None), at


@pytest.mark.parametrize("points", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_a_model_whose_wrapping_was_cut_short_is_whole_or_refuses(points, tmp_path):
    def wrap(model):
        return ShardedOptimizer(optim.Adam(0.1), model)

    path, refusals = tmp_path / "weights.safetensors", 0
    weights = plain_weights(models.Net(), path)
    wrap(models.Net())  # The first does more.
    for at in some(calls_in(functools.partial(wrap, models.Net())), points):
        model = models.Net()
        calls_in(functools.partial(wrap, model), throw, at)
        if plain_weights(model, path) != weights:
            refusals += 1
            assert plain_weights(model, path) is None, at
            with pytest.raises((RuntimeError, ValueError), match=r"cut short|already wrapped"):
                wrap(model)
    assert refusals


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_training_goes_on_after_one_rank_is_interrupted_in_gathered(stage, kind):
    def run(group, stage):
        loop = Loop(optim.SGD(0.1), stage)
        loop.step(0)
        if stage:
            raised = kind if group.rank() else ClusterError
            with pytest.raises(raised), loop.optimizer.gathered():
                if group.rank():
                    raise kind
        loop.step(1)
        return loop.result()

    run_ranks(2, lambda group: assert_same_run(run(group, stage), run(group, 0)))


def test_one_ranks_broken_update_stops_every_ranks_save(tmp_path):
    def rank(group):
        loop = Loop(optim.SGD(0.1), 3)
        if group.rank():
            loop.optimizer._sharding.parts.moments._by_elements = lambda *_: throw()
        with contextlib.suppress(KeyboardInterrupt):
            loop.step(0)
        with pytest.raises(RuntimeError, match="an update was cut short"):
            loop.optimizer.save_trainable_weights(tmp_path / "weights")

    run_ranks(2, rank)
    assert not list(tmp_path.iterdir())


def test_a_second_ctrl_c_stops_at_once(capfd):
    class Impatient(optim.SGD):
        def apply_single(self, *args):
            if armed:
                press_ctrl_c()
                press_ctrl_c()
                pytest.fail("The second was held back too.")
            return super().apply_single(*args)

    armed = False
    loop = Loop(Impatient(0.1), 3)
    loop.optimizer._sharding.parts.update._settings.check = lambda: None
    armed = True
    with pytest.raises(KeyboardInterrupt):
        loop.step(0)
    assert "stopping after the update" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pytest.raises(RuntimeError, match="an update was cut short"):
        loop.step(1)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_trace_that_was_cut_short_is_named_at_the_save(stage, tmp_path):
    loop = Loop(optim.SGD(0.1), stage, "compiled", combine=lambda _: throw())
    with pytest.raises(KeyboardInterrupt):
        loop.step(0)
    with pytest.raises(RuntimeError, match="first call of a compiled function was cut short"):
        loop.optimizer.save_checkpoint(tmp_path / "checkpoint")


def test_the_checks_notice_half_a_change_that_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(Integrity, "objection", lambda *_: None)
    with pytest.raises(AssertionError, match=r"^\d+"):  # The point, so not a later assertion.
        test_an_update_is_whole_or_cannot_be_saved("on disk", throw, 30, tmp_path)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_step_that_captures_the_model_last_trains_and_saves(stage, tmp_path):
    def run(stage):
        model = models.Net(width=400).freeze()
        model.first = LoRALinear.from_base(model.first, r=1, scale=1.0)
        loop = Loop(optim.SGD(0.01), stage, model=model)
        eager, state = loop._update, loop.state[::-1]
        compiled = mx.compile(eager, state, state) if stage else eager
        for number, update in enumerate([compiled, compiled, eager, compiled]):
            loop._update = update
            loop.step(number)
            assert not stage or saved(loop, tmp_path / "checkpoint")
        return loop.result()

    assert_same_run(run(stage), run(0))
