"""Taking a head a chunk of tokens at a time, so that only one chunk's logits ever exist."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial

import mlx.core as mx

from sharded_lm.compat.softmax import losses_and_softmax
from sharded_lm.head.twin import Head, Place
from sharded_optim.integration import depends, link_after, paced, tile_tokens_of, with_vjp

# Fewer tokens in a chunk would make the products slow, and more chunks would slow the tracing.
_FEWEST_TOKENS = 96
# A GPU is idle for a moment between two chunks, and takes about as long over fewer tokens. Only a
# frozen head gets so many, since a trained one needs the room for its gradient.
_TOKENS_ON_A_GPU = 256
_MOST_CHUNKS = 32
# With tiles, memory must not grow with the batch, so there are as many chunks as it takes.
_CHUNKS_A_TILE = 4
# A band of a head's gradient is at most this share of all the logits. Each idles the GPU briefly.
_BAND_OF_LOGITS = 1 / 8
_MOST_BANDS = 8
_SKETCHED_CHUNKS = 3
_sketching = ContextVar("sketching", default=False)


@contextlib.contextmanager
def sketched() -> Iterator[None]:
    """For a plan of the memory: only the first few chunks are made, as the rest hold no more."""
    token = _sketching.set(True)
    try:
        yield
    finally:
        _sketching.reset(token)


def joined(parts: Sequence[mx.array], tokens: int) -> mx.array:
    """The chunks' results as one row. Zeros stand for those that a sketch has left out."""
    if missing := tokens - sum(part.shape[1] for part in parts):
        parts = [*parts, mx.zeros((1, missing, *parts[0].shape[2:]), parts[0].dtype)]
    return mx.concatenate(list(parts), axis=1)


class Chunks:
    """Cuts `tokens` in all into chunks. `to_weights` sums the head's gradients so far."""

    def __init__(self, head: Head, tokens: int, models: int = 1) -> None:
        """Where each chunk has the logits of several `models`, it is as many times smaller."""
        self._head = head
        self._weights = {place: mx.stop_gradient(weight) for place, weight in head.weights.items()}
        count = tokens // _FEWEST_TOKENS
        if mx.default_device().type == mx.gpu and not head.multiplied:
            count = math.ceil(tokens / _TOKENS_ON_A_GPU)
        self._size = math.ceil(tokens / max(1, min(_MOST_CHUNKS, count)))
        self._tokens_at_once = tokens
        if tile_tokens := tile_tokens_of(head.model):
            self._size = min(self._size, max(_FEWEST_TOKENS, tile_tokens // _CHUNKS_A_TILE))
            self._tokens_at_once = min(tokens, tile_tokens)
        self._size = math.ceil(self._size / models)
        # A longer sum would lose too many of bfloat16's digits.
        self._sums_in_float32 = tokens > self._size * models * _MOST_CHUNKS
        self.to_weights: dict[Place, mx.array] = {}
        self._latest: list[mx.array] = []

    def cut(self, hidden: mx.array, *columns: mx.array) -> Iterator[list[mx.array]]:
        """Each chunk of these single rows. It waits until the last chunk's logits are freed."""
        flats = [mx.stop_gradient(x) for x in (hidden, *columns)]
        starts = range(0, flats[0].shape[1], self._size)
        for start in starts[:_SKETCHED_CHUNKS] if _sketching.get() else starts:
            first, *rest = (flat[:, start : start + self._size] for flat in flats)
            if self._latest:
                first = _after(first, self._latest)
            yield [first, *rest]

    def value(
        self, function: Callable[[mx.array], mx.array], hidden: mx.array, inputs: mx.array
    ) -> mx.array:
        """`function` of a chunk's logits."""
        value = function(self._head(hidden, inputs, self._weights))
        self._latest = [value]
        return value

    def value_and_gradient(
        self,
        function: Callable[[mx.array], mx.array],
        hidden: mx.array,
        inputs: mx.array,
        cotangent: mx.array,
        share: mx.array | None = None,
    ) -> tuple[mx.array, mx.array]:
        """Also the gradient of `hidden`. The weights' are added up, each times `share`."""
        head = self._head

        def of_primals(hidden: mx.array, *trainable: mx.array) -> mx.array:
            weights = self._weights | dict(zip(head.trainable, trainable))
            return function(head(hidden, inputs, weights, partial(self._watch, hidden, share)))

        primals = [hidden, *(self._weights[place] for place in head.trainable)]
        (value,), (to_hidden, *to_weights) = mx.vjp(of_primals, primals, [cotangent])
        for place, gradient in zip(head.trainable, to_weights):
            gradient = self._as_total(_summable(gradient, share))
            before = self.to_weights.get(place)
            self.to_weights[place] = gradient if before is None else before + gradient
        self._latest = [to_hidden, *self.to_weights.values()]
        return value, to_hidden

    def wait_for(self, array: mx.array, alone: bool = False) -> None:
        """The next chunk waits for this too, or for this `alone`."""
        self._latest = [array] if alone else [array, *self._latest]

    def _watch(
        self, hidden: mx.array, share: mx.array | None, place: Place, x: mx.array, out: mx.array
    ) -> mx.array:
        """Add this product's part into its weight's gradient in place, which MLX would not."""

        def vjp(_: Sequence[mx.array], cotangents: Sequence[mx.array]) -> Sequence[mx.array]:
            left = _summable(cotangents[0].reshape(-1, out_width)).T
            right = _summable(x.reshape(-1, x.shape[-1]), share)
            before = self.to_weights.get(place)
            if before is None:
                self.to_weights[place] = self._as_total(left @ right)
            else:
                self.to_weights[place] = _add_product(before, left, right, self._tokens_at_once)
            return [cotangents[0], mx.zeros((1,), hidden.dtype)]

        out_width = out.shape[-1]
        # With a part of `hidden`, backward comes here even if `x` does not depend on it.
        return with_vjp([out, hidden.reshape(-1)[:1]], [out], vjp)[0]

    def _as_total(self, gradient: mx.array) -> mx.array:
        return gradient.astype(mx.float32) if self._sums_in_float32 else gradient


def cross_entropy(logits: mx.array, targets: mx.array, dtype: mx.Dtype | None = None) -> mx.array:
    """Each token's, computed in `dtype`. Its backward needs one array where MLX's needs three."""

    def vjp(primals: Sequence[mx.array], cotangents: Sequence[mx.array]) -> list[mx.array]:
        logits, targets = primals
        is_target = mx.equal(targets[..., None], mx.arange(logits.shape[-1]))
        weights = cotangents[0][..., None].astype(logits.dtype)
        to_logits = (probabilities - is_target) * weights
        return [to_logits, mx.zeros_like(targets)]

    logits = without_underflow(logits)
    each, probabilities = losses_and_softmax(logits, targets)
    if dtype is not None and dtype != logits.dtype:
        each, _ = losses_and_softmax(logits.astype(dtype), targets)
    return with_vjp([logits, targets], [each.astype(mx.float32)], vjp)[0]


def without_underflow(logits: mx.array) -> mx.array:
    """In float16 the small probabilities, and so their gradients, would underflow."""
    return logits.astype(mx.float32) if logits.dtype == mx.float16 else logits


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
    return depends([array], [paced(link_after(earlier))])[0]


def _summable(array: mx.array, share: mx.array | None = None) -> mx.array:
    array = without_underflow(array)
    return array if share is None else array * share
