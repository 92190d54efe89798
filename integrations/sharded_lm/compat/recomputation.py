"""Computing each block again in backward, with the random numbers that its forward drew.

mlx-lm's own `grad_checkpoint` draws new ones, so with dropout its gradient is not the loss's.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.nn.utils import checkpoint

from sharded_optim.integration import drawing_from, plain_class, random_key


@contextlib.contextmanager
def recomputing(model: Any) -> Iterator[None]:
    """Only this model's blocks, and only meanwhile."""
    by_class: dict[type, list[Module]] = {}
    for block in filter(len, model.layers):  # One that holds nothing computes nothing.
        by_class.setdefault(type(block), []).append(block)
    with contextlib.ExitStack() as undo:
        for kind, blocks in by_class.items():
            call = _recomputed(kind.__call__)
            if kind is plain_class(blocks[0]):  # Other models may have blocks of this class too.
                own = type(kind.__name__, (kind,), {"__call__": call})
                for block in blocks:
                    object.__setattr__(block, "__class__", own)
                    undo.callback(object.__setattr__, block, "__class__", kind)
            else:
                undo.callback(setattr, kind, "__call__", kind.__call__)
                setattr(kind, "__call__", call)  # noqa: B010
        yield


def _recomputed(call: Callable[..., Any]) -> Callable[..., Any]:
    def method(block: Module, *args: Any, **kwargs: Any) -> Any:
        keys: list[mx.array] = []

        def with_the_same_draws(*args: Any, **kwargs: Any) -> Any:
            if keys:
                with drawing_from(keys[0]):
                    return call(block, *args, **kwargs)
            keys.append(copy.copy(random_key()))
            return call(block, *args, **kwargs)

        return checkpoint(block, with_the_same_draws)(*args, **kwargs)

    vars(method)["recomputes"] = call  # Tiles then take this wrapper's place.
    return method
