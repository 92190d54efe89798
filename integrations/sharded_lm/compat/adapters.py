"""mlx-lm's adapters: how they merge into their layers, and what it needs to load them."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten, tree_map

from sharded_lm.compat.quantized import PLAINLY_QUANTIZED, dense_weight
from sharded_lm.compat.rounding import rounded
from sharded_optim.integration import random_words, set_random_key

_ADAPTER_KEYS = {"lora_a", "lora_b", "m"}


def adapters_of(model: Module) -> dict[str, Any]:
    return {path: module for path, module in Module.named_modules(model) if "lora_a" in module}


def bases_of(model: Module) -> list[Module]:
    return [
        m for adapter in adapters_of(model).values() for m in adapter.modules() if "weight" in m
    ]


def needs_merging(model: Module) -> bool:
    """mlx-lm loads a file of adapters, or one of the model's own weights, but not a mixture."""
    names = dict(tree_flatten(Module.trainable_parameters(model)))
    # A layer with several outputs has a list of adapters, whose names end in a number.
    others = any(_ADAPTER_KEYS.isdisjoint(name.split(".")[-2:]) for name in names)
    return others and bool(adapters_of(model))


def base_key(adapter: Module) -> str:
    """The name under which an adapter holds its layer."""
    return "embedding" if "embedding" in adapter else "linear"


def before_and_after(adapter: Any) -> tuple[mx.array, mx.array]:
    """The matrix of an adapter's layer, and that matrix with the adapter in it, both in float32.

    mlx-lm's `fuse` rounds to the layer's format, so it gets a copy whose layer is float32.
    """
    base = adapter[base_key(adapter)]
    before = dense_weight(base, mx.float32)
    dense = Module() if isinstance(base, PLAINLY_QUANTIZED) else copy.copy(base)
    dense.weight = before
    wide = copy.copy(adapter)
    wide[base_key(adapter)] = dense
    for key in _ADAPTER_KEYS & adapter.keys():
        wide[key] = tree_map(lambda array: array.astype(mx.float32), adapter[key])
    words = random_words()  # `fuse` makes a new layer, which draws its initial weights.
    after = wide.fuse().weight
    set_random_key(words)
    return before, after


def merged(model: Module) -> dict[str, Callable[[Any], dict[str, mx.array]]]:
    """For each adapter, how a copy of it gives one layer. The layers must not be quantized."""

    def weights(adapter: Any) -> dict[str, mx.array]:
        base = adapter[base_key(adapter)]
        before, after = before_and_after(adapter)
        arrays = {key: array for key, array in base.items() if isinstance(array, mx.array)}
        return arrays | {"weight": rounded(after, before, base.weight.dtype)}

    return dict.fromkeys(adapters_of(model), weights)


def adapter_config(model: Any) -> dict[str, Any] | None:
    """The settings from which mlx-lm would build this model's adapters, if there are any such."""
    adapters = adapters_of(model)
    if not adapters:
        return {"fine_tune_type": "full"}
    blocks = [dict(Module.named_modules(block)) for block in getattr(model, "layers", ())]
    inner = [{key for key, module in block.items() if "lora_a" in module} for block in blocks]
    in_blocks = {id(module) for block in blocks for module in block.values()}
    first = next((index for index, keys in enumerate(inner) if keys), len(blocks) - 1)
    keys = set[str]().union(*inner)
    settings = {
        ("m" in a, _rank(a), a.scale, round(1 - a.dropout._p_1, 9)) for a in adapters.values()
    }
    regular = all(own == keys & block.keys() for own, block in zip(inner[first:], blocks[first:]))
    if len(settings) > 1 or not regular or not blocks or needs_merging(model):
        return None
    ((dora, rank, scale, dropout),) = settings
    keys |= {path for path, adapter in adapters.items() if id(adapter) not in in_blocks}
    return {
        "fine_tune_type": "dora" if dora else "lora",
        "num_layers": len(blocks) - first,
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": dropout, "keys": sorted(keys)},
    }


def _rank(adapter: Module) -> int:
    """A layer of experts has (experts, rank, inputs), and any other (inputs, rank)."""
    return int(adapter.lora_a.shape[1])
