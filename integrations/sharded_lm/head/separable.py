"""Whether a head treats each token alone, read from the operations that it makes on a whole batch.

Nothing is computed, so the answer is the same for any values, in a plan and on every GPU. Any
operation that is not listed here counts as one that may mix tokens.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import mlx.core as mx

from sharded_lm.head.twin import Head

_ELEMENTWISE = frozenset(
    {"Add", "Subtract", "Multiply", "Divide", "Power", "Maximum", "Minimum", "LogAddExp"}
    | {"Negative", "Abs", "Square", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sin", "Cos"}
    | {"Tanh", "Sigmoid", "Erf", "Select", "Less", "LessEqual", "Greater", "GreaterEqual"}
    | {"AsType", "Contiguous", "Copy", "Full", "StopGradient"}
)
# These keep the order of the elements.
_RESHAPES = frozenset({"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims"})
# These work along the last axis of their first input.
_ALONG_LAST_AXIS = frozenset(
    {"Matmul", "AddMM", "QuantizedMatmul", "RMSNorm", "LayerNorm", "Softmax", "Hadamard"}
)
_MIXES = "its head's logits for one token may depend on the others, or on its place"


class _Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype


class _Operation(NamedTuple):
    kind: str
    inputs: list[_Array]
    output: _Array
    arguments: list[Any]


class _Mixes(Exception):
    """Names the operation that may mix tokens."""


def why_inseparable(head: Head) -> str:
    """Empty if the head gives any chunk of tokens the logits that it gives them in the batch."""
    rows, length, *_ = head.hidden.shape
    try:
        # A number that is made from the batch's shape would be another in a chunk.
        if _steps(head, rows, length) != _steps(head, 1, 2):
            return f"{_MIXES}: it reads the batch's shape"
    except _Mixes as operation:
        return f"{_MIXES}: it uses {operation}"
    except Exception as error:  # From the model's code, or MLX's on what it cannot export.
        return f"its head cannot be traced by itself ({type(error).__name__}: {error})"
    return ""


def _steps(head: Head, rows: int, length: int) -> Counter[str]:
    """What the head does to each token of such a batch, in words that do not name its shape."""

    def logits(hidden: mx.array, inputs: mx.array, *weights: mx.array) -> Any:
        return head(hidden, inputs, dict(zip(head.weights, weights)))

    hidden = mx.zeros((rows, length, *head.hidden.shape[2:]), head.hidden.dtype)
    inputs = mx.zeros((rows, length), head.inputs.dtype)
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, logits, hidden, inputs, *head.weights.values())
    latest = {event["type"]: event for event in events}
    (hidden_name, *_), (inputs_name, *_), *_ = latest["inputs"]["inputs"]
    flow = _Flow(rows * length, {hidden_name, inputs_name})
    steps = Counter(repr(value.tolist()) for _, value in latest["constants"]["constants"])
    for event in (event for event in events if event["type"] == "primitive"):
        if len(event["outputs"]) != 1:
            raise _Mixes(event["name"])
        given, (output,) = ([_Array(*one) for one in event[key]] for key in ("inputs", "outputs"))
        if step := flow.follow(_Operation(event["name"], given, output, event["arguments"])):
            steps[step] += 1
    (result,) = (_Array(*one) for one in latest["outputs"]["outputs"])
    if result.name not in flow.of_tokens or result.shape[:-1] != (rows, length):
        raise _Mixes("logits of another shape than its input's")
    return steps


class _Flow:
    """Follows the tokens through the operations.

    In an array `of_tokens`, each token has a run of elements of its own, in the batch's order.
    """

    def __init__(self, tokens: int, of_tokens: set[str]) -> None:
        self._tokens, self.of_tokens = tokens, of_tokens
        # Vectors and scalars that have been broadcast, such as a bias, and what is made of them.
        self._repeated: set[str] = set()

    def follow(self, operation: _Operation) -> str:
        """The operation in words, or "" if it only lays values out in another shape."""
        kind, inputs, output, arguments = operation
        if any(array.name in self.of_tokens for array in inputs):
            if not self._keeps_tokens_apart(operation):
                raise _Mixes(kind)
            self.of_tokens.add(output.name)
            if kind == "Slice":
                arguments = [bounds[-1] for bounds in arguments]
            elif kind == "Reduce":
                arguments = arguments[:1]
        elif kind in _ELEMENTWISE | {"Broadcast"} and all(map(self._is_repeated, inputs)):
            self._repeated.add(output.name)
        else:
            return repr([kind, arguments, [array.shape for array in inputs]])
        return "" if kind in _RESHAPES | {"Broadcast"} else repr([kind, arguments])

    def _keeps_tokens_apart(self, operation: _Operation) -> bool:
        kind, (first, *others), output, arguments = operation
        if kind in _RESHAPES:
            return True
        # The last axis must lie within a token.
        vectors = math.prod(output.shape[:-1])
        if vectors % self._tokens:
            return False
        if kind in _ELEMENTWISE:
            return all(map(self._fits_any_token, operation.inputs))
        if first.name not in self.of_tokens or math.prod(first.shape[:-1]) != vectors:
            return False
        if kind == "AddMM" and not self._fits_any_token(others.pop()):
            return False
        if kind in _ALONG_LAST_AXIS:
            return all(a.name not in self.of_tokens and len(a.shape) <= 2 for a in others)
        if kind == "Slice":
            *_, strides = arguments
            return all(stride == 1 for stride in strides)
        # With as many vectors as before, these can only have changed the last axis.
        return kind in ("Broadcast", "Reduce")

    def _fits_any_token(self, array: _Array) -> bool:
        return array.name in self.of_tokens or self._is_repeated(array)

    def _is_repeated(self, array: _Array) -> bool:
        """Whether it is the same vector all along its other axes."""
        return array.name in self._repeated or math.prod(array.shape[:-1]) == 1
