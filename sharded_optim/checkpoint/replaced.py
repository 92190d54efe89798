"""Modules that a weights file holds in another form, such as an adapter merged into its layer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..gather.functional.blueprint import Blueprint
from ..layout.pieces import Tensor
from ..layout.units import Param, modules_of
from ..state.store import Store
from .tensorfile import Entry, computed

# By a module's path: from a plain copy of it, the arrays to save in its place.
Replacement = Callable[[Any], dict[str, mx.array]]
Replacements = Mapping[str, Replacement]


class Replacer:
    """Makes the entries of one save. Each module is computed only when its turn comes.

    Its weights come from the store in the model's own dtypes, since forward would see them
    rounded to the compute dtype. Those of the unit in hand are kept for its other modules.
    """

    def __init__(self, store: Store, model: Module) -> None:
        self._store = store
        self._modules = modules_of(model)
        self._params = {(id(p.container), p.key): p for p in store.plan.params}
        self._buckets = {p: bucket for bucket in store.plan.buckets for p in bucket.params}
        self._unit: str | None = None
        self._fetched: dict[Tensor, mx.array] = {}

    def entries(self, entries: list[Entry], replacements: Replacements) -> list[Entry]:
        for path, replacement in replacements.items():
            entries = [entry for entry in entries if not entry.name.startswith(f"{path}.")]
            entries += self._entries_of(path, replacement)
        return entries

    def _entries_of(self, path: str, replacement: Replacement) -> list[Entry]:
        def made_from(value_of: Callable[[Param], mx.array]) -> dict[str, Entry]:
            arrays = replacement(self._copy(self._modules[path], value_of))
            return {key: computed(f"{path}.{key}", array) for key, array in arrays.items()}

        real: dict[str, Entry] = {}

        def read(key: str, piece: int) -> mx.array:
            if not real:
                real.update(made_from(self._whole))
            return real[key].read(piece)

        # The file's header comes first, and needs only shapes and dtypes.
        outline = made_from(lambda param: mx.zeros(param.shape, param.dtype))
        return [replace(entry, read=partial(read, key)) for key, entry in outline.items()]

    def _copy(self, module: Module, value_of: Callable[[Param], mx.array]) -> Any:
        """`module` and all below it without proxies, holding `value_of` each parameter."""
        blueprint = Blueprint(module)
        arrays = blueprint.pop_arrays()
        for index, hole in enumerate(blueprint.holes):
            if param := self._params.get((id(hole.module), hole.key)):
                arrays[index] = value_of(param)
        return blueprint.build(arrays)

    def _whole(self, param: Param) -> mx.array:
        store, bucket = self._store, self._buckets[param]
        if store.whole or not bucket.proxied:
            return param.read()
        if bucket.unit != self._unit:
            self._unit = bucket.unit
            self._fetched = {}
        if param not in self._fetched:
            self._fetched |= store.sources[bucket].fetch([param])
        return self._fetched.pop(param)
