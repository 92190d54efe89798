"""How many tokens one of mlx-lm's models knows."""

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
