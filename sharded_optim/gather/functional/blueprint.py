"""A module, or a call's arguments, without its arrays, so that it can be rebuilt around others."""

import copy
import enum
import typing
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn import Module

from ...compat.arrays import identity
from ...compat.library import frozen_keys
from ...layout.surroundings import CONSTANTS, snapshot
from ...plan.rules import STATE_KEY

# From a module's plain class and the module itself: the empty instance that becomes its copy.
NewModule = Callable[[type, Module], Any]


def plain_class(module: Module) -> type:
    """The module's own class, without its proxy."""
    proxy_of = getattr(type(module), "_proxy_of", None)
    if proxy_of is None:
        return type(module)
    base, _ = proxy_of
    return typing.cast(type, base)


def empty_module(kind: Any, _: Module) -> Any:
    """Made past the constructor, which would draw new weights."""
    return kind.__new__(kind)


class Hole(NamedTuple):
    """Where an array was."""

    # The module that held it under `key`. None if a list, a tuple or a plain dict did.
    module: Module | None
    key: Any
    frozen: bool = False
    # Whether `Module.parameters` would find it. It passes over names that start with "_".
    is_parameter: bool = False

    @property
    def trainable(self) -> bool:
        return self.is_parameter and not self.frozen


@dataclass(frozen=True)
class _Array:
    index: int


@dataclass(frozen=True)
class _Module:
    kind: type
    original: Module
    attributes: dict[str, Any]
    entries: dict[str, Any]


class Blueprint:
    """Later changes to the original do not reach it.

    `others` are the objects in it that are neither containers nor constants, such as functions and
    the modules' classes. Copies share those, so the caller must judge them. The modules whose ids
    are in `without` are left out, and a copy has None in their places.
    """

    def __init__(self, value: Any, without: Collection[int] = ()) -> None:
        self.holes: list[Hole] = []
        self.others: list[Any] = []
        # Equal for blueprints that differ at most in their arrays.
        self.signature: list[Hashable] = []
        self._without = without
        self._arrays: list[mx.array] = []
        self._modules: dict[int, _Module] = {}
        self._root = self._take(value, Hole(None, None))

    @property
    def modules(self) -> list[Module]:
        """The originals, outermost first."""
        return [node.original for node in self._modules.values()]

    def pop_arrays(self) -> list[mx.array]:
        """What was in the holes. The blueprint lets go of them, since a graph will keep it."""
        arrays, self._arrays = self._arrays, []
        return arrays

    def build(self, arrays: Sequence[mx.array], new: NewModule = empty_module) -> Any:
        """A copy that has `arrays` in its holes, and no proxies."""
        return self._built(self._root, arrays, new)

    def changes_in(self, value: Any, arrays: Sequence[mx.array]) -> list[int] | None:
        """The holes of `value` that no longer hold `arrays`. None if more than that differs."""
        now = Blueprint(value, self._without)
        if now.signature != self.signature:
            return None
        pairs = enumerate(zip(now.pop_arrays(), arrays))
        return [index for index, (new, old) in pairs if identity(new) != identity(old)]

    def _built(self, node: Any, arrays: Sequence[mx.array], new: NewModule) -> Any:
        # A closure that called itself would be a cycle, and hold `arrays` until a collection.
        if isinstance(node, _Array):
            return copy.copy(arrays[node.index])  # The call may change it in place.
        if isinstance(node, _Module):
            module = new(node.kind, node.original)
            module.__dict__.update(self._built(node.attributes, arrays, new))
            dict.update(module, self._built(node.entries, arrays, new))
            return module
        if type(node) is dict:
            return {key: self._built(item, arrays, new) for key, item in node.items()}
        if type(node) in (list, tuple):
            return type(node)(self._built(item, arrays, new) for item in node)
        return snapshot(node)

    def _take(self, value: Any, hole: Hole) -> Any:
        self.signature.append(hole.key)
        if isinstance(value, mx.array):
            self.holes.append(hole)
            self._arrays.append(copy.copy(value))
            self.signature.append(hole.trainable)
            return _Array(len(self.holes) - 1)
        if isinstance(value, Module) and id(value) not in self._without:
            return self._take_module(value)
        if isinstance(value, Module):
            return self._take_setting(None)
        if type(value) is dict:
            return {key: self._take(item, _inside(hole, key)) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._take(item, _inside(hole, i)) for i, item in enumerate(value))
        return self._take_setting(value)

    def _take_module(self, module: Module) -> _Module:
        if id(module) not in self._modules:
            kind, frozen = plain_class(module), frozen_keys(module)
            self._modules[id(module)] = node = _Module(kind, module, {}, {})
            self.others.append(kind)
            self.signature.append(kind)
            for key, value in vars(module).items():
                node.attributes[key] = self._take(value, Hole(None, key))
            for key, value in dict.items(module):
                if key != STATE_KEY:  # That is the optimizer's, and no code of the model reads it.
                    hole = Hole(module, key, key in frozen, not key.startswith("_"))
                    node.entries[key] = self._take(value, hole)
        return self._modules[id(module)]

    def _take_setting(self, value: Any) -> Any:
        self._note_setting(value)
        return snapshot(value)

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


def _inside(container: Hole, key: Any) -> Hole:
    return Hole(None, key, container.frozen, container.is_parameter)
