"""What mlx-lm's attention needs in order to train: MLX's unfused gradient, and chunks."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_lm.compat import chunked_attention
from sharded_lm.compat.standing_in import standing_in
from sharded_optim.integration import fused_attention_fails, plain_class, unfused_attention

_MODELS = "mlx_lm.models."
# The files in which a window's mask goes to `scaled_dot_product_attention` and nowhere else.
WINDOWED = {"afmoe", "cohere2", "exaone4", "exaone_moe", "gemma3_text", "gemma4_text", "gpt_oss"}
WINDOWED |= {"laguna", "llama", "mellum", "mimo_v2_flash", "olmo3", "plamo3", "step3p5"}


@contextlib.contextmanager
def attention_that_trains(
    model: Module, max_seq_length: int, sharded: bool, sketch: bool = False
) -> Iterator[None]:
    """Around a run, or the planner's trace of it. A run that is not `sharded` gets no chunks."""
    names = list(dict(tree_flatten(model.parameters())))
    files = {kind.__module__ for module in model.modules() for kind in plain_class(module).__mro__}
    with contextlib.ExitStack() as held:
        # The trainer pads every batch to 33 tokens or to this limit, and the last is only a target.
        if fused_attention_fails(names, tokens=max_seq_length - 1):
            held.enter_context(unfused_attention())
        for name in sorted(files) if sharded else ():
            file = sys.modules.get(name)
            if file and name.startswith(_MODELS) and hasattr(file, "scaled_dot_product_attention"):
                held.enter_context(
                    standing_in(file, "scaled_dot_product_attention", partial(_attention, sketch))
                )
                if name.removeprefix(_MODELS) in WINDOWED:
                    held.enter_context(standing_in(file, "create_attention_mask", _mask))
        yield


def _attention(sketch: bool, original: Any) -> object:
    return partial(chunked_attention.attention, original, sketch)


def _mask(original: Any) -> object:
    return partial(chunked_attention.mask_or_window, original)
