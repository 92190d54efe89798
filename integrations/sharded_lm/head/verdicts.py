"""Whether a head may be taken in chunks: proved once, and again when it may have changed."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mlx.nn import Module

from sharded_lm.head.twin import Head
from sharded_optim.integration import plain_class, surroundings, warn


class HeadCode:
    """The modules that a model's call may reach beside its backbone's call, and what they read.

    It is found from the names that the code mentions, so nothing is run.
    """

    def __init__(self, model: Module, backbone: Module) -> None:
        self.modules = {id(model): model}
        self._blocks = set(map(id, model.layers))  # Only the backbone's call runs these.
        roots: list[Any] = [plain_class(model)]
        done = 0
        while done < len(roots):
            done = len(roots)
            self.surroundings = surroundings.surroundings_of(roots)
            found = self._reach(backbone)
            roots = list(dict.fromkeys([*roots, *found]))

    def settings(self) -> list[Any]:
        """Equal for as long as the attributes that the code mentions are."""
        return [
            [
                key,
                plain_class(module),
                module.training,
                surroundings.described(self._mentioned(module)),
            ]
            for key, module in self.modules.items()
        ]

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
            for value in values:
                for child in value if isinstance(value, list) else [value]:
                    known = id(child) in self.modules or id(child) in self._blocks
                    if isinstance(child, Module) and not known:
                        self.modules[id(child)] = child
                        pending.append(child)
        return code


def _methods(kind: type, names: set[str]) -> list[Any]:
    own = sorted(name for name in names if hasattr(kind, name) and not hasattr(Module, name))
    found = (inspect.getattr_static(kind, name) for name in own)
    return [value for value in found if inspect.isroutine(value) or isinstance(value, property)]


@dataclass
class _Proof:
    """Why the head needs the plain loss, or "", and what the head was like at the time."""

    reason: str
    surroundings: surroundings.Surroundings
    facts: list[Any]


@dataclass
class _Record:
    told: bool = False
    # By whether the model is training.
    proofs: dict[bool, _Proof] = field(default_factory=dict)


# By the model's id, since a module cannot be hashed.
_records: dict[int, _Record] = {}


def _record_of(model: Module) -> _Record:
    if id(model) not in _records:
        _records[id(model)] = _Record()
        weakref.finalize(model, _records.pop, id(model))
    return _records[id(model)]


def verdict(model: Module, head: Head, code: HeadCode, prove: Callable[[Head], str]) -> str:
    """What `prove` says of the head as it is now. Proving sends nothing to the other ranks."""
    arrays = {"hidden": [head.hidden.shape[2:], head.hidden.dtype], "weights": head.weights}
    facts = [code.settings(), surroundings.described(arrays)]
    proofs = _record_of(model).proofs
    last = proofs.get(model.training)
    if last is None or last.facts != facts or not last.surroundings.unchanged():
        last = proofs[model.training] = _Proof(prove(head), code.surroundings, facts)
    return last.reason


def tell(model: Module, reason: str) -> None:
    """Say why the model gets the plain loss, once."""
    record = _record_of(model)
    if not record.told:
        record.told = True
        warn(f"This model gets the plain loss, which holds all the logits, because {reason}.")
