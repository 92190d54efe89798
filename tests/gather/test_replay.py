"""A layer's backward sees what its forward saw, whatever the loop has changed in between."""

import contextlib
import contextvars
import dataclasses
import os
import sys
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx_lm.models import switch_layers
from mlx_lm.tuner import dora, lora

from sharded_optim.gather.functional.blueprint import plain_class
from sharded_optim.layout.surroundings import Surroundings, surroundings_of
from tests.support.parity import assert_same_run, loop_run

GAIN = 1.0
TABLE = {"gain": 1.0}
OBJECT = SimpleNamespace(gain=1.0)
VARIABLE = contextvars.ContextVar("gain", default=1.0)
THIS = sys.modules[__name__]


@dataclasses.dataclass
class Settings:
    gain: float = 1.0


class Switch:
    gain = 1.0

    @classmethod
    def read(cls):
        return cls.gain


def through_a_helper():
    return GAIN


@mx.compile
def compiled_identity(x):
    return x


def closure():
    gain = 1.0

    def put(_, value):
        nonlocal gain
        gain = value

    return (lambda _: gain), put


def on_layers(change):
    def put(model, value):
        for layer in model.layers[::2]:
            change(layer, value)

    return put


def set_global(_, value):
    THIS.GAIN = value


def set_switch(_, value):
    Switch.gain = value


def set_class(model, value):
    plain_class(model.layers[0]).gain = value


# How a layer reads its gain, how the loop sets it, and whether the layer can still be replayed.
WAYS = {
    "its class": (lambda layer: layer.gain, set_class, True),
    "its class, by a string": (lambda layer: getattr(layer, "gain", 1), set_class, True),
    "another class": (lambda _: Switch.read(), set_switch, True),
    "a global": (lambda _: GAIN, set_global, True),
    "a helper's global": (lambda _: through_a_helper(), set_global, True),
    "a module's attribute": (lambda _: THIS.GAIN, set_global, True),
    "a closure": (*closure(), True),
    "its dataclass": (
        lambda layer: layer.settings.gain,
        on_layers(lambda layer, value: setattr(layer.settings, "gain", value)),
        True,
    ),
    "its list": (
        lambda layer: layer.gains[0],
        on_layers(lambda layer, value: layer.gains.__setitem__(0, value)),
        True,
    ),
    "a global dict": (lambda _: TABLE["gain"], lambda _, v: TABLE.update(gain=v), False),
    "a global object": (lambda _: OBJECT.gain, lambda _, v: setattr(OBJECT, "gain", v), False),
    "a context variable": (lambda _: VARIABLE.get(), lambda _, v: VARIABLE.set(v), False),
    "the environment": (
        lambda _: float(os.getenv("TEST_GAIN")),
        lambda _, v: os.environ.update(TEST_GAIN=str(v)),
        False,
    ),
}


def layer_class(read):
    class Scaled(nn.Linear):
        gain = 1.0

        def __init__(self):
            super().__init__(5, 5)
            self.settings, self.gains = Settings(), [1.0]

        def __call__(self, x):
            return compiled_identity(super().__call__(x)) * read(self)

    return Scaled


def run(stage, read, put):
    def loss(model, x, _):
        put(model, 0.5)
        out = model(x)
        put(model, 1.0)
        return out.square().sum()

    mx.random.seed(0)
    kind = layer_class(read)
    model = nn.Sequential(kind(), nn.Tanh(), kind(), nn.Tanh(), kind())
    return loop_run(model, optim.SGD(0.1), stage, steps=2, loss=loss)


@pytest.mark.parametrize("way", WAYS)
def test_a_value_that_is_reset_before_backward_gives_the_plain_gradient(way, monkeypatch):
    monkeypatch.setenv("TEST_GAIN", "1")
    read, put, replayed = WAYS[way]
    assert_same_run(run(3, read, put), run(0, read, put))
    assert GAIN == Switch.gain == 1
    assert bool(surroundings_of([layer_class(read)]).unknown) != replayed


def test_the_comparison_notices_a_replay_in_other_surroundings(monkeypatch):
    monkeypatch.setattr(Surroundings, "restored", lambda _: contextlib.nullcontext())
    read, put, _ = WAYS["a global"]
    with pytest.raises(AssertionError):
        assert_same_run(run(3, read, put), run(0, read, put))


def test_a_base_class_that_is_patched_during_forward_only():
    stock = nn.Linear.__call__

    def put(_, value):
        nn.Linear.__call__ = stock if value == 1 else lambda self, x: mx.sin(stock(self, x))

    assert_same_run(run(3, lambda _: 1, put), run(0, lambda _: 1, put))


def test_the_layers_of_mlx_and_mlx_lm_are_all_replayed():
    kinds = [
        kind
        for module in (nn, lora, dora, switch_layers)
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, nn.Module)
    ]
    assert len(kinds) > 50
    unknown = {kind.__name__: surroundings_of([kind]).unknown for kind in kinds}
    assert {name: what for name, what in unknown.items() if what} == {}
