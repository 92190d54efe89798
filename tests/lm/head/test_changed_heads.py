"""The loss follows a head that is patched or changed, before its first call or after it."""

import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import sharded_lm
from sharded_lm.head import chunks
from sharded_lm.head.reach import HeadCode
from sharded_lm.head.twin import backbone_of
from sharded_optim.distributed.chain import Chain
from sharded_optim.testing import rehearse, run_ranks
from tests.lm.head.test_loss import INSEPARABLE, batch, with_head
from tests.support import models, textbook
from tests.support.parity import assert_same_run, loop_run, wrap
from tests.zoo.configs import build

MIXES = False
HOOKS = {}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_FEWEST_TOKENS", 5)


def mixed(logits, mixes):
    return mx.cumsum(logits, axis=1) if mixes else logits


def squashed(self, x):
    return x @ mx.tanh(9 * self.weight).T


def straight_through(self, x):
    """The usual values, with another gradient."""
    return x @ (3 * self.weight - mx.stop_gradient(2 * self.weight)).T


def by_class(model, logits):
    return logits * (2 if type(model).__name__ == "Odd" else 1)


def by_identity(model, logits):
    return HOOKS.get(id(model), mx.array)(logits)


def untied():
    return models.llama(2, tied=False)


def patching(kind, name, function):
    return lambda _, patch: patch.setattr(kind, name, function)


# How to make the model, how to change it, and why it then gets the plain loss, if it does.
CHANGES = {
    "Linear": (untied, patching(nn.Linear, "__call__", squashed), ""),
    "a gradient": (untied, patching(nn.Linear, "__call__", straight_through), ""),
    "as_linear": (lambda: models.llama(2), patching(nn.Embedding, "as_linear", squashed), ""),
    "a patch that mixes": (
        lambda: models.llama(2),
        patching(nn.Embedding, "as_linear", lambda self, x: mixed(x @ self.weight.T, True)),
        "depend on the others",
    ),
    "an attribute": (
        with_head(lambda model, x: mixed(x, model.mixes), mixes=lambda _: False),
        lambda model, _: setattr(model, "mixes", True),
        "depend on the others",
    ),
    "a global": (
        with_head(lambda _, x: mixed(x, MIXES)),
        lambda _, patch: patch.setitem(globals(), "MIXES", True),
        "depend on the others",
    ),
    "a hook": (
        with_head(by_identity),
        lambda model, patch: patch.setitem(HOOKS, id(model), mx.tanh),
        "reads `HOOKS`",
    ),
    "its own class": (with_head(by_class), lambda *_: None, ""),
}


def trained(name, stage, loss, first_changed):
    make, change, _ = CHANGES[name]
    model, calls = make(), []
    with pytest.MonkeyPatch.context() as patch:

        def value(*args):
            if len(calls) == first_changed:
                change(model, patch)
            calls.append(None)
            return loss(*args)[0]

        return loop_run(
            model, optim.SGD(0.1), stage, steps=2, loss=value, batch=lambda step, _: batch(step, 1)
        )


@pytest.mark.parametrize("first_changed", [0, 1])
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_head_gives_the_plain_losss_weights(name, first_changed):
    want, reason = trained(name, 0, textbook.loss, first_changed), CHANGES[name][2]
    for stage in (0, 3):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same_run(trained(name, stage, sharded_lm.loss, first_changed), want)
        assert [reason in str(warning.message) for warning in caught] == ([True] if reason else [])


@pytest.mark.filterwarnings("ignore:.*plain loss")
@pytest.mark.parametrize("reason", INSEPARABLE)
def test_the_first_pass_has_the_collectives_of_the_later_ones(reason, monkeypatch):
    take, schedules = Chain.take_schedule, {}

    def noting(chain):
        schedules.setdefault(chain, []).append(take(chain))
        return schedules[chain][-1]

    def rank(group):
        model = INSEPARABLE[reason]()
        optimizer = wrap(optim.SGD(0.1), model, 3)
        passes = []
        for step in range(2):
            nn.value_and_grad(model, sharded_lm.loss)(model, *batch(step, group.rank()))
            passes.append(schedules[optimizer._sharding.sync.chain][-1])
            optimizer.discard_gradients()
        return passes

    monkeypatch.setattr(Chain, "take_schedule", noting)
    for first, second in run_ranks(2, rank):
        assert first == second != 0


@pytest.mark.parametrize("name", ["qwen3_5", "plamo2"])
def test_neither_the_blocks_nor_the_planners_group_count_as_the_heads(name):
    model = build(name)
    with rehearse(2):
        code = HeadCode(model, backbone_of(model))
    assert not code.surroundings.unknown
    assert code.modules.keys().isdisjoint(map(id, model.layers))


def test_judging_a_quantized_head_takes_no_memory():
    model = models.tuned(models.llama(1, width=512, vocab=16000), "qlora")
    table = model.model.embed_tokens.parameters()
    mx.eval(model.parameters())
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    sharded_lm.loss(model, mx.ones((1, 13), mx.int32), mx.array([[0, 12]]))
    assert mx.get_peak_memory() - before < 0.01 * sum(array.nbytes for array in table.values())
