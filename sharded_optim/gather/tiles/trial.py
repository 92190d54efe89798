"""A guard for blocks of the user's own: a few tokens, whole and by rows, must give the same.

It catches a block that plainly mixes rows, and proves nothing about larger batches. It runs on
made-up weights of the true shapes, since the real ones may be on other ranks, or be the valueless
inputs of a step that is being compiled. They are float32, so that a faint interaction is not lost
in rounding.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Dropout, Dropout2d, Dropout3d, Module

from ...compat.arrays import is_float, random_key
from ...compat.transforms import Arrays
from ...layout.surroundings import Surroundings
from ..functional.blueprint import Blueprint, Hole, empty_module
from ..functional.call import Call
from .running import Cuts

# Metal's fused attention has no gradient on 8 tokens or fewer.
_ROWS, _TOKENS = 3, 12
# A longer axis, if it is neither an array's first nor its last, is taken to count tokens.
_MOST_HEADS = 128
_TOLERANCE = 1e-4
# The dtypes of quantized values and of their exponents.
_PACKED = (mx.uint32, mx.uint8)
_assumed = ContextVar("assumed", default=False)


@contextlib.contextmanager
def trials_assumed() -> Iterator[None]:
    """For a planner, which evaluates nothing: every trial counts as passed."""
    token = _assumed.set(True)
    try:
        yield
    finally:
        _assumed.reset(token)


def trials_are_assumed() -> bool:
    return _assumed.get()


class Trials:
    """Remembers each verdict for as long as the block, its code and its arguments are alike."""

    def __init__(self, model: Module) -> None:
        self._verdicts: dict[Any, tuple[str, Surroundings]] = {}
        # Masks and tables decide what a block mixes, so they must be real. They are taken now,
        # before they are sharded or become the inputs of a compiled step.
        blueprint = Blueprint(model)
        self._buffers = {
            (id(hole.module), hole.key): array
            for hole, array in zip(blueprint.holes, blueprint.pop_arrays())
            if _is_buffer(hole, array)
        }

    def why_not(self, call: Call, inputs: Arrays, weights: Arrays, cuts: Cuts) -> str:
        """Empty if cutting a small batch by rows changes nothing."""
        if trials_are_assumed():
            return ""
        shapes = _short_shapes(inputs, cuts)
        kinds = [(shape, str(a.dtype)) for shape, a in zip(shapes, inputs)]
        kinds += [(a.shape, str(a.dtype)) for a in weights]
        places = [(id(hole.module), hole.key) for hole in call.module.holes]
        # Blocks that are alike share a verdict, unless each has buffers of its own.
        own_buffers = [place for place in places if place in self._buffers]
        signature = [call.method, *call.module.signature, *call.arguments.signature]
        key = (cuts.inputs, *signature, *kinds, *own_buffers)
        if key not in self._verdicts or not self._verdicts[key][1].unchanged():
            generator = np.random.default_rng(0)
            inputs = [_made_up_input(shape, a.dtype, generator) for shape, a in zip(shapes, inputs)]
            weights = [self._for_trial(p, w, generator) for p, w in zip(places, weights)]
            # An M5 would round the operands of large float32 products, and not of small ones.
            with mx.config.scoped_update(MLX_ENABLE_TF32=0):
                verdict = _compare(call, inputs, weights, cuts.inputs, generator)
            self._verdicts[key] = verdict, call.surroundings
        return self._verdicts[key][0]

    def _for_trial(
        self, place: tuple[int, Any], weight: mx.array, generator: np.random.Generator
    ) -> mx.array:
        real = self._buffers.get(place)
        if real is None or real.shape != weight.shape:
            return _made_up_weight(weight, place[1], generator)
        return real.astype(mx.float32) if is_float(real) else real


def _is_buffer(hole: Hole, array: mx.array) -> bool:
    """Whether a module holds it as a mask or a table, and not as a weight."""
    if hole.module is None:
        return False
    return not hole.is_parameter or not (is_float(array) or array.dtype in _PACKED)


def _short_shapes(inputs: Arrays, cuts: Cuts) -> list[tuple[int, ...]]:
    """A few rows, and a few tokens on every axis that has the length of a row."""
    first = next(inputs[index] for index in sorted(cuts.inputs) if is_float(inputs[index]))
    lengths = set(first.shape[1:-1][:1])
    lengths |= {size for array in inputs for size in array.shape[1:-1] if size > _MOST_HEADS}
    shapes = []
    for index, array in enumerate(inputs):
        shape = [min(size, _TOKENS) if size in lengths else size for size in array.shape]
        if index in cuts.inputs:
            shape[0] = _ROWS
        if array.ndim > 1 and array.shape[1:] == first.shape[1:]:
            shape[-1] = array.shape[-1]  # The model's width, even if a row is as long.
        shapes.append(tuple(shape))
    return shapes


def _compare(
    call: Call,
    inputs: Arrays,
    weights: Arrays,
    with_rows: frozenset[int],
    generator: np.random.Generator,
) -> str:
    # Any later cut might fall just between two of the groups within which a block mixes rows.
    cuts = Cuts(0, [slice(0, 1), slice(1, _ROWS)], with_rows)
    live = [index for index in sorted(with_rows) if is_float(inputs[index])]

    def run(given: Arrays) -> list[mx.array]:
        return Blueprint(call(given, weights, _without_dropout)).pop_arrays()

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
        if any(output.shape[:1] != (_ROWS,) for output in outputs):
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


def _without_dropout(kind: type, original: Module) -> Any:
    if kind in (Dropout, Dropout2d, Dropout3d):
        kind = type(kind.__name__, (kind,), {"__call__": lambda _, x: x})
    return empty_module(kind, original)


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
