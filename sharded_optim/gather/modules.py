"""Which of a model's modules are units and layers, and which weights lie behind their proxies."""

import mlx.core as mx
from mlx.nn import Module

from ..layout.units import Param, modules_of
from ..plan.buckets import Bucket, Plan
from .functional.blueprint import Blueprint

# An array of a layer: the name of the child that holds it, or "" for the layer's own, and its key.
Slot = tuple[str, str]


class ModuleMap:
    """Made once for a plan, and never changed. Modules are told apart by their ids."""

    def __init__(self, model: Module, plan: Plan) -> None:
        self.model = model
        # By a unit's path: its buckets that are behind proxies.
        self.buckets = {
            unit: [bucket for bucket in buckets if bucket.proxied]
            for unit, buckets in plan.units.items()
        }
        self.bucket_of: dict[Param, Bucket] = {
            param: bucket for bucket in plan.buckets for param in bucket.params
        }
        # By a module's id and a key: the weight that a proxy stands in front of.
        self.proxied: dict[int, dict[str, Param]] = {}
        for param, bucket in self.bucket_of.items():
            if bucket.proxied:
                self.proxied.setdefault(id(param.container), {})[param.key] = param
        modules = modules_of(model)
        self._units = {id(module): path for path, module in modules.items() if path in self.buckets}
        self._layers = {id(module): self._find_weights(module) for module in modules.values()}
        self._flat = {id(m) for m in modules.values() if self._layers[id(m)] and _is_flat(m)}
        self._blocks = set()
        if plan.tile_tokens:
            units = (module for path, module in modules.items() if path and path in self.buckets)
            self._blocks = {id(module) for module in units if _has_inner_weights(module)}

    @property
    def has_blocks(self) -> bool:
        return bool(self._blocks)

    def is_block(self, module: Module) -> bool:
        """Whether it is a unit that is to be tiled. A lone layer, such as a head, is not."""
        return id(module) in self._blocks

    def is_layer(self, module: Module) -> bool:
        """Whether it has `layer_weights`, and no modules below its children."""
        return id(module) in self._flat

    def unit_of(self, module: Module) -> str | None:
        """The module's path, if it is a unit."""
        return self._units.get(id(module))

    def layer_weights(self, module: Module | None) -> dict[Slot, Param]:
        """The weights behind proxies, if `module` is a layer that lies within one unit."""
        return self._layers.get(id(module), {})

    def proxied_in(self, blueprint: Blueprint) -> dict[int, Param]:
        """By the index of its hole, each weight for which the blueprint has a placeholder."""
        params = (self.proxied.get(id(hole.module), {}).get(hole.key) for hole in blueprint.holes)
        return {index: param for index, param in enumerate(params) if param}

    def _find_weights(self, module: Module) -> dict[Slot, Param]:
        if not any(isinstance(value, mx.array) for value in module.values()):
            return {}
        found = {}
        for name, member in _members(module).items():
            for key, param in self.proxied.get(id(member), {}).items():
                found[name, key] = param
        units = {param.unit for param in found.values()}
        return found if len(units) == 1 else {}


def _members(layer: Module) -> dict[str, Module]:
    """The layer itself, under the name "", and its children."""
    return {"": layer} | {k: v for k, v in dict.items(layer) if isinstance(v, Module)}


def _is_flat(module: Module) -> bool:
    return set(map(id, Blueprint(module).modules)) <= set(map(id, _members(module).values()))


def _has_inner_weights(module: Module) -> bool:
    """Whether several of the modules inside it hold arrays. An adapter has only its base."""
    inner = [other for other in modules_of(module).values() if other is not module]
    return sum(any(isinstance(v, mx.array) for v in other.values()) for other in inner) > 1
