"""Reading a function's arithmetic from the events that `mx.export_function` reports."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

_ELEMENTWISE = frozenset(
    """Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh AsType BitwiseBinary
    BitwiseInvert Ceil Cos Cosh Divide Equal Erf ErfInv Exp Expm1 Floor Greater GreaterEqual Less
    LessEqual Log Log10 Log1p Log2 LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum
    Multiply NaNEqual Negative NotEqual Power Remainder Round Rsqrt Select Sigmoid Sign Sin Sinh
    Sqrt Square Subtract Tan Tanh""".split()  # noqa: SIM905
)
_TRANSPARENT = frozenset({"Broadcast", "Full", "Copy", "StopGradient"})


def input_term(index: int) -> int:
    return hash(("input", index))


def formula(function: Callable[..., Any], *arrays: mx.array) -> tuple[tuple[int, ...], bool]:
    """A hash of each output's graph without its shapes, and whether all is elementwise."""
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, function, *arrays)
    terms: dict[str, int] = {}
    outputs = []
    elementwise = True
    for event in events:
        if event["type"] == "inputs":
            terms |= {entry[0]: input_term(i) for i, entry in enumerate(event["inputs"])}
        elif event["type"] == "outputs":
            outputs = [entry[0] for entry in event["outputs"]]
        elif event["type"] == "constants":
            for name, value in event["constants"]:
                if value.ndim:
                    elementwise = False
                    terms[name] = 0
                else:
                    terms[name] = hash(f"{value.item()!r} {value.dtype}")
        elif event["type"] == "primitive":
            name = event["name"]
            inputs = [terms[entry[0]] for entry in event["inputs"]]
            if name not in _TRANSPARENT and name not in _ELEMENTWISE:
                elementwise = False
            term = hash((name, repr(event["arguments"]), *inputs))
            for entry in event["outputs"]:
                terms[entry[0]] = inputs[0] if name in _TRANSPARENT else term
    return tuple(terms[name] for name in outputs), elementwise
