"""How many tokens one of mlx-lm's models knows, and where it keeps their rows."""

import mlx.core as mx
import mlx.nn as nn


def vocabulary_size(model: nn.Module) -> int | None:
    """The rows of the token embedding, or None if the model has no such table.

    Models also have tables for positions or n-grams, and no common name for the one we want.
    """
    tables, declared = set(), set()
    for module in nn.Module.modules(model):
        if isinstance(module, nn.Embedding | nn.QuantizedEmbedding):
            tables.add(module["weight"].shape[0])
        for holder in (module, getattr(module, "args", None), getattr(module, "config", None)):
            declared.add(getattr(holder, "vocab_size", None))
    return max(tables & declared or tables, default=None)


def table_shape(model: nn.Module) -> tuple[int, int] | None:
    """The tokens that the model knows and its width, as its settings declare them."""
    for module in nn.Module.modules(model)[::-1]:
        settings = getattr(module, "args", None) or getattr(module, "config", None)
        sizes = [getattr(settings, name, None) for name in ("vocab_size", "hidden_size")]
        if isinstance(sizes[0], int) and isinstance(sizes[1], int):
            return sizes[0], sizes[1]
    return None


def head_path(model: nn.Module) -> str | None:
    """The layer whose rows give the logits: a head of its own, or else the tied embedding."""
    size = vocabulary_size(model)
    modules = dict(nn.Module.named_modules(model))
    for kinds in (nn.Linear | nn.QuantizedLinear, nn.Embedding | nn.QuantizedEmbedding):
        paths = [
            path
            for path, module in modules.items()
            if isinstance(module, kinds) and module["weight"].shape[0] == size
        ]
        # A small vocabulary may be as wide as some layer inside a block.
        if outside := [path for path in paths if not any(map(str.isdigit, path.split(".")))]:
            return str(min(outside, key=len))
    return None


def rows_of(layer: nn.Module, indices: mx.array) -> mx.array:
    """Those rows of a head's or an embedding's matrix, dequantized."""
    weight: mx.array = layer["weight"][indices]
    if "scales" not in layer:
        return weight
    biases = layer["biases"][indices] if layer.get("biases") is not None else None
    return mx.dequantize(
        weight, layer["scales"][indices], biases, layer.group_size, layer.bits, layer.mode
    )
