"""A module, or a call's arguments, without its arrays, so that it can be rebuilt around others."""

import copy
import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn import Module

from ...compat.arrays import identity
from ...compat.library import frozen_keys
from ...layout.surroundings import CONSTANTS, snapshot
from ..replay import plain_class


class Hole(NamedTuple):
    """Where an array was."""

    container: Any
    key: Any
    trainable: bool


@dataclass(frozen=True)
class _Array:
    index: int


@dataclass(frozen=True)
class _Module:
    kind: type
    attributes: dict[str, Any]
    entries: dict[str, Any]


class Blueprint:
    """Later changes to the original do not reach it.

    `others` are the objects in it that are neither containers nor constants, such as functions and
    the modules' classes. Copies share those, so the caller must judge them.
    """

    def __init__(self, value: Any) -> None:
        self.holes: list[Hole] = []
        self.others: list[Any] = []
        # Equal for blueprints that differ at most in their arrays.
        self.signature: list[Hashable] = []
        self._arrays: list[mx.array] = []
        self._modules: dict[int, _Module] = {}
        self._root = self._take(value, Hole(None, None, trainable=False))

    def pop_arrays(self) -> list[mx.array]:
        """What was in the holes. The blueprint lets go of them, since a graph will keep it."""
        arrays, self._arrays = self._arrays, []
        return arrays

    def build(self, arrays: Sequence[mx.array], dress: Callable[[type], type] | None = None) -> Any:
        """A copy, with plain modules, or with those of the classes that `dress` gives."""
        return self._built(self._root, arrays, dress)

    def _built(
        self, node: Any, arrays: Sequence[mx.array], dress: Callable[[type], type] | None
    ) -> Any:
        # A closure that called itself would be a cycle, and hold `arrays` until a collection.
        if isinstance(node, _Array):
            return copy.copy(arrays[node.index])  # The call may change it in place.
        if isinstance(node, _Module):
            kind: Any = dress(node.kind) if dress and node is not self._root else node.kind
            module = kind.__new__(kind)
            vars(module).update(self._built(node.attributes, arrays, dress))
            dict.update(module, self._built(node.entries, arrays, dress))
            return module
        if type(node) is dict:
            return {key: self._built(item, arrays, dress) for key, item in node.items()}
        if type(node) in (list, tuple):
            return type(node)(self._built(item, arrays, dress) for item in node)
        return snapshot(node)

    def _take(self, value: Any, hole: Hole) -> Any:
        self.signature.append(hole.key)
        if isinstance(value, mx.array):
            self.holes.append(hole)
            self._arrays.append(copy.copy(value))
            self.signature.append(hole.trainable)
            return _Array(len(self.holes) - 1)
        if isinstance(value, Module):
            return self._take_module(value)
        if type(value) is dict:
            return {k: self._take(v, Hole(value, k, hole.trainable)) for k, v in value.items()}
        if type(value) in (list, tuple):
            items = (self._take(v, Hole(value, i, hole.trainable)) for i, v in enumerate(value))
            return type(value)(items)
        self._note_setting(value)
        return snapshot(value)

    def _take_module(self, module: Module) -> _Module:
        if id(module) not in self._modules:
            kind, frozen = plain_class(module), frozen_keys(module)
            self._modules[id(module)] = node = _Module(kind, {}, {})
            self.others.append(kind)
            self.signature.append(kind)
            for key, value in vars(module).items():
                node.attributes[key] = self._take(value, Hole(module, key, trainable=False))
            for key, value in dict.items(module):
                trainable = key not in frozen and not key.startswith("_")
                node.entries[key] = self._take(value, Hole(module, key, trainable))
        return self._modules[id(module)]

    def _note_setting(self, value: Any) -> None:
        if isinstance(value, (*CONSTANTS, enum.Enum)):
            self.signature.append(repr(value))
        elif isinstance(value, set):
            self.signature.append(repr(sorted(map(repr, value))))
        elif isinstance(value, list | tuple) and not hasattr(value, "__dict__"):
            for item in value:
                self._note_setting(item)
        elif type(value) is dict:
            self._note_setting(list(value.items()))
        elif is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
            self.others.append(type(value))
            self._note_setting(vars(value))
        else:
            self.others.append(value)
            self.signature.append(id(value))


def changed_arrays(
    copied: Any, original: Blueprint, arrays: Sequence[mx.array]
) -> list[int] | None:
    """The holes of `original.build(arrays)` that a call has changed. None if it changed more."""
    now = Blueprint(copied)
    if now.signature != original.signature:
        return None
    pairs = enumerate(zip(now.pop_arrays(), arrays))
    return [index for index, (new, old) in pairs if identity(new) != identity(old)]
