"""Loading a model with no values, and taking the matrices out of its layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx_lm import utils

from sharded_lm.compat.hub import folder_of
from sharded_lm.compat.layers import METHODS
from sharded_lm.compat.reuse import rebound, varied
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.origin import check_not_fused
from sharded_lm.inputs.weights import load_adapters, weights_file
from sharded_optim.integration import (
    Locator,
    Place,
    Reader,
    added_bytes,
    finish_loads,
    using_lazy_weights,
)


class Layer:
    """A module's matrices. They are out of it, but for a call, until they are `kept` for good."""

    def __init__(self, module: Module, found: dict[str, Place | None]) -> None:
        self.module = module
        self.places = {key: place for key, place in found.items() if place}
        # Lazy weights that are in no file, because the loader cuts, casts or transposes them.
        self.derived: dict[str, mx.array] = {k: module[k] for k in found if k not in self.places}
        self.outline = {key: (module[key].shape, module[key].dtype) for key in found}
        self.sizes: list[int] = [module[key].nbytes for key in found]
        self.nbytes = sum(self.sizes)
        self.rows: int = module["weight"].shape[0]
        self.is_kept = self.is_lent = False
        dict.update(module, dict.fromkeys(found))

    @contextmanager
    def lent(self, arrays: dict[str, mx.array]) -> Iterator[None]:
        before = {key: dict.get(self.module, key) for key in arrays}
        dict.update(self.module, arrays)
        self.is_lent = True
        try:
            yield
        finally:
            self.is_lent = False
            dict.update(self.module, before)

    def keep(self, reader: Reader) -> None:
        arrays = {key: reader.whole(place) for key, place in self.places.items()}
        for key in list(self.derived):
            arrays[key] = self._make(key)
        mx.eval(arrays)
        dict.update(self.module, arrays)
        self.is_kept = True

    def place_derived(self, locator: Locator) -> None:
        for key in list(self.derived):
            (self.places[key],) = locator.place([self._make(key)])

    def bytes_to_derive(self) -> int:
        """The most memory that making its derived weights takes."""
        if not self.derived:
            return 0
        return added_bytes([mx.contiguous(array) for array in self.derived.values()])

    def _make(self, key: str) -> mx.array:
        # A slice would keep all of its parent alive.
        with using_lazy_weights():
            array = mx.contiguous(self.derived.pop(key))
        evaluate([array])
        return array


def evaluate(arrays: list[mx.array]) -> None:
    """One at a time, so that what each is made from is freed before the next is read."""
    for array in arrays:
        finish_loads([array])
        mx.eval(array)
        mx.synchronize()


def load(name: str, locator: Locator, **keywords: Any) -> tuple[Any, list[Layer]]:
    """What `mlx_lm.load` returns, and the model's layers."""

    def load_file(path: str) -> Any:
        tensors: Any = mx.load(path)
        locator.note(path, tensors)
        return tensors

    def load_tuned(model: Module, folder: str) -> Module:
        check_not_fused(folder_of(name), weights_file(folder))
        locator.note(weights_file(folder), load_adapters(model, folder))
        return model

    load_model = rebound(utils.load_model, mx=varied(mx, load=load_file))
    stock: Callable[..., Any] = rebound(utils.load, load_model=load_model, load_adapters=load_tuned)
    try:
        with using_lazy_weights():
            loaded = stock(name, lazy=True, **keywords)
    except InputError:
        raise
    except Exception as error:  # A damaged config or tokenizer can raise any kind.
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"cannot load the model {name}: {cause}") from error
    return loaded, _take_layers(loaded[0], locator)


def _take_layers(model: Module, locator: Locator) -> list[Layer]:
    # By identity, since a model may hold one module under two names.
    modules = {id(module): module for module in model.modules() if type(module) in METHODS}
    matrices = [
        {key: value for key, value in module.items() if getattr(value, "ndim", 0) > 1}
        for module in modules.values()
    ]
    places = iter(locator.find([array for own in matrices for array in own.values()]))
    layers = []
    for module, own in zip(modules.values(), matrices):
        found = {key: next(places) for key in own}
        if "weight" in found:
            layers.append(Layer(module, found))
    return layers
