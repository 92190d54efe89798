"""Computing each block again in backward, with the random numbers that its forward drew.

mlx-lm's own `grad_checkpoint` draws new ones, so with dropout its gradient is not the loss's.
"""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.nn.utils import checkpoint

from sharded_optim.integration import distinct_now, drawing_from, only_distinct, random_key


@contextlib.contextmanager
def recomputing(model: Any, kept: Collection[int] = ()) -> Iterator[None]:
    """Only this model's blocks, and only meanwhile.

    Those whose ids are in `kept` at the time of a call keep their activations instead.
    """
    by_class: dict[type, list[Module]] = {}
    for block in filter(len, model.layers):  # One that holds nothing computes nothing.
        by_class.setdefault(type(block), []).append(block)
    with contextlib.ExitStack() as undo:
        for kind, blocks in by_class.items():
            call = _recomputed(kind.__call__, kept)
            if not hasattr(kind, "_proxy_of"):  # Other models may have blocks of this class too.
                own = type(kind.__name__, (kind,), {"__call__": call, "_proxy_of": (kind, None)})
                for block in blocks:
                    object.__setattr__(block, "__class__", own)
                    undo.callback(object.__setattr__, block, "__class__", kind)
            else:
                undo.callback(setattr, kind, "__call__", kind.__call__)
                setattr(kind, "__call__", call)  # noqa: B010
        yield


def _recomputed(call: Callable[..., Any], kept: Collection[int]) -> Callable[..., Any]:
    def method(block: Module, *args: Any, **kwargs: Any) -> Any:
        if id(block) in kept or not _is_plain((*args, *kwargs.values())):
            return call(block, *args, **kwargs)
        keys: list[mx.array] = []
        distinct = distinct_now()

        def as_in_forward(*args: Any, **kwargs: Any) -> Any:
            keys.append(copy.copy(random_key()))
            with drawing_from(keys[0] if len(keys) > 1 else None), only_distinct(distinct):
                return call(block, *args, **kwargs)

        return checkpoint(block, as_in_forward)(*args, **kwargs)

    vars(method)["recomputes"] = call  # Tiles then take this wrapper's place.
    return method


def _is_plain(value: Any) -> bool:
    """What a block leaves in a cache or a list, for a later block, would lose its gradient."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, mx.array | str | int | float | None)
