"""Whether a model whose head stays frozen can learn the special tokens that its rows have.

Tokens that pretraining never saw, as a base model's stop token for chats may be, all end up with
the same row in the head. No change to the blocks can then make one more likely than the others.
"""

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_lm.compat.vocabulary import head_path, rows_of
from sharded_lm.inputs.errors import InputError, quote
from sharded_lm.inputs.trainable import is_quantized
from sharded_lm.rows.sequence import Row

# Unused tokens lie among the added ones, or at the end of the table.
_LAST_ROWS, _USUAL_ROWS, _MOST_ADDED = 256, 64, 2048
# Two rows count as the same within this share of the distance to a usual row.
_SAME = 0.02


def check_learnable(
    model: Module, plain: Callable[[], Module], tokenizer: Any, rows: Iterable[Row]
) -> None:
    """`model` is set up for training. `plain` loads another copy lazily, whose head is read."""
    added = sorted({*tokenizer.eos_token_ids, *tokenizer.get_added_vocab().values()})
    wanted: set[int] = set()
    for sequence in (sequence for row in rows for sequence in row.sequences):
        targets = sequence.tokens[sequence.is_target]
        wanted.update(targets[np.isin(targets, added)].tolist())
    path = head_path(model)
    trained = dict(tree_flatten(Module.trainable_parameters(model)))
    # An adapter holds the layer that it wraps.
    layer = path.removesuffix(".linear").removesuffix(".embedding") if path else ""
    if not wanted or not path or any(name.startswith(f"{layer}.") for name in trained):
        return

    head = dict(Module.named_modules(plain()))[path]
    size = head["weight"].shape[0]
    usual = np.linspace(0, size // 2, _USUAL_ROWS, dtype=int).tolist()
    rivals = {*added[-_MOST_ADDED:], *range(size - _LAST_ROWS, size), *wanted}
    others = sorted(token for token in rivals if 0 <= token < size)
    with mx.stream(mx.cpu):  # A GPU would have to wait for the disk.
        table = np.array(rows_of(head, mx.array(usual + others)).astype(mx.float32))
    for token in sorted(wanted):
        distances = np.linalg.norm(table - table[_USUAL_ROWS + others.index(token)], axis=1)
        near = _SAME * np.median(distances[:_USUAL_ROWS])
        if (alike := int((distances[_USUAL_ROWS:] < near).sum()) - 1) > 0:
            fix = f"add --trainable {path}"
            if is_quantized(head):
                fix = f"add {path} to lora_parameters.keys, as --trainable needs plain weights"
            raise InputError(
                f"the model never learnt the token {quote(tokenizer.decode([token]))}: its head "
                f"cannot tell it from {alike} or more others, and this run does not train the "
                f"head; {fix}, or start from the model's instruction-tuned version"
            )
