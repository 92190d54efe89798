"""Lending a layer its weights for one call, read from the disk.

Before a layer's weights are read, the layer before it is evaluated, which frees that one's. So
one layer is in memory at a time. Reading ahead would gain little: a token takes a layer far longer
to read than to compute.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module

from sharded_lm.compat.layers import BORROWERS, METHODS, Use, expert_arguments
from sharded_lm.generating.loading import Layer
from sharded_optim.integration import Reader, tracing

Method = Callable[..., mx.array]


class Lender:
    """Makes the calls of layers. It holds the last one's result until the next one begins."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.pending: list[mx.array] = []

    def call(self, layer: Layer, use: Use, method: Method, *args: Any) -> mx.array:
        self.settle([*self.pending, *(arg for arg in args if isinstance(arg, mx.array))])
        self.pending = []
        if layer.is_kept:
            result = method(*args)
        else:
            arrays, args = self.fetch(layer, use, args)
            with layer.lent(arrays):
                result = method(*args)
        self.pending = [result]
        return result

    def settle(self, arrays: list[mx.array]) -> None:
        mx.eval(arrays)
        mx.synchronize()  # A GPU gives its result before it lets go of the inputs.

    def fetch(self, layer: Layer, use: Use, args: Any) -> tuple[dict[str, mx.array], Any]:
        """The weights for this call, and the arguments that go with them."""
        if layer.derived:  # Called before the layers were chosen, as for an image.
            layer.keep(self._reader)
            return {}, args
        if use is Use.WHOLE:
            return {key: self._reader.whole(place) for key, place in layer.places.items()}, args
        if use is Use.ROWS:
            arrays, renumbered = self._packed(layer, args[0])
            return arrays, (renumbered,)
        x, indices, is_sorted = args
        if is_sorted:
            # Metal picks its kernel for sorted tokens by the number of experts, and each kernel
            # rounds in its own way. So the experts that are not read keep their room.
            return self._rows(layer, _named(layer, indices)[0], packed=False), args
        arrays, renumbered = self._packed(layer, indices)
        return arrays, (x, renumbered, is_sorted)

    def _packed(self, layer: Layer, indices: mx.array) -> tuple[dict[str, mx.array], mx.array]:
        rows, renumbered = _named(layer, indices)
        arrays = self._rows(layer, rows, packed=True)
        for key, value in layer.module.items():
            if isinstance(value, mx.array):  # A vector, such as a scale for each expert.
                arrays[key] = value[mx.array(rows)]
        return arrays, renumbered

    def _rows(self, layer: Layer, rows: list[int], packed: bool) -> dict[str, mx.array]:
        return {key: self._reader.rows(place, rows, packed) for key, place in layer.places.items()}


def _named(layer: Layer, indices: mx.array) -> tuple[list[int], mx.array]:
    """The rows that `indices` name, in order, and each index's position among those."""
    wanted = np.array(indices).astype(np.int64)
    if wanted.max() >= layer.rows or wanted.min() < -layer.rows:
        raise ValueError(
            f"the model looks up row {np.abs(wanted).max()} of a table of {layer.rows}; check that "
            "the tokenizer is its own, and that the text is within its longest context"
        )
    rows, positions = np.unique(wanted % layer.rows, return_inverse=True)
    return rows.tolist(), mx.array(positions.reshape(wanted.shape)).astype(indices.dtype)


class Streamed:
    """A model whose layers' calls go through `lender`.

    Layers that are kept go through it too, which bounds a prompt's activations. From the first
    call of at most `unpaced_tokens` on, they run as in mlx-lm.
    """

    def __init__(
        self, model: Module, layers: Sequence[Layer], lender: Lender, reader: Reader
    ) -> None:
        self.model, self.layers, self.lender = model, layers, lender
        self.unpaced_tokens = 0
        self._reader = reader
        self._changed: list[tuple[Layer, Module, type]] = []
        by_module = {id(layer.module): layer for layer in layers}
        for module in {id(module): module for module in model.modules()}.values():
            if layer := by_module.get(id(module)):
                self._route(module, layer, METHODS[type(module)], self._guards(layer))
            elif type(module) in BORROWERS:
                name, methods = BORROWERS[type(module)]
                if layer := by_module.get(id(module[name])):
                    self._route(module, layer, methods, {})
        _subclass(model, {"__call__": self._model_call(type(model).__call__)})

    def _model_call(self, plain: Method) -> Method:
        @functools.wraps(plain)
        def call(model: Module, tokens: mx.array, *args: Any, **keywords: Any) -> mx.array:
            if tokens.shape[-1] <= self.unpaced_tokens:
                self._release_kept()
            try:
                return plain(model, tokens, *args, **keywords)
            finally:
                # The caller decides whether the logits are computed. A prompt's never are.
                self.lender.pending = []

        return call

    def _release_kept(self) -> None:
        self.unpaced_tokens = 0
        for layer, module, kind in self._changed:
            if layer.is_kept:
                object.__setattr__(module, "__class__", kind)

    def _route(
        self, module: Module, layer: Layer, methods: dict[str, Use], more: dict[str, Any]
    ) -> None:
        kind = type(module)
        self._changed.append((layer, module, kind))
        routed = {
            name: self._call(layer, use, getattr(kind, name)) for name, use in methods.items()
        }
        _subclass(module, routed | more)

    def _call(self, layer: Layer, use: Use, plain: Method) -> Method:
        def call(module: Module, *args: Any, **keywords: Any) -> mx.array:
            if tracing():  # A compiled function holds on to the weights that it first saw.
                self._keep(layer)
                return plain(module, *args, **keywords)
            if layer.is_lent:
                return plain(module, *args, **keywords)
            if use is Use.EXPERTS:
                args, keywords = expert_arguments(*args, **keywords), {}
            return self.lender.call(layer, use, functools.partial(plain, module, **keywords), *args)

        return call

    def _guards(self, layer: Layer) -> dict[str, Any]:
        """Where the model reads a layer's weight without calling the layer, the layer is kept."""

        def get(module: Module, key: str, default: Any = None) -> Any:
            if key in layer.outline:
                self._keep(layer)
            return dict.get(module, key, default)

        def getitem(module: Module, key: str) -> Any:
            if key in layer.outline:
                self._keep(layer)
            return dict.__getitem__(module, key)

        return {"get": get, "__getitem__": getitem}

    def _keep(self, layer: Layer) -> None:
        if not layer.is_kept and not layer.is_lent:
            layer.keep(self._reader)


def _subclass(module: Module, members: dict[str, Any]) -> None:
    kind = type(module)
    own = type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
    object.__setattr__(module, "__class__", own)
