"""Attention a chunk of queries at a time, where Metal would hold all its scores for backward.

Metal fuses the gradient only with no mask array and no sinks, and for the usual sizes of heads.
Here each chunk meets only the keys that it can see, and is computed again in backward.

A model's blocks reach this code, so it reads no global that can change.
"""

# Annotations of inner functions would otherwise be globals that this code reads.
from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from sharded_optim.integration import depends, link_after, paced

CHUNK = 256
# A GPU may queue the scores of so many chunks that see the whole row, as a pause leaves it idle.
# A CPU loses nothing by a pause, and with two chunks its peak would depend on its threads' timing.
_CHUNKS_AT_ONCE_ON_A_GPU = 2
_FUSED_HEADS = (64, 72, 80, 96, 128, 192, 256)
# A window travels to attention as text, as "causal" does. An array would be the row squared.
_WINDOW = "window of "


def mask_or_window(
    original: Callable[..., Any],
    h: mx.array,
    cache: Any = None,
    window_size: int | None = None,
    return_array: bool = False,
) -> Any:
    """In the place of `create_attention_mask`, where its result goes only to attention."""
    if cache is None and not return_array and window_size and h.shape[1] > max(window_size, CHUNK):
        return f"{_WINDOW}{window_size}"
    return original(h, cache, window_size, return_array)


def attention(
    original: Callable[..., Any],
    sketch: bool,
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> Any:
    """In the place of `scaled_dot_product_attention`.

    A `sketch` is for a plan of the memory. It has only the last chunks, which are the largest.
    """
    tokens = queries.shape[2]
    is_plain = not isinstance(mask, mx.array) and mask in (None, "causal") and sinks is None
    is_fused = is_plain and queries.shape[-1] == values.shape[-1] in _FUSED_HEADS
    is_usual = cache is not None or is_fused or tokens <= CHUNK or keys.shape[2] != tokens
    if is_usual and not (isinstance(mask, str) and mask.startswith(_WINDOW)):
        return original(queries, keys, values, cache, scale, mask, sinks)
    arrays = {"queries": queries, "keys": keys, "values": values, "sinks": sinks}
    if isinstance(mask, mx.array):
        arrays["mask"], window = mask, None
    else:
        window = tokens if mask == "causal" else mask and int(mask.removeprefix(_WINDOW))
    starts = list(range(0, tokens, CHUNK))[-3 if sketch else 0 :]
    chunks = [_Chunk.at(start, tokens, window) for start in starts]
    return _in_chunks({k: v for k, v in arrays.items() if v is not None}, chunks, scale)


@dataclass(frozen=True)
class _Chunk:
    queries: slice
    keys: slice
    # How many tokens a query sees, itself included. None if that is up to a mask array, or all.
    window: int | None

    @classmethod
    def at(cls, start: int, tokens: int, window: int | None) -> _Chunk:
        stop = min(start + CHUNK, tokens)
        keys = slice(max(0, start - window + 1), stop) if window else slice(0, tokens)
        return cls(slice(start, stop), keys, window)

    def part(self, name: str, array: mx.array) -> tuple[Any, ...]:
        """The index of its part of an argument."""
        if name == "mask" and array.ndim > 1 and array.shape[-2] > 1:
            return (*[slice(None)] * (array.ndim - 2), self.queries)
        if name in ("mask", "sinks"):
            return (slice(None),)
        return slice(None), slice(None), self.queries if name == "queries" else self.keys

    def attend(self, parts: dict[str, mx.array], scale: float) -> mx.array:
        mask = parts.get("mask")
        if self.window:
            rows = mx.arange(self.queries.start, self.queries.stop)[:, None]
            behind = rows - mx.arange(self.keys.start, self.keys.stop)
            mask = (behind >= 0) & (behind < self.window)
        given = parts["queries"], parts["keys"], parts["values"]
        return mx.fast.scaled_dot_product_attention(
            *given, scale=scale, mask=mask, sinks=parts.get("sinks")
        )


def _pauses(chunks: Sequence[_Chunk], tokens: int) -> set[int]:
    """The first queries of the chunks that wait until all earlier scores are freed."""
    at_once = _CHUNKS_AT_ONCE_ON_A_GPU if mx.default_device() == mx.gpu else 1
    pauses, queued = set(), 0
    for chunk in reversed(chunks):  # So that the largest have the same company in any row.
        keys = chunk.keys.stop - chunk.keys.start
        if queued + keys > at_once * tokens:
            pauses.add(chunk.queries.stop)
            queued = 0
        queued += keys
    return pauses


def _in_chunks(arrays: dict[str, mx.array], chunks: Sequence[_Chunk], scale: float) -> Any:
    """Left alone, MLX would begin all the chunks at once. So each waits for the one before it."""
    names = list(arrays)
    pauses = _pauses(chunks, arrays["keys"].shape[2])

    def parts_of(chunk: _Chunk, given: Sequence[mx.array], after: Sequence[mx.array]) -> Any:
        if chunk.queries.start in pauses:
            after = [paced(link_after(after))]
        return depends([a[chunk.part(name, a)] for name, a in zip(names, given)], after)

    def forward(*given: mx.array) -> mx.array:
        queries, _, values, *_ = given
        outs = [mx.zeros((*queries.shape[:2], chunks[0].queries.start, values.shape[-1]))]
        for chunk in chunks:
            outs.append(chunk.attend(dict(zip(names, parts_of(chunk, given, outs[-1:]))), scale))
        return mx.concatenate([out.astype(outs[-1].dtype) for out in outs], axis=2)

    def backward(given: Sequence[mx.array], cotangent: mx.array, _: Any) -> Any:
        live = [i for i, array in enumerate(given) if mx.issubdtype(array.dtype, mx.floating)]
        # A key's gradient is a sum over many chunks, which half precision would round.
        totals = {i: mx.zeros(given[i].shape, mx.float32 if i else given[i].dtype) for i in live}
        latest = [cotangent]
        for chunk in chunks:

            def attend(*parts: mx.array, chunk: _Chunk = chunk) -> mx.array:
                fixed = (p if i in live else mx.stop_gradient(p) for i, p in enumerate(parts))
                return chunk.attend(dict(zip(names, fixed)), scale)

            own = [cotangent[:, :, chunk.queries]]
            _, gradients = mx.vjp(attend, parts_of(chunk, given, latest), own)
            for i in live:
                place = totals[i].at[chunk.part(names[i], given[i])]
                totals[i] = place.add(gradients[i].astype(totals[i].dtype))
            latest = list(totals.values())
        return tuple(
            totals[i].astype(array.dtype) if i in totals else mx.zeros_like(array)
            for i, array in enumerate(given)
        )

    function: Any = mx.custom_function(forward)
    function.vjp(backward)
    return function(*arrays.values())
