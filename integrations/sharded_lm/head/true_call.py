"""The model's true call, on its own modules, with only the backbone's output given."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.twin import Head, Place
from sharded_optim.integration import plain_class, uninterrupted


@contextlib.contextmanager
def _of_class(module: Module, kind: type) -> Iterator[None]:
    usual = type(module)
    try:
        object.__setattr__(module, "__class__", kind)
        yield
    finally:
        object.__setattr__(module, "__class__", usual)


@contextlib.contextmanager
def _holding(module: Module, key: str, weight: mx.array) -> Iterator[None]:
    usual = dict.__getitem__(module, key)
    try:
        dict.__setitem__(module, key, weight)
        yield
    finally:
        dict.__setitem__(module, key, usual)


def true_logits(head: Head, hidden: mx.array, inputs: mx.array) -> Any:
    base, given = type(head.backbone), [hidden]
    kind = type(base.__name__, (base,), {"__call__": lambda *_, **__: copy.copy(given[0])})
    try:
        with _of_class(head.backbone, kind):
            return head.model(inputs)
    finally:
        given.clear()  # A class lasts until the garbage collector runs.


def true_logits_with(
    head: Head, hidden: mx.array, inputs: mx.array, weights: Mapping[Place, mx.array]
) -> Any:
    """With other weights too. No proxy is in place meanwhile, so nothing is gathered."""
    with uninterrupted("a check of the loss"), contextlib.ExitStack() as stack:
        modules = {id(module): module for module in Module.modules(head.model)}
        for module in modules.values():
            stack.enter_context(_of_class(module, plain_class(module)))
        for (owner, key), weight in weights.items():
            stack.enter_context(_holding(modules[owner], key, copy.copy(weight)))
        return true_logits(head, hidden, inputs)
