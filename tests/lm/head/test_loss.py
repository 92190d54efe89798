"""`sharded_lm.loss` trains as the plain cross-entropy does, without ever holding all the logits."""

import functools
import gc
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner.trainer import train
from mlx_lm.tuner.utils import linear_to_lora_layers

import sharded_lm
from sharded_lm.head import chunks
from sharded_lm.head import loss as chunked
from sharded_optim.testing import run_ranks
from tests.support import cluster, models, textbook
from tests.support.marks import needs_standin
from tests.support.parity import assert_same_run, loop_run, trainer_run
from tests.support.skipping import SKIPPING, skip_checks
from tests.zoo.configs import CONFIGS, UNTRAINABLE, build


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_FEWEST_TOKENS", 5)


def adapted(model, keys, dropout=0.0, dora=False):
    model.freeze()
    config = {"rank": 2, "scale": 4.0, "dropout": dropout, "keys": ["mlp.up_proj", *keys]}
    linear_to_lora_layers(model, -1, config, use_dora=dora)
    return model


def quantized(model):
    nn.quantize(model, group_size=32, bits=4)
    return model


def with_head(function, **parts):
    def make():
        model = models.llama(2)
        for name, part in parts.items():
            setattr(model, name, part(model))
        base = type(model)
        model.__class__ = type(
            "Odd", (base,), {"__call__": lambda m, x: function(m, base.__call__(m, x))}
        )
        return model

    return make


HEADS = {
    "tied": lambda: models.llama(2),
    "untied": lambda: models.llama(2, tied=False),
    "frozen": lambda: models.tuned(models.llama(2), "mixed"),
    "quantized and tied": lambda: adapted(quantized(models.llama(2)), []),
    "quantized": lambda: adapted(quantized(models.llama(2, tied=False)), []),
    "LoRA": lambda: adapted(models.llama(2, tied=False), ["lm_head"]),
    "LoRA and tied": lambda: adapted(models.llama(2), ["model.embed_tokens"]),
    "DoRA": lambda: adapted(models.llama(2, tied=False), ["lm_head"], dora=True),
    "soft-capped": lambda: build("gemma2"),
    "scaled after": lambda: build("cohere"),
    "scaled before": lambda: build("minicpm"),
    "with a bias": lambda: build("phi"),
    "nested": lambda: build("gemma3"),
    "in a dict": with_head(
        lambda m, x: m.heads["a"](x), heads=lambda m: {"a": nn.Linear(*[m.args.vocab_size] * 2)}
    ),
    "in a list": with_head(lambda m, x: x * m.gains[0], gains=lambda _: [mx.ones(1)]),
}


def batch(step, rank):
    """One chunk on rank 0 and five on rank 1, with a prompt and padding that do not count."""
    length = (5, 14)[rank]
    tokens = np.random.default_rng([step, rank]).integers(1, 60, (2, length))
    return mx.array(tokens), mx.array([[2, length - 1], [0, length - 3]])


def run(make, stage, loss, steps=2):
    def value(*args):
        return loss(*args)[0]

    return loop_run(make(), optim.SGD(0.1), stage, steps=steps, loss=value, batch=batch)


def assert_trains_as_stock(make, stages=(0, 3), tolerance=1e-3):
    def rank(_):
        want = run(make, 0, textbook.loss)
        for stage in stages:
            assert_same_run(run(make, stage, sharded_lm.loss), want, tolerance)

    run_ranks(2, rank)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HEADS)
def test_each_kind_of_head_gives_the_plain_weights(name):
    assert_trains_as_stock(HEADS[name])


def test_the_comparison_notices_a_chunk_that_is_left_out(monkeypatch):
    real = chunked._total
    monkeypatch.setattr(chunked, "_total", lambda *a: real(*a) * (a[1].shape[1] != 6))
    with pytest.raises(AssertionError):
        assert_trains_as_stock(HEADS["tied"], stages=[0])


@pytest.mark.filterwarnings("error")
def test_a_float16_model_keeps_its_loss_scale():
    def faint(loss):
        return lambda *args: (1e-4 * loss(*args)[0],)

    def rank(_):
        def half():
            return models.llama(2, dtype=mx.float16)

        got, want = (run(half, 3, faint(loss), 1) for loss in (sharded_lm.loss, textbook.loss))
        return got.optimizer.grad_norm.item() / want.optimizer.grad_norm.item()

    assert run_ranks(2, rank) == pytest.approx([1, 1], rel=0.01)


def stored(model, logits):
    model._last = mx.stop_gradient(logits[0, 0])
    return logits


