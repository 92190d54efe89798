"""Finding out how much of a parameter an optimizer must see at once."""

import copy
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
from mlx.optimizers.optimizers import MultiOptimizer, Optimizer
from mlx.utils import tree_unflatten

from .layout import PIECE_ELEMENTS, Tensor
from .units import flatten
from .workarounds import random_key, set_random_key, value_of

# The key under which our arrays hang in an optimizer's state and on a model.
STATE_KEY = "_sharded"

_ELEMENTWISE = frozenset(
    """Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh AsType BitwiseBinary
    BitwiseInvert Ceil Cos Cosh Divide Equal Erf ErfInv Exp Expm1 Floor Greater GreaterEqual Less
    LessEqual Log Log10 Log1p Log2 LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum
    Multiply NaNEqual Negative NotEqual Power Remainder Round Rsqrt Select Sigmoid Sign Sin Sinh
    Sqrt Square Subtract Tan Tanh""".split()  # noqa: SIM905
)
_TRANSPARENT = frozenset({"Broadcast", "Full", "Copy", "StopGradient"})


@dataclass(frozen=True)
class Rule:
    """An optimizer and what it is handed: any run of elements, whole tensors, or all at once."""

    optimizer: Optimizer
    needs: Literal["elements", "tensor", "tree"]


def _stock(optimizer: Optimizer, base: type, *methods: str) -> bool:
    return all(
        getattr(getattr(optimizer, name), "__func__", None) is getattr(base, name)
        for name in methods
    )


def _is_multi(optimizer: Optimizer) -> bool:
    return _stock(optimizer, MultiOptimizer, "init", "apply_gradients")


def leaves(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The optimizers that do the arithmetic."""
    if isinstance(optimizer, MultiOptimizer) and _is_multi(optimizer):
        for inner in optimizer.optimizers:
            yield from leaves(inner)
    else:
        yield optimizer


def own_state(optimizer: Optimizer) -> dict[str, Any]:
    return {key: value for key, value in optimizer.state.items() if key != STATE_KEY}


def check_optimizer(optimizer: Optimizer) -> None:
    for leaf in leaves(optimizer):
        name = type(leaf).__name__
        if STATE_KEY in leaf.state:
            raise ValueError(f"This {name} is already wrapped. Make a new one for each model.")
        if "step" in leaf.state and leaf.step.item():
            raise ValueError(
                f"This {name} has already stepped, and its state would be lost. Wrap a new "
                "optimizer, and use load_checkpoint to continue a sharded run."
            )
    if not _stock(optimizer, Optimizer, "update"):
        raise ValueError(
            f"{type(optimizer).__name__} overrides `update`, which needs the whole model. Move "
            "that logic into `apply_gradients` or `apply_single`."
        )


def state_of(optimizer: Optimizer, parameter: mx.array) -> dict[str, Any]:
    """The flat initial state for one parameter."""
    state: dict[str, Any] = {}
    optimizer.init_single(parameter, state)
    return flatten(state)


def apply_single(
    optimizer: Optimizer, gradient: mx.array, parameter: mx.array, flat: dict[str, mx.array]
) -> tuple[mx.array, dict[str, mx.array]]:
    state: Any = tree_unflatten(list(flat.items())) if flat else {}
    return optimizer.apply_single(gradient, parameter, state), flatten(state)


class Rules:
    """Reads each optimizer's graph. A numeric trial would miss a branch that it did not take."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._graphs: dict[Hashable, Hashable] = {}

    def assign(self, masters: dict[Tensor, mx.Dtype]) -> dict[Tensor, Rule]:
        """A rule for each parameter, given the dtype of its master."""
        key = value_of(random_key())
        rules = {tensor: self._rule(tensor, dtype) for tensor, dtype in masters.items()}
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
        flat = (self._graph(optimizer, (n,), dtype) for n in (2, 1000, PIECE_ELEMENTS))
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
    """The elementwise formula of a first and a later update, or else "tensor" or "tree"."""
    optimizer = copy.deepcopy(original)
    shared = {k: v for k, v in optimizer.state.items() if isinstance(v, mx.array)}
    like = mx.zeros(shape, dtype)
    first = state_of(optimizer, like)
    settings = repr({k: v for k, v in vars(optimizer).items() if k != "_state"})
    key, isolated = random_key(), []

    def update(gradient: mx.array, parameter: mx.array, *rest: mx.array) -> list[mx.array]:
        optimizer.state.update(zip(shared, rest))
        before = dict(optimizer.state)
        state = dict(zip(first, rest[len(shared) :]))
        new, after = apply_single(optimizer, gradient, parameter, state)
        isolated.append(
            all(before.get(k) is v for k, v in optimizer.state.items())
            and _kinds(after) == _kinds(first)
            and new.shape == parameter.shape
        )
        return [new, *(after[k] for k in first), *state_of(optimizer, parameter).values()]

    events: list[dict[str, Any]] = []
    mx.export_function(events.append, update, like, like, *shared.values(), *first.values())
    unchanged = settings == repr({k: v for k, v in vars(optimizer).items() if k != "_state"})
    if not (all(isolated) and unchanged and random_key() is key):
        return "tree"
    if any(value.shape != shape for value in first.values()):
        return "tensor"
    return _formula(events) or "tensor"


def _kinds(state: dict[str, mx.array]) -> dict[str, Any]:
    return {key: (value.shape, value.dtype) for key, value in state.items()}


def _formula(events: list[dict[str, Any]]) -> Hashable:
    """The exported graph without its shapes, or None if any operation is not elementwise."""
    terms: dict[str, int] = {}
    outputs = []
    for event in events:
        if event["type"] == "inputs":
            terms |= {entry[0]: hash(("input", i)) for i, entry in enumerate(event["inputs"])}
        elif event["type"] == "outputs":
            outputs = [entry[0] for entry in event["outputs"]]
        elif event["type"] == "constants":
            if any(value.ndim for _, value in event["constants"]):
                return None
            terms |= {name: hash(f"{v.item()!r} {v.dtype}") for name, v in event["constants"]}
        elif event["type"] == "primitive":
            inputs = [terms[entry[0]] for entry in event["inputs"]]
            if event["name"] not in _TRANSPARENT | _ELEMENTWISE:
                return None
            term = hash((event["name"], repr(event["arguments"]), *inputs))
            terms[event["outputs"][0][0]] = inputs[0] if event["name"] in _TRANSPARENT else term
    return tuple(terms[name] for name in outputs)
