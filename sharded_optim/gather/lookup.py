"""Embeddings: reading only the rows that are looked up, and a cheaper gradient for a tied one."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..compat.library import indexes_rows, is_lookup
from ..compat.transforms import Arrays, with_vjp
from ..layout.units import Param
from ..state.store import Store
from .functional.blueprint import Blueprint, plain_class
from .functional.call import Method
from .layers import Layers
from .modules import ModuleMap
from .opening import OpenUnits
from .passes import Passes


class Lookups:
    """Makes those calls of MLX's own embeddings that can be made more cheaply."""

    def __init__(
        self,
        modules: ModuleMap,
        passes: Passes,
        units: OpenUnits,
        layers: Layers,
        store: Store,
        read: Callable[[Param], mx.array],
    ) -> None:
        self._modules, self._passes, self._units, self._layers = modules, passes, units, layers
        self._store, self._read = store, read

    def is_one(self, method: Method, module: Module, arguments: dict[Any, Any]) -> bool:
        """Whether this call only looks up rows of tables that are behind proxies."""
        given = list(arguments.values())
        has_indices = len(given) == 1 and isinstance(given[0], mx.array)
        has_tables = bool(self._modules.layer_weights(module))
        return has_indices and has_tables and indexes_rows(method, plain_class(module))

    def call(self, method: Method, module: Module, arguments: dict[Any, Any]) -> mx.array | None:
        """None if the call is to be made in the usual way."""
        if not self.is_one(method, module, arguments):
            return None
        (indices,) = arguments.values()
        if indices.size and self._has_rows(module) and self._indices_are_ready():
            return self._on_rows(method, module, indices)
        if is_lookup(method, plain_class(module)):
            return self._beside_a_tied_head(module, indices)
        return None

    def _has_rows(self, module: Module) -> bool:
        """Whether the source of each of its tables can give single rows."""
        tables = self._modules.proxied.get(id(module), {})
        for key, value in module.items():
            if isinstance(value, mx.array):
                bucket = self._modules.bucket_of[tables[key]] if key in tables else None
                if bucket is None or not self._store.sources[bucket].has_rows:
                    return False
        return True

    def _indices_are_ready(self) -> bool:
        """Whether they cannot depend on any transfer, and will reach Python."""
        chain = self._store.comm.chain
        if self._units.any_opened:
            return False
        if self._passes.sync.compiling:
            # Only a gradient pass returns its state, and so its tokens, to Python.
            return self._passes.backward is not None and chain.untouched
        return not chain.pending

    def _on_rows(self, method: Method, module: Module, indices: mx.array) -> mx.array:
        tables, flat = self._modules.proxied[id(module)], indices.reshape(-1)
        sources = {p: self._store.sources[self._modules.bucket_of[p]] for p in tables.values()}
        # One source reads them all, because a compiled step hands back only one set of indices.
        first, *_ = sources.values()
        rows = first.rows(list(tables.values()), flat, self._passes.sync)
        short = {
            key: own.astype(sources[param].bucket.compute_dtype)
            for (key, param), own in zip(tables.items(), rows)
        }
        in_order = mx.arange(flat.size).reshape(indices.shape)
        blueprint = Blueprint(module)
        held = zip(blueprint.holes, blueprint.pop_arrays())
        arrays = [short.get(hole.key, array) for hole, array in held]
        out: mx.array = method(blueprint.build(arrays), in_order)
        return out

    def _beside_a_tied_head(self, module: Module, indices: mx.array) -> mx.array | None:
        """The lookup, if its backward may find a tied head's gradient waiting."""
        table = self._modules.layer_weights(module).get(("", "weight"))
        backward = self._passes.backward
        if backward is None or table is None:
            return None
        bucket = self._modules.bucket_of[table]
        if not (bucket.rule and bucket.defers_reduce):
            return None
        if self._units.get(table.unit) or self._layers.was_edited(module):
            return None  # The head's gradient must go straight to a gate.
        return look_up(self._read(table), indices, lambda: backward.take(table))


def look_up(table: mx.array, indices: mx.array, earlier: Callable[[], mx.array | None]) -> mx.array:
    """`table[indices]`, whose backward adds into `earlier()`, the gradient of another use.

    MLX's own would make a second whole table of gradients, and a third for their sum.
    """

    def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
        table, flat = primals[0], primals[1].reshape(-1)
        rows, total = cotangents[0].reshape(flat.size, *table.shape[1:]), earlier()
        if total is None:
            total = mx.zeros_like(table)
        elif flat.size:
            # Repeats of an index are summed first, in one of their rows, to round as MLX does.
            slots = mx.zeros(table.shape[0], mx.int32).at[flat].maximum(mx.arange(flat.size))
            rows = mx.zeros_like(rows).at[slots[flat]].add(rows)
        return [total.at[flat].add(rows), mx.zeros_like(primals[1])]

    indices = mx.stop_gradient(indices)
    return with_vjp([table, indices], [table[indices]], vjp)[0]
