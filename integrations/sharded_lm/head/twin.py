"""A model's own code for its head, on a copy that has no blocks."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_lm.head.hooks import Hooks
from sharded_lm.head.reach import HeadCode
from sharded_optim.integration import Blueprint, Call, Impure, plain_class

# A weight: its module's id and its key, or None and its index if it lies in a list or a dict.
Place = tuple[int | None, str | int]


def backbone_of(model: Any) -> Module | None:
    """The module that holds the blocks, unless that is the model itself."""
    blocks = getattr(model, "layers", None)
    # Not `model.modules()`, which would go through all the blocks, for every uncompiled pass.
    pending: list[Module] = [model] if isinstance(blocks, list) and blocks else []
    while pending:
        module = pending.pop()
        lists = (value for value in dict.values(module) if isinstance(value, list))
        if any(block is blocks[-1] for value in lists for block in value):  # type: ignore[index]
            return None if module is model else module
        pending += dict(tree_flatten(module.children(), is_leaf=Module.is_module)).values()
    return None


class _AtBackbone(BaseException):
    """Stops a copy's call where it calls the backbone. No `except Exception` of a model sees it."""


class Head:
    """One call of the model, split into the backbone's output and a function of that output.

    Ask for the `backbone_arguments`, call the real backbone with them, and give its output to
    `finish`. Either may raise `Impure`, and then leaves no effect. Afterwards the head can be
    called on other hidden states, and is as it was then, whatever the model has become.
    """

    def __init__(self, code: HeadCode, inputs: mx.array) -> None:
        self.model, self._code, self.inputs = code.model, code, inputs
        self.weights: dict[Place, mx.array] = {}
        # The trainable weights that a layer multiplies by, and those used in any other way.
        self.multiplied: list[Place] = []
        self.trainable: list[Place] = []
        self.hidden: Any = None
        # Lazy, so these are never computed unless the head turns out not to be separable.
        self.logits: mx.array

    def backbone_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            raise _AtBackbone(args, kwargs)

        result = self._watched_call(stop)
        if not isinstance(result, _AtBackbone):
            raise Impure("it does not call the module that holds its blocks")
        args, kwargs = result.args
        return args, kwargs

    def finish(self, hidden: Any) -> None:
        self.hidden, unused = hidden, [hidden]

        def once(*_: Any, **__: Any) -> Any:
            if not unused:
                raise Impure("it calls its backbone twice")
            # A copy, because `hidden *= scale` in the head would change the object.
            return copy.copy(unused.pop())

        self.logits = self._watched_call(once)
        # No hook hears of reads from a list or a dict, so those arrays all count as used.
        for index, hole in enumerate(self._call.module.holes):
            if hole.module is None:
                self.weights[None, index] = self._arrays[index]
                if hole.trainable:
                    self.trainable.append((None, index))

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

        hooks = Hooks(self._code.backbone, lambda *_, **__: copy.copy(hidden), read, multiply)
        arrays = [weights.get((None, index), array) for index, array in enumerate(self._arrays)]
        return self._call([inputs], arrays, hooks.new_module)

    def _watched_call(self, call_backbone: Callable[..., Any]) -> Any:
        """Call a copy of the model as it is now, and note the weights that it reads."""
        code = self._code
        blueprint = Blueprint(self.model, without=code.blocks)
        method = plain_class(self.model).__call__
        self._call = Call(method, blueprint, {0: self.inputs}, code.surroundings)
        self._arrays = blueprint.pop_arrays()
        hooks = Hooks(
            code.backbone,
            call_backbone,
            partial(self._note, self.trainable),
            lambda module, x: x @ self._note(self.multiplied, module, "weight").T,
        )
        twin = blueprint.build(self._arrays, hooks.new_module)
        with self._call.effects_on(twin, self._arrays).forbidden():
            try:
                return self._call.method(twin, *self._call.arguments.pop_arrays())
            except _AtBackbone as stop:
                return stop.with_traceback(None)
            except (AttributeError, TypeError) as error:  # It has met the None for a block.
                raise Impure(f"it cannot run without its blocks ({error})") from None

    def _note(self, uses: list[Place], module: Module, key: str) -> mx.array:
        """Each weight is read once, so that a sharded one is gathered once."""
        if (place := (id(module), key)) not in self.weights:
            self.weights[place] = module[key]
        is_trainable = Module.trainable_parameter_filter(module, key, self.weights[place])
        if is_trainable and place not in uses:
            uses.append(place)
        return copy.copy(self.weights[place])
