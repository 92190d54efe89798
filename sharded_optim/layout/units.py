"""Finding a model's parameters, and which of them are gathered together."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten

from .pieces import Tensor

# Modules, module classes or path patterns such as "model.layers.*"; or a test of (path, module).
Units = Sequence[Module | type | str] | Callable[[str, Module], bool]
_BRANCHES = dict, list


@dataclass(frozen=True, eq=False)
class Param(Tensor):
    """One location in the model that holds an array. A shared module gives it several names."""

    names: tuple[str, ...]
    container: Any
    key: Any
    trainable: bool
    unit: str

    def read(self) -> mx.array:
        """What lies there, whether a weight or its placeholder. No proxy hears of this."""
        kind: Any = dict if isinstance(self.container, dict) else list
        value: mx.array = kind.__getitem__(self.container, self.key)
        return value

    def write(self, value: mx.array) -> None:
        kind: Any = dict if isinstance(self.container, dict) else list
        kind.__setitem__(self.container, self.key, value)


def flatten(tree: Any) -> dict[str, Any]:
    return dict(tree_flatten(tree))


class Location(NamedTuple):
    """A value in a tree, which is `container[key]`."""

    path: str
    container: Any
    key: Any
    value: Any


def walk(node: Any, path: str = "", into: Callable[[Any], bool] = bool) -> Iterator[Location]:
    """All that `Module.parameters` visits, in its order."""
    prefix, is_module = f"{path}." if path else "", isinstance(node, Module)
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if is_module and str(key).startswith("_"):
            continue
        name = f"{prefix}{key}"
        yield Location(name, node, key, value)
        if isinstance(value, _BRANCHES) and into(value):
            yield from walk(value, name, into)


def modules_of(model: Module) -> dict[str, Module]:
    return {"": model} | {at.path: at.value for at in walk(model) if isinstance(at.value, Module)}


def survey(model: Module, units: Units | None) -> list[Param]:
    """The model's parameters. Each belongs to the innermost unit around it, or its own module."""
    modules = modules_of(model)
    chosen = set(_blocks(model, "", _size(model)) if units is None else _named(units, modules))
    uses = Counter(id(module) for module in modules.values())
    # A shared module is reached by several paths.
    arrays: dict[tuple[int, Any], list[Location]] = {}
    for at in walk(model):
        if isinstance(at.value, mx.array):
            arrays.setdefault((id(at.container), at.key), []).append(at)
    trainable = flatten(model.trainable_parameters())
    params = []
    for locations in arrays.values():
        # `Module.update` writes a shared array once per name, so the last name is the one
        # that receives the gradient.
        name, container, key, value = locations[-1]
        around = [path for path in _ancestors(name) if path in modules]
        # A shared module is called from several places, so its unit must contain all of them.
        alike = [path for path in around if uses[id(modules[path])] == len(locations)]
        unit = next((path for path in alike if path in chosen), around[0])
        names = tuple(at.path for at in locations)
        shape = tuple(value.shape)
        params.append(
            Param(name, shape, value.dtype, names, container, key, name in trainable, unit)
        )
    return params


def _ancestors(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _size(node: Any) -> int:
    return sum(at.value.size for at in walk(node) if isinstance(at.value, mx.array))


def _blocks(node: Any, path: str, total: int) -> Iterator[str]:
    """The modules in the outermost lists. One that is most of the model is looked into."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if not isinstance(value, dict | list):
            continue
        name = f"{path}.{key}" if path else str(key)
        inner = list(_blocks(value, name, total))
        is_block = isinstance(node, list) and isinstance(value, Module)
        wraps_the_blocks = isinstance(node, list) and len(node) == 1
        if is_block and not (inner and (wraps_the_blocks or _size(value) > 0.75 * total)):
            yield name
        else:
            yield from inner


def _named(units: Units, modules: dict[str, Module]) -> Iterator[str]:
    if callable(units) and not isinstance(units, Module | type):
        yield from (path for path, module in modules.items() if units(path, module))
        return
    several = isinstance(units, Iterable) and not isinstance(units, str | Module)
    wanted: Any = units if several else [units]
    for unit in wanted:
        paths = [path for path, module in modules.items() if _matches(unit, path, module)]
        if not paths:
            raise ValueError(
                f"units: {unit if isinstance(unit, str | type) else type(unit).__name__!r} is not "
                "a module of the model. Give modules, their classes, or paths as in "
                "model.named_modules(), where * stands for one component."
            )
        yield from paths


def _matches(unit: Any, path: str, module: Module) -> bool:
    if isinstance(unit, str):
        return unit.count(".") == path.count(".") and fnmatchcase(path, unit)
    return isinstance(module, unit) if isinstance(unit, type) else module is unit
