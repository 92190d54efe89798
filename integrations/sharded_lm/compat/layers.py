"""The layers whose weights can be lent for one call, and how much of them each call uses.

These only read their weights, and keep nothing from call to call. A subclass may do otherwise, so
only the classes themselves count.
"""

import enum
from typing import Any

from mlx import nn
from mlx_lm.models import mla, switch_layers
from mlx_lm.tuner import dora


class Use(enum.Enum):
    WHOLE = enum.auto()
    # The rows that the first argument names.
    ROWS = enum.auto()
    # The experts that the second argument names. Every array of the layer has a row for each.
    EXPERTS = enum.auto()


_PRODUCT = {"__call__": Use.WHOLE}
_TABLE = {"__call__": Use.ROWS, "as_linear": Use.WHOLE}
_EXPERTS = {"__call__": Use.EXPERTS}

# By class, the use that each method makes.
METHODS: dict[type, dict[str, Use]] = {
    nn.Linear: _PRODUCT,
    nn.QuantizedLinear: _PRODUCT,
    nn.QQLinear: _PRODUCT,
    mla.MultiLinear: _PRODUCT,
    mla.QuantizedMultiLinear: _PRODUCT,
    nn.Embedding: _TABLE,
    nn.QuantizedEmbedding: _TABLE,
    switch_layers.SwitchLinear: _EXPERTS,
    switch_layers.QuantizedSwitchLinear: _EXPERTS,
}
# DoRA reads its base layer's weights itself. By class: the base's name, and the methods that do.
BORROWERS: dict[type, tuple[str, dict[str, Use]]] = {
    dora.DoRALinear: ("linear", _PRODUCT),
    dora.DoRAEmbedding: ("embedding", {"as_linear": Use.WHOLE}),
}


def expert_arguments(x: Any, indices: Any, sorted_indices: bool = False) -> tuple[Any, Any, bool]:
    """Those of a call to a layer of experts, however they were passed."""
    return x, indices, sorted_indices
