"""Putting a function of ours around the calls of some modules, for a while."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from mlx.nn import Module

# From the module's usual call, the module, and the call's arguments: its result.
Wrapper = Callable[..., Any]


def wrapped_class(kind: Any, wrapper: Wrapper) -> type:
    """A subclass that still counts as the module's own class, as a proxy does."""

    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(kind.__call__, module), module, *args, **kwargs)

    members = {"__call__": call, "_proxy_of": getattr(kind, "_proxy_of", (kind, None))}
    return type(kind.__name__, (kind,), members | {"_wrapper": staticmethod(wrapper)})


@contextlib.contextmanager
def wrapping(modules: Iterable[Module], wrapper: Wrapper) -> Iterator[None]:
    """Other modules of their classes are left as they are."""
    classes: dict[type, type] = {}
    with contextlib.ExitStack() as undo:
        for module in {id(module): module for module in modules}.values():
            kind = type(module)
            if kind not in classes:
                classes[kind] = wrapped_class(kind, wrapper)
            object.__setattr__(module, "__class__", classes[kind])
            undo.callback(object.__setattr__, module, "__class__", kind)
        yield
