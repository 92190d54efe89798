"""Softmax over a vocabulary, to float32's precision on the CPU too.

MLX's CPU kernels add a row's terms one after another, so the many small ones after the largest are
rounded away. Over 49,000 logits the probabilities then sum to 1.0001, and a trained model's
gradients are off by a thousandth. A GPU adds in a tree, and 16-bit logits are coarser than that.
"""

import mlx.core as mx
import mlx.nn as nn

_TERMS_AT_ONCE = 128


def logsumexp(logits: mx.array) -> mx.array:
    """Over the last axis, which is kept. Its own gradient is NaN if many logits are -inf."""
    if not _loses_terms(logits):
        return mx.logsumexp(logits, axis=-1, keepdims=True)
    if missing := -logits.shape[-1] % _TERMS_AT_ONCE:
        logits = mx.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(0, missing)], "constant", -mx.inf)
    groups = mx.unflatten(logits, -1, (-1, _TERMS_AT_ONCE))
    return mx.logsumexp(mx.logsumexp(groups, axis=-1), axis=-1, keepdims=True)


def softmax(logits: mx.array) -> mx.array:
    if not _loses_terms(logits):
        return mx.softmax(logits, axis=-1, precise=True)
    return mx.exp(logits - logsumexp(logits))


def losses_and_softmax(logits: mx.array, targets: mx.array) -> tuple[mx.array, mx.array]:
    """Each token's cross-entropy, and the probabilities. Both are lazy, and may share sums."""
    if not _loses_terms(logits):
        return nn.losses.cross_entropy(logits, targets), softmax(logits)
    total = logsumexp(logits)
    each = total - mx.take_along_axis(logits, targets[..., None], axis=-1)
    return each.squeeze(-1), mx.exp(logits - total)


def _loses_terms(logits: mx.array) -> bool:
    is_long = logits.shape[-1] > _TERMS_AT_ONCE
    return is_long and logits.dtype == mx.float32 and mx.default_device().type == mx.cpu