INSEPARABLE = {
    "depend on the others": with_head(lambda _, logits: mx.cumsum(logits, axis=1)),
    "or on its place": with_head(lambda _, x: x * (1 + mx.arange(x.shape[1])[:, None] / 9)),
    "stores values": with_head(stored),
    "reads `m`": with_head(
        lambda m, x: m.again(x[..., : m.args.hidden_size]),
        again=lambda m: lambda h: m.model.embed_tokens.as_linear(h),
    ),
    "as dropout does": lambda: adapted(models.llama(2, tied=False), ["lm_head"], dropout=0.3),
}


@pytest.mark.parametrize("reason", INSEPARABLE)
def test_a_head_that_cannot_be_proved_gets_the_plain_loss_and_says_so(reason):
    with pytest.warns(RuntimeWarning, match=f"plain loss.*{reason}") as caught:
        assert_trains_as_stock(INSEPARABLE[reason], stages=[3])
    assert len(caught) == 2


def test_a_layer_of_the_head_with_a_constant_input_is_trained():
    def layer(model):
        return nn.Linear(4, model.args.vocab_size)

    assert_trains_as_stock(with_head(lambda m, x: x + m.prior(mx.ones(4)), prior=layer))


def under_the_trainer():
    chunks._FEWEST_TOKENS = 16

    ours, plain = (functools.partial(train, loss=loss) for loss in (sharded_lm.loss, textbook.loss))

    for name, stage, more in (("tied", 3, {"grad_checkpoint": True}), ("quantized", 2, {})):
        want = trainer_run(HEADS[name](), optim.SGD(0.1), 0, f"{name}-plain", train=plain)
        assert_same_run(
            trainer_run(HEADS[name](), optim.SGD(0.1), stage, name, train=ours, **more), want
        )


def test_compiled_under_the_trainer_on_real_ranks(tmp_path):
    cluster.launch(2, under_the_trainer, tmp_path)


def skip_blocks(model):
    for block in model.layers:
        block.__class__ = type("Skip", (type(block),), {"__call__": lambda _, x, *a, **k: x})


@pytest.mark.long
@pytest.mark.parametrize("training", [True, False])
def test_at_2048_tokens_it_adds_less_than_a_quarter_of_the_logits(training, monkeypatch):
    monkeypatch.undo()
    vocabulary, rows = 16384, (mx.ones((1, 2049), mx.int32), mx.array([[0, 2048]]))

    def peak(loss, vocabulary):
        # Attention would hide the loss's peak behind its own, so the blocks are left out.
        model = models.llama(1, width=16, vocab=vocabulary).train(training)
        skip_blocks(model)
        mx.eval(model.parameters())
        step = functools.partial(loss, model)
        if training:
            step = mx.compile(nn.value_and_grad(model, step), model.state)
        gc.collect()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(step(*rows))
        return mx.get_peak_memory() - before

    logits = 2048 * vocabulary * 4
    assert peak(sharded_lm.loss, vocabulary) < logits / 4 < logits < peak(textbook.loss, vocabulary)


def logits_arrays_added(words, width):
    """On a rank: by a pass over 2,048 tokens, with a trained head and then with a frozen one."""
    skip_checks()
    model, added = models.llama(1, width, tied=False, dtype=mx.bfloat16, vocab=words), []
    skip_blocks(model)
    model.model.embed_tokens.freeze()
    rows = mx.ones((1, 2049), mx.int32), mx.array([[0, 2048]])
    for _ in range(2):
        step = nn.value_and_grad(model, functools.partial(sharded_lm.loss, model))
        mx.eval(model.parameters())
        mx.synchronize()
        mx.reset_peak_memory()
        mx.eval(results := mx.compile(step, model.state, model.state)(*rows))
        mx.synchronize()
        added.append((mx.get_peak_memory() - mx.get_active_memory()) / (2048 * words * 2))
        del results
        model.lm_head.freeze()
    return added


@needs_standin
@pytest.mark.parametrize(("words", "width"), [(32000, 1024), (151936, 2560)])
def test_on_metals_queue_it_adds_at_most_half_of_the_logits(words, width, tmp_path):
    env = SKIPPING | {"MLX_STANDIN_DELAY": "0.001"}
    assert max(cluster.launch(1, logits_arrays_added, tmp_path, words, width, env=env)[0]) <= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - UNTRAINABLE.keys()))
def test_every_architecture_gets_the_plain_loss_and_gradients(name, record_property):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_trains_as_stock(lambda: build(name).train(), stages=[3])
    if plain := [str(w.message) for w in caught if "plain loss" in str(w.message)]:
        record_property(
            "compatibility", ["The plain loss", name, plain[0].partition("because ")[2]]
        )
