"""A model's own code for its head, with the backbone and the weights stood in for."""

import copy
import functools
import gc
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn import Embedding, Linear, Module

from sharded_optim.integration import is_mlx_method, plain_class, random_key

# A weight, by its module's id and its key.
Place = tuple[int, str]
# The methods that multiply by a weight, whose gradient the loss can then sum in place.
_PRODUCTS: dict[type, str] = {Linear: "__call__", Embedding: "as_linear"}


def backbone_of(model: Any) -> Module | None:
    """The module that holds the blocks, unless that is the model itself."""
    blocks = getattr(model, "layers", None)
    for module in Module.modules(model) if isinstance(blocks, list) and blocks else ():
        lists = (value for value in dict.values(module) if isinstance(value, list))
        if any(block is blocks[-1] for value in lists for block in value):  # type: ignore[index]
            return None if module is model else typing.cast(Module, module)
    return None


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


@dataclass
class Twin:
    """Plain copies of a model's modules, made as they are reached, with parts stood in for."""

    backbone: Module
    call_backbone: Callable[..., Any]
    read: Callable[[Module, str], mx.array]
    # `x @ module.weight.T`, in a `Linear` or a tied `Embedding`.
    multiply: Callable[[Module, mx.array], mx.array]
    # Whether the code stored something on a module. It would do so again for each chunk.
    stores: bool = False
    # Whether the code could reach a weight past the copies, which would then get no gradient.
    escapes: bool = False

    def of(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.of(item) for item in value]
        if not isinstance(value, Module):
            self.escapes |= _holds_weights(value)
            return value
        self.escapes |= _holds_weights(vars(value))
        base = plain_class(value)
        multiplies = base in _PRODUCTS and is_mlx_method(base, _PRODUCTS[base])
        kind = _twin_class(base, value is self.backbone, multiplies)
        twin = dict.__new__(kind)
        dict.update(twin, dict.items(value))
        object.__setattr__(twin, "__dict__", vars(value) | {"_twin": (self, value)})
        return twin

    def get(self, module: Module, key: str) -> Any:
        value = dict.__getitem__(module, key)
        return self.read(module, key) if isinstance(value, mx.array) else self.of(value)


@functools.cache
def _twin_class(base: Any, is_backbone: bool, multiplies: bool) -> Any:
    class Copy(base):  # type: ignore[misc]
        def __getitem__(self, key: str) -> Any:
            twin, module = self._twin
            return twin.get(module, key)

        def get(self, key: str, default: Any = None) -> Any:
            return self[key] if key in self._twin[1] else default

        def __setattr__(self, key: str, value: Any) -> None:
            twin, module = self._twin
            twin.stores = True
            setattr(module, key, value)
            self.__dict__.update(vars(module))

    def product(self: Any, x: mx.array) -> mx.array:
        out: mx.array = self._twin[0].multiply(self._twin[1], x)
        return out + self.bias if "bias" in self else out

    if is_backbone:
        Copy.__call__ = lambda self, *args, **kwargs: self._twin[0].call_backbone(*args, **kwargs)
    elif multiplies:
        setattr(Copy, _PRODUCTS[base], product)
    return Copy


class Head:
    """One call of the model, split into the backbone's output and a function of that output."""

    def __init__(self, model: Module, backbone: Module, inputs: mx.array) -> None:
        self.model, self.backbone = model, backbone
        self.weights: dict[Place, mx.array] = {}
        # The trainable weights that a layer multiplies by, and those used in any other way.
        self.multiplied: list[Place] = []
        self.trainable: list[Place] = []
        self._outputs: list[tuple[Any, mx.array]] = []
        twin = Twin(
            backbone,
            self._call_backbone,
            partial(self._note, self.trainable),
            lambda module, x: x @ self._note(self.multiplied, module, "weight").T,
        )
        # Lazy, so these are never computed unless the head turns out not to be separable.
        self.logits: mx.array = twin.of(model)(inputs)
        self.hidden: Any
        self.hidden, key = self._outputs[0] if len(self._outputs) == 1 else (None, None)
        self.obstacle = ""
        if not isinstance(self.hidden, mx.array) or self.hidden.shape[:2] != inputs.shape:
            self.obstacle = "its backbone does not give one array of hidden states"
        elif twin.stores or key is not random_key():
            self.obstacle = "its head stores values or draws random numbers, as dropout does"
        elif twin.escapes:
            self.obstacle = "its head may reach weights through a container or a stored function"

    def __call__(
        self,
        hidden: mx.array,
        inputs: mx.array,
        weights: Mapping[Place, mx.array],
        watch: Callable[[Place, mx.array, mx.array], mx.array] = lambda place, x, out: out,
    ) -> Any:
        """`watch` sees the input and output of each product with a weight of `multiplied`."""

        def multiply(module: Module, x: mx.array) -> mx.array:
            out = x @ mx.stop_gradient(weights[place := (id(module), "weight")]).T
            return watch(place, x, out) if place in self.multiplied else out

        def read(module: Module, key: str) -> mx.array:
            return copy.copy(weights[id(module), key])

        twin = Twin(self.backbone, lambda *_, **__: copy.copy(hidden), read, multiply)
        return twin.of(self.model)(inputs)

    def _call_backbone(self, *args: Any, **kwargs: Any) -> Any:
        hidden = self.backbone(*args, **kwargs)
        # A copy, because `hidden *= scale` in the head would change the object.
        self._outputs.append(
            (copy.copy(hidden) if isinstance(hidden, mx.array) else None, random_key())
        )
        return hidden

    def _note(self, uses: list[Place], module: Module, key: str) -> mx.array:
        """Each weight is read once, so that a sharded one is gathered once."""
        if (place := (id(module), key)) not in self.weights:
            self.weights[place] = module[key]
        if place not in uses and Module.trainable_parameter_filter(
            module, key, self.weights[place]
        ):
            uses.append(place)
        return copy.copy(self.weights[place])
