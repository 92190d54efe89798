"""`sharded_lm.loss`: mlx-lm's `default_loss`, a chunk of tokens at a time.

Each chunk's gradients are made in the forward pass, while its logits are there. So nothing is
computed twice, and only one chunk's logits exist at any time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx.nn import Module

from sharded_lm.head.proof import why_inseparable
from sharded_lm.head.true_call import true_logits
from sharded_lm.head.twin import Head, Place, backbone_of
from sharded_lm.head.verdicts import HeadCode, tell, verdict
from sharded_optim.integration import as_call_of, depends, paced, tracing, with_vjp

# Fewer tokens in a chunk would make the products slow, and more chunks would slow the tracing.
_FEWEST_TOKENS = 96
_MOST_CHUNKS = 32
# A band of a head's gradient is at most this share of all the logits. Each idles the GPU briefly.
_BAND_OF_LOGITS = 1 / 8
_MOST_BANDS = 8


def loss(model: Module, batch: mx.array, lengths: mx.array) -> tuple[mx.array, mx.array]:
    """The mean cross-entropy of the batch's targets, and their number, as `default_loss` gives.

    It never holds all the logits. For a model where it cannot prove that this gives the same
    result, it warns once and holds them. A batch with no target has the loss 0, not NaN.
    """
    return loss_by(why_inseparable, model, batch, lengths)


def loss_by(
    prove: Callable[[Head], str], model: Module, batch: mx.array, lengths: mx.array
) -> tuple[mx.array, mx.array]:
    """`loss`, where `prove` says why a head cannot run in chunks, or nothing if it can."""
    backbone = backbone_of(model)
    inputs, targets = batch[:, :-1], batch[:, 1:]
    positions = mx.arange(1, targets.shape[1] + 1)
    mask = (positions >= lengths[:, :1]) & (positions <= lengths[:, 1:])
    count = mask.sum()
    divisor = mx.maximum(count, 1)

    def plain(logits: mx.array) -> mx.array:
        each: mx.array = nn.losses.cross_entropy(logits, targets) * mask
        return each.astype(mx.float32).sum() / divisor

    if backbone is None:
        tell(model, "its blocks are not in a module of their own")
        return plain(model(inputs)), count
    code = HeadCode(model, backbone)
    if unknown := code.surroundings.unknown:
        tell(model, f"its head reads `{unknown}`, which may change or hold weights unseen")
        return plain(model(inputs)), count

    # Every call takes the same way, whatever is known already. Ranks trace at different times,
    # and must gather the same units.
    def run() -> mx.array:
        head = Head(model, backbone, inputs)
        if head.obstacle:
            tell(model, head.obstacle)
            return plain(head.logits)
        if reason := verdict(model, head, code, prove):
            tell(model, reason)
            return plain(true_logits(head, head.hidden, inputs))
        return _in_chunks(head, [inputs, targets, mask], divisor, model.training and tracing())

    return as_call_of(model, run), count


def _total(logits: mx.array, targets: mx.array, mask: mx.array) -> mx.array:
    """The summed cross-entropy, with a backward that needs one array where MLX's needs three."""

    def vjp(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> list[mx.array]:
        logits, targets, mask = primals
        is_target = mx.equal(targets[..., None], mx.arange(logits.shape[-1]))
        weights = (mask * cotangents[0])[..., None].astype(logits.dtype)
        to_logits = (mx.softmax(logits, axis=-1, precise=True) - is_target) * weights
        return [to_logits, mx.zeros_like(targets), mx.zeros_like(mask)]

    # In float16 the small probabilities, and so their gradients, would underflow.
    logits = logits.astype(mx.float32) if logits.dtype == mx.float16 else logits
    each = nn.losses.cross_entropy(logits, targets) * mask
    return with_vjp([logits, targets, mask], [each.astype(mx.float32).sum()], vjp)[0]


class _Chunks:
    """Running sums over the chunks that were added so far.

    `total` is the loss. Inside a transform, such as `mx.grad`, `to_hidden` also lists each chunk's
    gradient and `to_weights` sums the head's, both times `factor`.
    """

    def __init__(self, head: Head, factor: mx.array, tokens: int) -> None:
        self._head = head
        self._factor = factor
        self._tokens = tokens
        self._weights = {place: mx.stop_gradient(weight) for place, weight in head.weights.items()}
        self.total = mx.array(0.0)
        self.to_hidden: list[mx.array] = []
        self.to_weights: dict[Place, mx.array] = {}

    def add(self, hidden: mx.array, inputs: mx.array, targets: mx.array, mask: mx.array) -> None:
        head = self._head

        def total(hidden: mx.array, *trainable: mx.array) -> mx.array:
            weights = self._weights | dict(zip(head.trainable, trainable))
            logits = head(hidden, inputs, weights, partial(self._watch, hidden))
            return _total(logits, targets, mask)

        primals = [hidden, *(self._weights[place] for place in head.trainable)]
        if not tracing():
            self.total = self.total + total(*primals)
            return
        (part,), (to_hidden, *to_weights) = mx.vjp(total, primals, [self._factor])
        self.total = self.total + part
        self.to_hidden.append(to_hidden)
        for place, gradient in zip(head.trainable, map(_summable, to_weights)):
            before = self.to_weights.get(place)
            self.to_weights[place] = gradient if before is None else before + gradient

    def _watch(self, hidden: mx.array, place: Place, x: mx.array, out: mx.array) -> mx.array:
        """Add this product's share into its weight's gradient in place, which MLX would not."""

        def vjp(_: Sequence[mx.array], cotangents: Sequence[mx.array]) -> Sequence[mx.array]:
            left, right = (_summable(a.reshape(-1, a.shape[-1])) for a in (cotangents[0], x))
            before = self.to_weights.get(place)
            if before is None:
                self.to_weights[place] = left.T @ right
            else:
                self.to_weights[place] = _add_product(before, left.T, right, self._tokens)
            return [cotangents[0], mx.zeros((1,), hidden.dtype)]

        # With a part of `hidden`, backward comes here even if `x` does not depend on it.
        return with_vjp([out, hidden.reshape(-1)[:1]], [out], vjp)[0]


def _add_product(total: mx.array, left: mx.array, right: mx.array, tokens: int) -> mx.array:
    """`total + left @ right`, with no second copy of a `total` that is large beside the logits.

    The CPU's `addmm` writes over `total`, and Metal's does not. So a GPU adds the product in bands
    of rows, each freed before the next is made.
    """
    rows, width = total.shape
    bands = min(_MOST_BANDS, math.ceil(width / tokens / _BAND_OF_LOGITS))
    if bands == 1 or mx.default_device() == mx.cpu:
        return mx.addmm(total, left, right)
    height = math.ceil(rows / bands)
    for start in range(0, rows, height):
        band = slice(start, start + height)
        if start:
            right = _after(right, [total])
        total = total.at[band].add(left[band] @ right)
    return total


def _after(array: mx.array, earlier: Sequence[mx.array]) -> mx.array:
    """`array`, once `earlier` are computed and what they were made from is freed."""
    (link,) = depends([mx.array(0)], earlier)
    return depends([array], [paced(link)])[0]


def _summable(array: mx.array) -> mx.array:
    return array.astype(mx.float32) if array.dtype == mx.float16 else array


def _in_chunks(head: Head, columns: list[mx.array], count: mx.array, training: bool) -> mx.array:
    """`columns` are the inputs, the targets and the mask."""
    flats = [mx.stop_gradient(x).reshape(1, -1, *x.shape[2:]) for x in (head.hidden, *columns)]
    tokens = flats[0].shape[1]
    chunks = max(1, min(_MOST_CHUNKS, tokens // _FEWEST_TOKENS))
    size = math.ceil(tokens / chunks)
    # A float16 model's loss scale arrives only in backward. Until then its gradients are those of
    # the sum, which do not underflow as the mean's would.
    if head.logits.dtype == mx.float16:
        forward_factor = mx.array(1.0)
        backward_factor = 1 / count
    else:
        forward_factor = 1 / count
        backward_factor = mx.array(1.0)
    sums = _Chunks(head, forward_factor, tokens)
    for start in range(0, tokens, size):
        hidden, *rest = (flat[:, start : start + size] for flat in flats)
        if start:  # Each chunk waits until the last one's logits have been used and freed.
            gradients = [*sums.to_hidden[-1:], *sums.to_weights.values()] if training else []
            hidden = _after(hidden, [sums.total, *gradients])
        sums.add(hidden, *rest)
    if not tracing():
        return sums.total / count
    primals = [head.hidden, *(head.weights[place] for place in sums.to_weights)]
    to_hidden = mx.concatenate(sums.to_hidden, axis=1).reshape(head.hidden.shape)
    gradients = [to_hidden, *sums.to_weights.values()]

    def vjp(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> list[mx.array]:
        factor = cotangents[0] * backward_factor
        return [(g * factor).astype(p.dtype) for p, g in zip(primals, gradients)]

    return with_vjp(primals, [sums.total / count], vjp)[0]
