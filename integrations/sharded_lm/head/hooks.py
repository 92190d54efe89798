"""The classes of a model's copy, whose backbone and weights are stood in for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn import Embedding, Linear, Module

from sharded_optim.integration import empty_module, is_mlx_method

# The methods that multiply by a weight, whose gradient the loss can then sum in place.
_PRODUCTS: dict[type, str] = {Linear: "__call__", Embedding: "as_linear"}


@dataclass(frozen=True)
class Hooks:
    """What a copy does in the place of the model. Each hook is given the original module."""

    backbone: Module
    call_backbone: Callable[..., Any]
    read: Callable[[Module, str], mx.array]
    # `x @ module.weight.T`, in a `Linear` or a tied `Embedding`.
    multiply: Callable[[Module, mx.array], mx.array]

    def new_module(self, kind: type, original: Module) -> Any:
        """For `Blueprint.build`."""
        is_backbone = original is self.backbone
        if not is_backbone and not any(isinstance(v, mx.array) for v in dict.values(original)):
            return empty_module(kind, original)
        multiplies = kind in _PRODUCTS and is_mlx_method(kind, _PRODUCTS[kind])
        module = empty_module(_hooked_class(kind, is_backbone, multiplies), original)
        object.__setattr__(module, "_hooked", (self, original))
        return module


@functools.cache
def _hooked_class(base: Any, is_backbone: bool, multiplies: bool) -> type:
    def getitem(self: Any, key: str) -> Any:
        hooks, original = self._hooked
        value = dict.__getitem__(self, key)
        is_weight = isinstance(value, mx.array) and key in original
        return hooks.read(original, key) if is_weight else value

    def get(self: Any, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def product(self: Any, x: mx.array) -> mx.array:
        hooks, original = self._hooked
        out: mx.array = hooks.multiply(original, x)
        return out + self.bias if "bias" in self else out

    def call_backbone(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks, _ = self._hooked
        return hooks.call_backbone(*args, **kwargs)

    # In a slot, the hooks are none of the module's settings.
    members = {"__slots__": ("_hooked",), "_proxy_of": (base, None)}
    methods: dict[str, Any] = {"__getitem__": getitem, "get": get}
    if is_backbone:
        methods["__call__"] = call_backbone
    elif multiplies:
        methods[_PRODUCTS[base]] = product
    return type(base.__name__, (base,), members | methods)
