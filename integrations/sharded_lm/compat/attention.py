"""Which of mlx-lm's training runs need MLX's unfused gradient of attention."""

import contextlib

from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_optim.integration import fused_attention_fails, unfused_attention


def attention_that_trains(
    model: Module, max_seq_length: int
) -> contextlib.AbstractContextManager[object]:
    """Around a run, or the planner's trace of it. It changes nothing for most models."""
    names = dict(tree_flatten(model.parameters()))
    # The trainer pads every batch to 33 tokens or to this limit, and the last is only a target.
    if fused_attention_fails(names, tokens=max_seq_length - 1):
        return unfused_attention()
    return contextlib.nullcontext()
