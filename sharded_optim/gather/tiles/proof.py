"""Showing, on a few tokens, that a call gives in tiles the outputs and gradients of the whole.

It runs on made-up weights of the true shapes, since the real ones may be the valueless inputs of a
step that is being compiled. They are float32, so that a faint interaction is not lost in rounding.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Dropout, Dropout2d, Dropout3d

from ...compat.arrays import is_float, random_key
from ...compat.transforms import Arrays
from ...layout.surroundings import Surroundings
from ..replay import call as call_method
from .blueprint import Blueprint
from .call import Call
from .running import Cuts

# Metal's fused attention has no gradient on 8 tokens or fewer.
_ROWS, _TOKENS = 3, 12
_TOLERANCE = 1e-4
_assumed = ContextVar("assumed", default=False)


@contextlib.contextmanager
def proofs_assumed() -> Iterator[None]:
    """For a planner, which evaluates nothing."""
    token = _assumed.set(True)
    try:
        yield
    finally:
        _assumed.reset(token)


def proofs_are_assumed() -> bool:
    return _assumed.get()


class Proofs:
    """Remembers each verdict for as long as the module, its code and its arguments are alike."""

    def __init__(self) -> None:
        self._verdicts: dict[Any, tuple[str, Surroundings]] = {}

    def why_not(self, call: Call, inputs: Arrays, weights: Arrays, cuts: Cuts) -> str:
        """Empty if cutting these inputs along this axis changes nothing."""
        if proofs_are_assumed():
            return ""
        shapes = _short_shapes(inputs, cuts)
        kinds = [(shape, str(a.dtype)) for shape, a in zip(shapes, inputs)]
        kinds += [(a.shape, str(a.dtype)) for a in weights]
        signature = [call.method, *call.module.signature, *call.arguments.signature]
        key = (cuts.axis, cuts.inputs, *signature, *kinds)
        if key not in self._verdicts or not self._verdicts[key][1].unchanged():
            self._verdicts[key] = _prove(call, inputs, shapes, weights, cuts), call.surroundings
        return self._verdicts[key][0]


def _short_shapes(inputs: Arrays, cuts: Cuts) -> list[tuple[int, ...]]:
    """A few rows, and a few tokens if it is plain which axes count those."""
    first = inputs[min(cuts.inputs)]
    rows, tokens = first.shape[0], first.shape[1] if first.ndim > 2 else None
    long, short = [], []
    for index, array in enumerate(inputs):
        shape = [_ROWS, *array.shape[1:]] if index in cuts.inputs else list(array.shape)
        long.append(tuple(shape))
        if tuple(array.shape[:2]) == (rows, tokens) and index in cuts.inputs:
            shape[1] = _TOKENS
        elif tuple(array.shape[-2:]) == (tokens, tokens):
            shape[-2:] = _TOKENS, _TOKENS
        elif tokens in shape:
            continue
        short.append(tuple(shape))
    return short if len(short) == len(long) else long


def _prove(
    call: Call, inputs: Arrays, shapes: Sequence[tuple[int, ...]], weights: Arrays, cuts: Cuts
) -> str:
    generator = np.random.default_rng(0)
    weights = [
        _made_up_weight(w, hole.key, generator) for w, hole in zip(weights, call.module.holes)
    ]
    inputs = [_made_up_input(shape, a.dtype, generator) for shape, a in zip(shapes, inputs)]
    size = inputs[min(cuts.inputs)].shape[cuts.axis]
    # Any later cut might fall just between two of the groups within which a module mixes tokens.
    cuts = Cuts(cuts.axis, [slice(0, 1), slice(1, size)], cuts.inputs)
    live = [index for index in sorted(cuts.inputs) if is_float(inputs[index])]

    def run(given: Arrays) -> list[mx.array]:
        module = call.module.build(weights, _without_dropout)
        out = call_method(call.method, module, call.arguments.build(given))
        return Blueprint(out).pop_arrays()

    def whole(*primals: mx.array) -> list[mx.array]:
        return run([dict(zip(live, primals)).get(i, array) for i, array in enumerate(inputs)])

    def tiled(*primals: mx.array) -> list[mx.array]:
        given = [dict(zip(live, primals)).get(i, array) for i, array in enumerate(inputs)]
        parts = [run(cuts.of_inputs(given, tile)) for tile in cuts.slices]
        return [cuts.join(column) for column in zip(*parts)]

    key = random_key()
    before = copy.copy(key)
    try:
        primals = [inputs[index] for index in live]
        outputs = whole(*primals)
        if random_key() is not key:
            return "it draws random numbers other than dropout's"
        if any(output.shape[cuts.axis : cuts.axis + 1] != (size,) for output in outputs):
            return "it returns an array that does not follow its input's shape"
        cotangents = [_made_up_input(out.shape, out.dtype, generator) for out in outputs]
        wanted, got = (mx.vjp(function, primals, cotangents) for function in (whole, tiled))
        verdicts = [_close(a, b) for part in (0, 1) for a, b in zip(got[part], wanted[part])]
        equal = mx.all(mx.stack(verdicts)).item()
    except Exception as error:  # The model's code may raise anything on inputs that we made up.
        return f"it cannot run on a part of its input ({type(error).__name__}: {error})"
    finally:
        if random_key() is not key:
            random_key()[...] = before
    return "" if equal else "one row's result depends on the others, or on its place"


def _close(got: mx.array, wanted: mx.array) -> mx.array:
    if got.shape != wanted.shape:
        return mx.array(False)
    # Only the order of a product's sums may differ. NaN or all zeros would prove nothing.
    return mx.abs(got - wanted).max() < _TOLERANCE * mx.abs(wanted).max()


def _without_dropout(kind: type) -> type:
    if kind in (Dropout, Dropout2d, Dropout3d):
        return type(kind.__name__, (kind,), {"__call__": lambda _, x: x})
    return kind


def _made_up_weight(weight: mx.array, key: Any, generator: np.random.Generator) -> mx.array:
    """A matrix is a column times a row, which is quick to make at any size."""
    shape = tuple(weight.shape)
    if weight.dtype == mx.uint32 and shape:  # Quantized values.
        return mx.broadcast_to(
            mx.array(generator.integers(2**32, size=shape[-1]), mx.uint32), shape
        )
    if not is_float(weight):  # A byte is a scale's exponent, and anything else may be an index.
        return mx.full(shape, 120 if weight.dtype == mx.uint8 else 0, weight.dtype)
    if len(shape) < 2:  # Positive, since its root or its logarithm may be taken.
        return mx.array(generator.uniform(0.5, 1.5, shape), mx.float32)
    column = mx.array(generator.uniform(-1, 1, (*shape[:-1], 1)), mx.float32)
    row = generator.uniform(-2, 2, shape[-1]) / math.sqrt(max(1, shape[-1]))
    # These multiply whole numbers of several bits, one for each group of inputs.
    return column * mx.array(row / 64 if key in ("scales", "biases") else row, mx.float32)


def _made_up_input(
    shape: Sequence[int], dtype: mx.Dtype, generator: np.random.Generator
) -> mx.array:
    if mx.issubdtype(dtype, mx.floating):
        return mx.array(generator.normal(size=shape), mx.float32)
    if dtype == mx.bool_:
        ones = mx.ones(shape, mx.bool_)
        return mx.tril(ones) if len(shape) > 1 and shape[-1] == shape[-2] else ones
    return mx.array(generator.integers(2, size=shape)).astype(dtype)
