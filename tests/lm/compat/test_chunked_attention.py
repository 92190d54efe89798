"""Attention in chunks equals mlx-lm's, and its memory is linear in the row."""

import json
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import base, gpt_oss

from examples.benchmarks.popular import FOUR_BITS, MODELS
from sharded_lm import plan
from sharded_lm.compat import chunked_attention
from sharded_lm.compat.attention import attention_that_trains
from tests.support import models
from tests.support.planning import peak
from tests.zoo.configs import build

TOKENS = 600


def some_mask(dtype):
    seen = mx.random.bernoulli(0.5, (2, 1, TOKENS, TOKENS)) | mx.eye(TOKENS, dtype=mx.bool_)
    return seen if dtype == mx.bool_ else mx.where(seen, mx.random.normal(seen.shape), -1e9)


# Our mask, and mlx-lm's.
MASKS = {
    "a short window": lambda: ("window of 16", base.create_causal_mask(TOKENS, window_size=16)),
    "a long window": lambda: ("window of 300", base.create_causal_mask(TOKENS, window_size=300)),
    "causal": lambda: ("causal",) * 2,
    "none": lambda: (None,) * 2,
    "an array": lambda: (some_mask(mx.bool_),) * 2,
    "a bias": lambda: (some_mask(mx.float32),) * 2,
}


def values_and_gradients(attention, mask, has_sinks):
    keys = iter(mx.random.split(mx.random.key(0), 5))
    shapes = [(2, 4, TOKENS, 8), (2, 2, TOKENS, 8), (2, 2, TOKENS, 8), *[(4,)] * has_sinks]
    given = [mx.random.normal(shape, key=next(keys)) for shape in shapes]

    def function(q, k, v, sinks=None):
        return attention(q, k, v, None, 0.3, mask, sinks)

    with mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1):
        outs, gradients = mx.vjp(function, given, [mx.random.normal(shapes[0], key=next(keys))])
    return list(map(models.as_numpy, [*outs, *gradients]))


def assert_equals_mlx_lms(ours, theirs, has_sinks):
    chunked = partial(chunked_attention.attention, None, False)
    want = values_and_gradients(base.scaled_dot_product_attention, theirs, has_sinks)
    for one, other in zip(values_and_gradients(chunked, ours, has_sinks), want, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-5 * np.abs(other).max())


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_values_and_gradients_are_mlx_lms(name, has_sinks):
    assert_equals_mlx_lms(*MASKS[name](), has_sinks)


def test_the_comparison_notices_a_window_that_is_one_too_long():
    with pytest.raises(AssertionError):
        assert_equals_mlx_lms("window of 301", MASKS["a long window"]()[1], has_sinks=False)


def test_mlx_lms_own_functions_are_put_back():
    with attention_that_trains(build("gpt_oss"), TOKENS, sharded=True):
        assert gpt_oss.scaled_dot_product_attention is not base.scaled_dot_product_attention
    assert gpt_oss.scaled_dot_product_attention is base.scaled_dot_product_attention
    assert gpt_oss.create_attention_mask is base.create_attention_mask


def measured(model, tokens, sharded):
    with attention_that_trains(model, tokens, sharded):
        gradients = nn.value_and_grad(model, lambda: model(mx.ones((1, tokens), mx.int32)).sum())()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(gradients)
    return mx.get_peak_memory() - before


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "changes"), [("gpt_oss", {}), ("gemma3_text", {"sliding_window": 100})]
)
def test_twice_the_row_takes_about_twice_the_memory(name, changes):
    model = build(name, **changes).train()
    ours = measured(model, 4096, True) / measured(model, 2048, True)
    stocks = measured(model, 2048, False) / measured(model, 1024, False)
    assert ours <= 2.2 < stocks


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss-20b", "Gemma-3-27B"])
@pytest.mark.skipif(mx.default_device() == mx.cpu, reason="A CPU fuses no attention")
def test_at_their_real_sizes_too(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name] | FOUR_BITS))
    flags = f"--model {tmp_path} --ranks 1 --batch-size 1 --grad-checkpoint --offload frozen"
    short, long = (
        peak(plan.parse(f"{flags} --max-seq-length {n}".split()), 3) for n in (8192, 16384)
    )
    assert long.total <= 2.2 * short.total
