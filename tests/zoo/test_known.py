"""What `compat/known.py` claims of mlx-lm's modules holds, on rows longer than any window."""

import importlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from sharded_lm.compat.known import MLX_LM
from sharded_optim.gather import known
from sharded_optim.gather.functional.blueprint import plain_class
from tests.support import models
from tests.support.marks import slow
from tests.zoo.configs import NO_LORA, VOCAB_SIZE
from tests.zoo.test_architectures import TRAINABLE, tuned

ROWS, TOKENS = 2, 600
USUAL = {"llama", "qwen3_moe", "gemma4_text", "deepseek_v3"}


def calls_of_known_modules(model):
    """Each outermost one, with the arrays that a long batch gives it."""
    calls, depth = [], [0]

    def watched(base):
        def call(module, *args, **kwargs):
            has_tokens = all(getattr(a, "shape", ())[:2] == (ROWS, TOKENS) for a in args)
            if has_tokens and not kwargs and not depth[0]:
                calls.append((module, args))
            depth[0] += has_tokens
            out = base.__call__(module, *args, **kwargs)
            depth[0] -= has_tokens
            return out

        return type(base.__name__, (base,), {"__call__": call, "_proxy_of": (base, None)})

    inner = (module for block in model.layers for module in block.modules())
    listed = [module for module in inner if known.treats_tokens_alone(module)]
    for module in listed:
        object.__setattr__(module, "__class__", watched(plain_class(module)))
    model(mx.array(np.random.default_rng(0).integers(1, VOCAB_SIZE, (ROWS, TOKENS))))
    for module in listed:
        object.__setattr__(module, "__class__", plain_class(module))
    return calls


def assert_treats_tokens_alone(module, args):
    """A few tokens, out of order and in one row, get what they got in the batch."""

    def some(array, places):
        return array.reshape(ROWS * TOKENS, -1)[places]

    # Experts sort many tokens, and not a few.
    for count in (5, 200):
        places = mx.array(np.random.default_rng(count).permutation(ROWS * TOKENS)[:count])
        apart = module(*(some(a, places).reshape(1, count, *a.shape[2:]) for a in args))
        for (_, got), (_, whole) in zip(tree_flatten(apart), tree_flatten(module(*args))):
            want = models.as_numpy(some(whole, places))
            tolerance = 1e-4 * np.abs(want).max()
            np.testing.assert_allclose(got.reshape(count, -1), want, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", [n if n in USUAL else slow(n) for n in TRAINABLE])
def test_each_listed_module_treats_each_token_alone(name):
    calls = calls_of_known_modules(tuned(name, "all" if name in NO_LORA else "lora"))
    assert calls
    for module, args in calls:
        assert_treats_tokens_alone(module, args)


def test_the_check_notices_a_capacity_that_only_long_rows_reach():
    def router(x):
        return x * (mx.cumsum(x[..., :1] > 0, axis=1) <= 256)

    with pytest.raises(AssertionError):
        assert_treats_tokens_alone(router, [mx.random.normal((ROWS, TOKENS, 4))])


def test_every_listed_class_exists():
    for name in sorted(MLX_LM.token_classes | known.MLX.token_classes | known.MLX.row_classes):
        file, _, kind = name.rpartition(".")
        assert issubclass(getattr(importlib.import_module(file), kind), nn.Module), name


def test_a_patched_or_derived_or_filled_class_is_not_known(monkeypatch):
    class Derived(nn.Linear): ...

    mlp = models.llama(1).layers[0].mlp
    assert known.treats_tokens_alone(mlp)
    assert not known.treats_tokens_alone(Derived(2, 2))
    assert not known.treats_tokens_alone(nn.Sequential(nn.Linear(2, 2), nn.Conv1d(2, 2, 3)))
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: mx.cumsum(x, 1) @ self.weight.T)
    assert not known.treats_tokens_alone(mlp)
