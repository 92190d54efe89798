"""How much memory mlx-lm's KV caches hold, and how they grow."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

# A cache grows by this many tokens at a time.
_STEP = 256


def arrays_of(cache: Any) -> list[mx.array]:
    """The arrays themselves, where `state` may give only the part that is filled."""
    return [part for part in _parts(cache, set()) if isinstance(part, mx.array)]


def bytes_of(cache: Any) -> int:
    return sum(array.nbytes for array in arrays_of(cache))


def bytes_after(cache: Any, tokens: int) -> int:
    """What it will hold after so many more tokens. Recurrent layers keep no keys, and stay."""
    total = bytes_of(cache)
    for part in _parts(cache, set()):
        if hasattr(part, "offset") and (keys := arrays_of(getattr(part, "keys", None))):
            slots = keys[0].shape[-2]
            needed = int(part.offset) + tokens
            if needed > slots:
                later = min(needed + _STEP, getattr(part, "max_size", None) or needed + _STEP)
                total += bytes_of(part) * max(0, later - slots) // slots
    return total


def _parts(item: Any, seen: set[int]) -> Iterator[Any]:
    if id(item) in seen:
        return
    seen.add(id(item))
    yield item
    if isinstance(item, dict):
        children = list(item.values())
    elif isinstance(item, list | tuple):
        children = list(item)
    elif callable(item):
        children = []
    else:
        children = list(getattr(item, "__dict__", {}).values())
    for child in children:
        yield from _parts(child, seen)
