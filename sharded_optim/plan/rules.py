"""Finding out how much of a parameter an optimizer must see at once."""

import copy
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
from mlx.optimizers import MultiOptimizer, Optimizer
from mlx.utils import tree_unflatten

from ..compat.arrays import random_key, set_random_key
from ..compat.formulas import formula, input_term
from ..compat.transforms import value_of
from ..layout.pieces import PIECE_ELEMENTS, Tensor
from ..layout.units import flatten

# The key under which our arrays hang in an optimizer's state and on a model.
STATE_KEY = "_sharded"


@dataclass(frozen=True)
class Rule:
    """An optimizer and what it is handed: any run of elements, whole tensors, or all at once."""

    optimizer: Optimizer
    needs: Literal["elements", "tensor", "tree"]


def _stock(optimizer: Optimizer, base: type, *methods: str) -> bool:
    """Whether the optimizer has these methods from `base`, not overridden."""
    return all(
        getattr(getattr(optimizer, name), "__func__", None) is getattr(base, name)
        for name in methods
    )


def _is_multi(optimizer: Optimizer) -> bool:
    return _stock(optimizer, MultiOptimizer, "init", "apply_gradients")


def inner_optimizers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The optimizers that do the arithmetic."""
    if isinstance(optimizer, MultiOptimizer) and _is_multi(optimizer):
        for inner in optimizer.optimizers:
            yield from inner_optimizers(inner)
    else:
        yield optimizer


def inner_states(optimizer: Optimizer, state: Any) -> Iterator[tuple[Optimizer, dict[str, Any]]]:
    """The part of `state` that is for each of the inner optimizers."""
    if isinstance(optimizer, MultiOptimizer) and _is_multi(optimizer):
        if len(state.get("states", ())) != len(optimizer.optimizers):
            raise ValueError("This is not the state of a MultiOptimizer like the wrapped one.")
        for inner, own in zip(optimizer.optimizers, state["states"]):
            yield from inner_states(inner, own)
    else:
        yield optimizer, state


def own_state(optimizer: Optimizer) -> dict[str, Any]:
    return {key: value for key, value in optimizer.state.items() if key != STATE_KEY}


def check_optimizer(optimizer: Optimizer) -> None:
    for leaf in inner_optimizers(optimizer):
        name = type(leaf).__name__
        if STATE_KEY in leaf.state:
            raise ValueError(f"This {name} is already wrapped. Make a new one for each model.")
    if not _stock(optimizer, Optimizer, "update"):
        raise ValueError(
            f"{type(optimizer).__name__} overrides `update`, which needs the whole model. Move "
            "that logic into `apply_gradients` or `apply_single`."
        )


def state_of(optimizer: Optimizer, parameter: mx.array) -> dict[str, Any]:
    """The flat initial state for one parameter."""
    state: dict[str, Any] = {}
    optimizer.init_single(copy.copy(parameter), state)
    return flatten(state)


def apply_single(
    optimizer: Optimizer, gradient: mx.array, parameter: mx.array, flat: dict[str, mx.array]
) -> tuple[mx.array, dict[str, mx.array]]:
    """The new parameter and flat state. The old ones survive a `+=`, for a skipped update."""
    state: Any = tree_unflatten([(k, copy.copy(v)) for k, v in flat.items()]) if flat else {}
    return optimizer.apply_single(gradient, copy.copy(parameter), state), flatten(state)


class Rules:
    """Finds each parameter's rule from its optimizer's graph, and remembers the graphs it has read.

    Trying the optimizer on numbers would miss a branch not taken.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._graphs: dict[Hashable, Hashable] = {}

    def assign(self, masters: dict[Tensor, mx.Dtype]) -> dict[Tensor, Rule]:
        """A rule for each parameter, given the dtype of its master."""
        key = value_of(random_key())  # None in a compiled step, which puts its key back itself.
        rules = {tensor: self._rule(tensor, dtype) for tensor, dtype in masters.items()}
        if key is not None:
            set_random_key(key)
        whole = {rule.optimizer for rule in rules.values() if rule.needs == "tree"}
        return {
            tensor: Rule(rule.optimizer, "tree") if rule.optimizer in whole else rule
            for tensor, rule in rules.items()
        }

    def _rule(self, tensor: Tensor, dtype: mx.Dtype) -> Rule:
        optimizer = self.optimizer
        while isinstance(optimizer, MultiOptimizer) and _is_multi(optimizer):
            like = mx.zeros(tensor.shape, tensor.dtype)
            choices = zip(optimizer.optimizers, optimizer.filters)
            optimizer = next(inner for inner, accepts in choices if accepts(tensor.name, like))
        if not _stock(optimizer, Optimizer, "init", "apply_gradients"):
            return Rule(optimizer, "tree")
        graph = self._graph(optimizer, tensor.shape, dtype)
        if graph == "tree":
            return Rule(optimizer, "tree")
        flat = (self._graph(optimizer, (n,), dtype) for n in (1, 1001, PIECE_ELEMENTS))
        same = graph != "tensor" and all(other == graph for other in flat)
        return Rule(optimizer, "elements" if same else "tensor")

    def _graph(self, optimizer: Optimizer, shape: tuple[int, ...], dtype: mx.Dtype) -> Hashable:
        key = (optimizer, shape, str(dtype))
        if key not in self._graphs:
            try:
                self._graphs[key] = _trace(optimizer, shape, dtype)
            except Exception:  # It reads values, or cannot be copied: run it as it is.
                self._graphs[key] = "tree"
        return self._graphs[key]


def _trace(original: Optimizer, shape: tuple[int, ...], dtype: mx.Dtype) -> Hashable:
    """The elementwise formula of an update and of the first state, or else "tensor" or "tree"."""
    optimizer = copy.deepcopy(original)
    shared = {k: v for k, v in optimizer.state.items() if isinstance(v, mx.array)}
    like = mx.zeros(shape, dtype)
    first = state_of(optimizer, like)
    settings = repr(vars(optimizer))
    key = random_key()
    alike = []

    def update(gradient: mx.array, parameter: mx.array, *rest: mx.array) -> list[mx.array]:
        optimizer.state.update(zip(shared, rest))
        state = dict(zip(first, rest[len(shared) :]))
        new, after = apply_single(optimizer, gradient, parameter, state)
        alike.append(_kinds(after) == _kinds(first) and new.shape == parameter.shape)
        results = [new, *(after[k] for k in first), *state_of(optimizer, parameter).values()]
        return [*(optimizer.state[k] for k in shared), *results]

    terms, elementwise = formula(update, like, like, *shared.values(), *first.values())
    optimizer.state.update(shared)
    unchanged = settings == repr(vars(optimizer))
    # Only the graph shows `self.state["count"] += 1`, which keeps the array's identity.
    untouched = all(terms[i] == input_term(2 + i) for i in range(len(shared)))
    if not (all(alike) and untouched and unchanged and random_key() is key):
        return "tree"
    return terms if elementwise and all(v.shape == shape for v in first.values()) else "tensor"


def _kinds(state: dict[str, mx.array]) -> dict[str, Any]:
    return {key: (value.shape, value.dtype) for key, value in state.items()}
