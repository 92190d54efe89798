"""Tracking which of the model's modules are being called."""

import contextlib
from collections.abc import Iterator

import mlx.core as mx
from mlx.nn import Module

from ..compat.arrays import is_float
from ..compat.transforms import Arrays
from .modules import ModuleMap


class Calls:
    """The calls that are under way, outermost first. Between the model's calls there are none."""

    def __init__(self, modules: ModuleMap) -> None:
        self._modules = modules
        self.stack: list[Module] = []
        # What the latest call was given. The next gather need not start before it is computed.
        self.latest_input: mx.array | None = None
        # Counts whatever a layer's replay could not repeat: calls of other modules, reads of their
        # weights, and assignments. A layer during which it has not moved did none of those.
        self.events = 0

    @property
    def under_way(self) -> bool:
        return bool(self.stack)

    @property
    def in_root(self) -> bool:
        """Whether the outermost call is the model's own."""
        return self.under_way and self.stack[0] is self._modules.model

    def in_unit(self, unit: str) -> bool:
        return any(self._modules.unit_of(module) == unit for module in self.stack)

    @contextlib.contextmanager
    def calling(self, module: Module, arrays: Arrays) -> Iterator[None]:
        self.events += 1
        if arrays:
            self.latest_input = next(filter(is_float, arrays), arrays[0])
        stack = self.stack  # In a fold, each micro-batch has one of its own.
        stack.append(module)
        try:
            yield
        finally:
            stack.pop()
