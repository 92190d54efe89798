"""What a fused model lacks of its base and its adapters."""

import math
import random
import re
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.compat.adapters import adapters_of
from sharded_lm.fusing.shards import stored_weights
from sharded_lm.inputs.trainable import is_quantized
from sharded_optim.integration import finish_loads

_LAYERS_MEASURED, _ROWS_MEASURED = 32, 128
_SENSES = {"vision": re.compile("vision|visual"), "audio": re.compile("audio")}


def dropped_senses(base: Path, fused: Path) -> list[str]:
    """mlx-lm's models read only text, and most discard the other weights as they load."""
    before, after = (" ".join(stored_weights(folder)) for folder in (base, fused))
    return [
        sense
        for sense, names in _SENSES.items()
        if names.search(before) and not names.search(after)
    ]


def surviving_share(model: Module) -> float:
    """How much of the adapters' change to quantized layers is left once they are quantized again.

    It is the projection of the stored change on the true one, over a sample of the layers.
    The lazy `model` is emptied, so that no more than one layer is in memory.
    """
    adapters = [a for a in adapters_of(model).values() if any(map(is_quantized, a.modules()))]
    # At random, since even spacing could take the same kind of layer from each block.
    measured = random.Random(0).sample(adapters, min(len(adapters), _LAYERS_MEASURED))
    kept = whole = 0.0
    for adapter in measured:
        base = _rows_of(next(filter(is_quantized, adapter.modules())))
        true = _rows_of(adapter.fuse(dequantize=True)) - base
        stored = _rows_of(adapter.fuse(dequantize=False)) - base
        sums = mx.stack([(stored * true).sum(), (true * true).sum()])
        kept += float(sums[0])
        whole += float(sums[1])
        adapter.apply(lambda _: mx.array([]))
    return kept / whole if whole else 1.0


def _rows_of(layer: Any) -> mx.array:
    """Evenly spaced rows of the layer's matrix, computed now so that the whole is freed."""
    weight: mx.array = layer.weight
    if is_quantized(layer):
        form = layer.group_size, layer.bits, layer.mode
        weight = mx.dequantize(weight, layer.scales, layer.get("biases"), *form)
    rows = weight.reshape(-1, weight.shape[-1])
    stride = math.ceil(len(rows) / _ROWS_MEASURED)
    sample = rows[mx.arange(0, len(rows), stride)].astype(mx.float32)
    del weight, rows
    finish_loads([sample])
    mx.eval(sample)
    return sample
