"""`sharded_lm.loss`: the mean cross-entropy of a batch's targets, a chunk of tokens at a time.

Each chunk's gradients are made in the forward pass, while its logits are there. So nothing is
computed twice.
"""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx.nn import Module

from sharded_lm.head.chunks import Chunks, cross_entropy
from sharded_lm.head.split import Splitter
from sharded_lm.head.twin import Head
from sharded_optim.integration import as_call_of, side_by_side, tracing, with_vjp


class Batch:
    """Padded rows of tokens. Each target's cross-entropy, times `share`, adds to the loss."""

    def __init__(self, tokens: mx.array, is_target: mx.array, share: mx.array) -> None:
        self.inputs, self.targets = tokens[:, :-1], tokens[:, 1:]
        self.mask, self.share = is_target[:, 1:], share

    def plain_loss(self, logits: mx.array) -> mx.array:
        each: mx.array = nn.losses.cross_entropy(logits, self.targets) * self.mask
        return each.astype(mx.float32).sum() * self.share


def loss(model: Module, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
    """The mean cross-entropy of the targets of one of mlx-lm's batches, and their number.

    Unlike `default_loss`, it does not take the padding after a row for a target, and it never holds
    all the logits. For a model where it cannot prove that this gives the same result, it warns once
    and holds them. A batch with no target has the loss 0, not NaN.
    """
    positions = mx.arange(batch.shape[1])
    is_target = (positions >= mx.maximum(lengths[:, :1], 1)) & (positions < lengths[:, 1:])
    count = is_target.sum()
    return total_loss(model, [Batch(batch, is_target, 1 / mx.maximum(count, 1))]), count


def loss_of_pass(
    model: Module, batches: Sequence[tuple[mx.array, mx.array]], share: mx.array
) -> tuple[mx.array, mx.array]:
    """As the trainer's `loss`, for micro-batches of tokens and whether each is a target."""
    count = mx.stack([is_target.sum() for _, is_target in batches]).sum()
    return total_loss(model, [Batch(*batch, share) for batch in batches]), count


def total_loss(model: Module, batches: Sequence[Batch]) -> mx.array:
    """Several batches go through each unit together, which needs tiles."""
    split = Splitter(model)

    def plain(all_logits: Sequence[mx.array]) -> mx.array:
        each = [batch.plain_loss(logits) for batch, logits in zip(batches, all_logits)]
        return sum(each[1:], each[0])

    def run() -> mx.array:
        found = side_by_side(model, [partial(split, batch.inputs) for batch in batches])
        heads = [head for head in found if isinstance(head, Head)]
        if len(heads) < len(found):
            return plain([one.logits if isinstance(one, Head) else one for one in found])
        if not tracing():
            return _values(heads, batches)
        return _with_gradients(heads, batches, model.training)

    if not split.possible:
        return plain([model(batch.inputs) for batch in batches])
    result: mx.array = as_call_of(model, run)
    return result


def _total(targets: mx.array, mask: mx.array, logits: mx.array) -> mx.array:
    return (cross_entropy(logits, targets) * mask).sum()


def _values(heads: Sequence[Head], batches: Sequence[Batch]) -> mx.array:
    chunks, each = Chunks(heads[0], sum(batch.inputs.size for batch in batches)), []
    for head, batch in zip(heads, batches):
        total = mx.array(0.0)
        for hidden, inputs, *rest in chunks.cut(head.hidden, *_columns(batch)):
            total = total + chunks.value(partial(_total, *rest), hidden, inputs)
        each.append(total * batch.share)
    return sum(each[1:], each[0])


def _with_gradients(heads: Sequence[Head], batches: Sequence[Batch], training: bool) -> mx.array:
    """The heads differ only in their hidden states, so the first one's weights serve them all."""
    chunks = Chunks(heads[0], sum(batch.inputs.size for batch in batches))
    # A float16 model's loss scale arrives only in backward. Until then its gradients are those of
    # the sum, which do not underflow as the mean's would.
    defers = heads[0].logits.dtype == mx.float16
    each, to_hiddens = [], []
    for head, batch in zip(heads, batches):
        cotangent, share = (mx.array(1.0), batch.share) if defers else (batch.share, None)
        total, parts = mx.array(0.0), []
        for hidden, inputs, *rest in chunks.cut(head.hidden, *_columns(batch)):
            function = partial(_total, *rest)
            value, part = chunks.value_and_gradient(function, hidden, inputs, cotangent, share)
            total = total + value
            parts.append(part)
            # A compiled validation must not compute gradients for the sake of their order.
            chunks.wait_for(total, alone=not training)
        each.append(total * batch.share)
        to_hiddens.append(mx.concatenate(parts, axis=1).reshape(head.hidden.shape))

    gradients = [*to_hiddens, *chunks.to_weights.values()]
    deferred = [batch.share if defers else mx.array(1.0) for batch in batches]
    deferred += [mx.array(1.0)] * len(chunks.to_weights)

    def vjp(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> list[mx.array]:
        factors = (cotangents[0] * share for share in deferred)
        return [(g * f).astype(p.dtype) for p, g, f in zip(primals, gradients, factors)]

    weights = [heads[0].weights[place] for place in chunks.to_weights]
    primals = [*(head.hidden for head in heads), *weights]
    return with_vjp(primals, [sum(each[1:], each[0])], vjp)[0]


def _columns(batch: Batch) -> list[mx.array]:
    return [batch.inputs, batch.targets, batch.mask]
