"""Tiny models and data."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

VOCAB = 96


def llama(layers=3, width=32, tied=True, dtype=mx.float32, vocab=VOCAB, seed=0, hidden=None):
    from mlx_lm.models import llama as architecture

    mx.random.seed(seed)
    args = architecture.ModelArgs(
        model_type="llama",
        hidden_size=width,
        num_hidden_layers=layers,
        intermediate_size=hidden or 2 * width,
        num_attention_heads=2,
        rms_norm_eps=1e-5,
        vocab_size=vocab,
        tie_word_embeddings=tied,
    )
    model = architecture.Model(args)
    model.set_dtype(dtype)
    return model


def tuned(model, kind, dropout=0.0, layers=-1):
    """`model`, set up for one kind of fine-tuning."""
    from mlx_lm.tuner.utils import linear_to_lora_layers

    if kind == "all":
        return model
    if kind.startswith("q"):
        nn.quantize(model, group_size=32, bits=4)
    model.freeze()
    if kind == "mixed":
        for layer in model.layers[-2:]:
            layer.unfreeze()
    else:
        config = {"rank": 2, "scale": 4.0, "dropout": dropout}
        linear_to_lora_layers(model, layers, config, use_dora=kind.endswith("dora"))
    return model


def rows(count=48, seed=0, longest=60):
    """Token rows whose lengths differ enough for ranks to pad their batches differently."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(4, longest, count)
    return [(rng.integers(1, 64, length).tolist(), 0) for length in lengths]


class Net(nn.Module):
    """Not from mlx-lm: odd sizes, a scalar, a raw array and no `.layers`."""

    def __init__(self, seed=0, width=13):
        super().__init__()
        mx.random.seed(seed)
        self.first = nn.Linear(5, width)
        self.blocks = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in "ab"]
        self.gain = mx.array(0.7)
        self.head = mx.random.normal((3, width)) * 0.3

    def __call__(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + mx.tanh(block(x))
        return self.gain * x @ self.head.T


def net_batch(step, rank):
    rng = np.random.default_rng([step, rank])
    return tuple(mx.array(rng.normal(size=(4, n)).astype(np.float32)) for n in (5, 3))


def net_loss(model, x, y):
    return mx.mean(mx.square(model(x) - y))


def weights_of(model):
    return {name: as_numpy(value) for name, value in tree_flatten(model.trainable_parameters())}


def as_numpy(array):
    wide = array.astype(mx.float32) if mx.issubdtype(array.dtype, mx.floating) else array
    mx.eval(wide)
    return np.array(wide)
