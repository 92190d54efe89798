"""`token_logprobs` and `token_kl` equal their plain forms, without holding all the logits."""

import functools

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

import sharded_lm
import sharded_optim
from sharded_lm.head import chunks
from sharded_optim.testing import run_ranks
from tests.lm.head.test_loss import HEADS, INSEPARABLE, skip_blocks
from tests.support import cluster, models
from tests.support.marks import ON_STANDIN, slow
from tests.support.parity import assert_same_run, loop_run
from tests.support.skipping import SKIPPING, skip_checks


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_FEWEST_TOKENS", 5)


def plain_logprobs(model, tokens):
    return -nn.losses.cross_entropy(model(tokens[:, :-1]).astype(mx.float32), tokens[:, 1:])


def plain_kl(teacher, student, inputs):
    p, q = (nn.log_softmax(model(inputs).astype(mx.float32)) for model in (teacher, student))
    return nn.losses.kl_div_loss(q, mx.stop_gradient(p))


def batch(step, rank):
    return (mx.array(np.random.default_rng([step, rank]).integers(1, 60, (2, (11, 14)[rank]))),)


def uneven(values):
    """Later arithmetic that gives every token a cotangent of its own."""
    return mx.sin(values * mx.arange(values.shape[1])).sum(axis=1).square().mean() / 10


def preference(logprobs):
    def loss(model, tokens):
        margin = logprobs(model, tokens).sum(axis=1) - logprobs(model, tokens[:, ::-1]).sum(axis=1)
        return uneven(logprobs(model, tokens) / 10) - nn.log_sigmoid(margin / 10).mean()

    return loss


def trained(make, stage, loss, **keywords):
    return loop_run(make(), optim.SGD(0.05), stage, steps=2, loss=loss, batch=batch, **keywords)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["tied", "quantized", slow("LoRA and tied"), slow("DoRA"), slow("soft-capped")]
)
def test_logprobs_train_as_the_plain_ones_do(name):
    def on_rank(_):
        want = trained(HEADS[name], 0, preference(plain_logprobs))
        for stage, keywords in ((0, {}), (3, {"offload": "all", "tile_tokens": 12})):
            ours = preference(sharded_lm.token_logprobs)
            assert_same_run(trained(HEADS[name], stage, ours, **keywords), want)

    run_ranks(2, on_rank)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("held", ["plain", "in shards", "on disk"])
def test_the_divergence_trains_as_the_plain_one_does_and_only_the_student(held):
    def on_rank(_):
        def run(stage, divergence, teacher):
            return trained(HEADS["tied"], stage, lambda *a: uneven(divergence(teacher, *a) / 4))

        want = run(0, plain_kl, models.llama(1, 64, tied=False, seed=1))
        teacher = models.llama(1, 64, tied=False, seed=1)
        if held != "plain":
            sharded_optim.shard(teacher, offload="frozen" if held == "on disk" else "none")
        assert_same_run(run(0 if held == "plain" else 3, sharded_lm.token_kl, teacher), want)

    run_ranks(2, on_rank)


def test_outside_a_gradient_the_values_are_the_plain_ones():
    teacher, student, (tokens,) = models.llama(1, seed=1), models.llama(1), batch(0, 1)
    pairs = [(sharded_lm.token_logprobs(student, tokens), plain_logprobs(student, tokens))]
    pairs.append(
        (sharded_lm.token_kl(teacher, student, tokens), plain_kl(teacher, student, tokens))
    )
    for got, want in pairs:
        assert got.dtype == mx.float32
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    assert not np.allclose(pairs[1][0], plain_kl(student, teacher, tokens), rtol=1e-3)


def test_the_teacher_gets_no_gradient():
    teacher, student, (tokens,) = models.llama(1, seed=1), models.llama(1), batch(0, 1)
    loss = nn.value_and_grad(teacher, lambda: sharded_lm.token_kl(teacher, student, tokens).sum())
    assert not any(leaf.any() for _, leaf in nn.utils.tree_flatten(loss()[1]))


def test_a_head_that_cannot_be_proved_holds_the_logits_and_says_so():
    make = INSEPARABLE["depend on the others"]
    with pytest.warns(RuntimeWarning, match="depend on the others"):
        got = trained(make, 3, preference(sharded_lm.token_logprobs))
    assert_same_run(got, trained(make, 0, preference(plain_logprobs)))


@pytest.mark.parametrize("changed", ["student", "teacher"])
def test_backward_uses_the_head_that_forward_did(changed):
    def gradients(scale):
        pair = {"student": HEADS["LoRA"](), "teacher": HEADS["LoRA"]()}
        for number, model in enumerate(pair.values(), 1):
            model.lm_head.lora_b = model.lm_head.lora_b + number * mx.arange(models.VOCAB) / 99

        def loss(tokens):
            values = sharded_lm.token_kl(pair["teacher"], pair["student"], tokens)
            values = values.sum() + sharded_lm.token_logprobs(pair["student"], tokens).sum()
            pair[changed].lm_head.scale *= scale
            return values

        return dict(tree_flatten(nn.value_and_grad(pair["student"], loss)(*batch(0, 0))[1]))

    got, want = gradients(0.0), gradients(1.0)
    assert all(mx.array_equal(got[name], want[name]) for name in want)


def test_bad_input_is_named():
    model, (tokens,) = models.llama(1), batch(0, 0)
    with pytest.raises(ValueError, match=r"For one row, pass mx.array\(\[ids\]\)"):
        sharded_lm.token_logprobs(model, tokens[0])
    with pytest.raises(ValueError, match="same vocabulary"):
        sharded_lm.token_kl(models.llama(1, vocab=128), model, tokens)


def logits_arrays_added(words, width, dtype):
    """On a rank: by each function's pass over 2,048 tokens, and by the plain log-probabilities'."""
    skip_checks()
    dtype = getattr(mx, dtype)
    teacher, model = (models.llama(1, width, False, dtype, words) for _ in range(2))
    for one in (teacher, model):
        skip_blocks(one)
        one.model.embed_tokens.freeze()
        mx.eval(one.parameters())
    added = []
    kl = functools.partial(sharded_lm.token_kl, teacher)
    for function in (sharded_lm.token_logprobs, kl, plain_logprobs):
        step = nn.value_and_grad(model, lambda tokens, f=function: uneven(f(model, tokens)))
        mx.synchronize()
        mx.reset_peak_memory()
        mx.eval(results := step(mx.ones((1, 2049), mx.int32)))
        mx.synchronize()
        added.append((mx.get_peak_memory() - mx.get_active_memory()) / (2048 * words * dtype.size))
        del results
    return added


@pytest.mark.long
def test_each_adds_at_most_half_of_the_logits(tmp_path):
    if ON_STANDIN:
        sizes, env = (32000, 1024, "bfloat16"), SKIPPING | {"MLX_STANDIN_DELAY": "0.001"}
    else:
        sizes, env = (8192, 16, "bfloat16"), {}
    ((logprobs, kl, plain),) = cluster.launch(1, logits_arrays_added, tmp_path, *sizes, env=env)
    assert max(logprobs, kl) <= 0.5 < plain
