"""The code that a model's call may run beside its backbone's call, and what that code reads."""

import gc
import inspect
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_optim.integration import plain_class, surroundings


class HeadCode:
    """The modules that a model's call may reach beside its backbone's call, and what they read.

    It is found from the names that the code mentions, so nothing is run.
    """

    def __init__(self, model: Module, backbone: Module) -> None:
        self.model, self.backbone = model, backbone
        self.modules = {id(model): model}
        self.blocks = set(map(id, model.layers))  # Only the backbone's call runs these.
        roots: list[Any] = [plain_class(model)]
        done = 0
        while done < len(roots):
            done = len(roots)
            self.surroundings = surroundings.surroundings_of(roots)
            found = self._reach(backbone)
            roots = list(dict.fromkeys([*roots, *found]))

    def obstacle(self) -> str:
        """Why a copy of the head might not stand for it, or ""."""
        if unknown := self.surroundings.unknown:
            return f"its head reads `{unknown}`, which may change or hold weights unseen"
        if any(map(_holds_weights, self._settings())):
            return "its head may reach weights through an object or a stored function"
        return ""

    def is_repeatable(self) -> bool:
        """Whether a copy keeps all the head's settings, and so gives the same in backward."""
        settings = self._settings()
        return bool(surroundings.described(settings) == surroundings.described(settings))

    def _settings(self) -> list[Any]:
        """What the code mentions, other than modules and arrays."""
        mentioned = [self._mentioned(module) for module in self.modules.values()]
        return [leaf for leaf in _leaves(mentioned) if not isinstance(leaf, Module | mx.array)]

    def _mentioned(self, module: Module) -> dict[str, Any]:
        held = vars(module) | dict(dict.items(module))
        return {name: held[name] for name in held.keys() & self.surroundings.names}

    def _reach(self, backbone: Module) -> list[Any]:
        """Add the modules that are mentioned. Returns the code that they bring."""
        code: list[Any] = []
        pending = list(self.modules.values())
        while pending:
            module = pending.pop()
            values = list(self._mentioned(module).values())
            code += surroundings.code_in(values)
            if module is backbone:
                code += _methods(plain_class(module), self.surroundings.names - {"__call__"})
            else:
                code.append(plain_class(module))
            for child in _leaves(values):
                known = id(child) in self.modules or id(child) in self.blocks
                if isinstance(child, Module) and not known:
                    self.modules[id(child)] = child
                    pending.append(child)
        return code


def _methods(kind: type, names: set[str]) -> list[Any]:
    own = sorted(name for name in names if hasattr(kind, name) and not hasattr(Module, name))
    found = (inspect.getattr_static(kind, name) for name in own)
    return [value for value in found if inspect.isroutine(value) or isinstance(value, property)]


def _leaves(tree: Any) -> list[Any]:
    """What lies in plain lists, tuples and dicts, which a copy of the model has copies of."""
    flat = tree_flatten(tree, is_leaf=lambda value: type(value) not in (list, tuple, dict))
    return list(dict(flat).values())


def _holds_weights(value: Any, depth: int = 6) -> bool:
    """Whether a container, a bound method or a closure leads to a module or an array."""
    if isinstance(value, Module | mx.array):
        return True
    parts: Any = value if isinstance(value, list | tuple) else ()
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, MethodType | partial | FunctionType | SimpleNamespace | CellType):
        # Not a function's globals, which lead everywhere.
        parts = [value.__closure__] if isinstance(value, FunctionType) else gc.get_referents(value)
    return depth > 0 and any(_holds_weights(part, depth - 1) for part in parts)
