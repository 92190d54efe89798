"""`sharded_lm.loss`: the mean cross-entropy of a batch's targets, a chunk of tokens at a time.

Each chunk's gradients are made in the forward pass, while its logits are there. So nothing is
computed twice.
"""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.batch import MicroBatch, through_together
from sharded_lm.head.chunks import Chunks, cross_entropy, joined
from sharded_lm.head.split import Splitter
from sharded_lm.head.twin import Head
from sharded_optim.integration import as_call_of, tracing, with_vjp


def loss(model: Module, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
    """The mean cross-entropy of the targets of one of mlx-lm's batches, and their number.

    Unlike `default_loss`, it does not take the padding after a row for a target, and it never holds
    all the logits. For a model where it cannot prove that this gives the same result, it warns once
    and holds them. A batch with no target has the loss 0, not NaN.
    """
    positions = mx.arange(batch.shape[1])
    is_target = (positions >= mx.maximum(lengths[:, :1], 1)) & (positions < lengths[:, 1:])
    count = is_target.sum()
    return total_loss(model, [MicroBatch.of(batch, is_target)], 1 / mx.maximum(count, 1)), count


def total_loss(model: Module, batches: Sequence[MicroBatch], share: mx.array) -> mx.array:
    """The sum of the targets' cross-entropies, times `share`."""
    split = Splitter(model)

    def plain(all_logits: Sequence[mx.array]) -> mx.array:
        each = [_plain_total(batch, logits) for batch, logits in zip(batches, all_logits)]
        return sum(each[1:], each[0]) * share

    def run() -> mx.array:
        found = through_together(model, batches, split)
        heads = [head for head in found if isinstance(head, Head)]
        if len(heads) < len(found):
            return plain([one.logits if isinstance(one, Head) else one for one in found])
        hiddens = [batch.at_targets(head.hidden) for head, batch in zip(heads, batches)]
        # The heads differ only in their hidden states, so the first one's weights serve them all.
        if not tracing():
            return _values(heads[0], hiddens, batches) * share
        return _with_gradients(heads[0], hiddens, batches, share, model.training)

    if not split.possible:
        return plain([batch.through(model) for batch in batches])
    result: mx.array = as_call_of(model, run)
    return result


def _plain_total(batch: MicroBatch, logits: mx.array) -> mx.array:
    return _total(batch.targets, batch.weights, batch.at_targets(logits)[0])


def _total(targets: mx.array, weights: mx.array, logits: mx.array) -> mx.array:
    return (cross_entropy(logits, targets) * weights).sum()


def _values(head: Head, hiddens: Sequence[mx.array], batches: Sequence[MicroBatch]) -> mx.array:
    chunks, total = Chunks(head, sum(batch.targets.size for batch in batches)), mx.array(0.0)
    for whole, batch in zip(hiddens, batches):
        for hidden, inputs, *rest in chunks.cut(whole, *_columns(batch)):
            total = total + chunks.value(partial(_total, *rest), hidden, inputs)
    return total


def _with_gradients(
    head: Head,
    hiddens: Sequence[mx.array],
    batches: Sequence[MicroBatch],
    share: mx.array,
    training: bool,
) -> mx.array:
    chunks = Chunks(head, sum(batch.targets.size for batch in batches))
    # A float16 model's loss scale arrives only in backward. Until then its gradients are those of
    # the sum, which do not underflow as the mean's would.
    defers = head.logits.dtype == mx.float16
    cotangent, of_weights = (mx.array(1.0), share) if defers else (share, None)
    total, to_hiddens = mx.array(0.0), []
    for whole, batch in zip(hiddens, batches):
        parts = []
        for hidden, inputs, *rest in chunks.cut(whole, *_columns(batch)):
            function = partial(_total, *rest)
            value, part = chunks.value_and_gradient(function, hidden, inputs, cotangent, of_weights)
            total = total + value
            parts.append(part)
            # A compiled validation must not compute gradients for the sake of their order.
            chunks.wait_for(total, alone=not training)
        to_hiddens.append(joined(parts, whole.shape[1]))

    gradients = [*to_hiddens, *chunks.to_weights.values()]
    deferred = [share if defers else mx.array(1.0)] * len(batches)
    deferred += [mx.array(1.0)] * len(chunks.to_weights)

    def vjp(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> list[mx.array]:
        factors = (cotangents[0] * own for own in deferred)
        return [(g * f).astype(p.dtype) for p, g, f in zip(primals, gradients, factors)]

    weights = [head.weights[place] for place in chunks.to_weights]
    return with_vjp([*hiddens, *weights], [total * share], vjp)[0]


def _columns(batch: MicroBatch) -> list[mx.array]:
    return [batch.at_targets(batch.inputs), batch.targets[None], batch.weights[None]]
