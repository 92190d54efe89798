"""Running a model up to its first trained block, and from there on, as two calls."""

import contextlib
import io
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_optim.integration import wrapping

# Enough for the fused attention that a GPU would use. They are never computed.
_TRIAL_TOKENS = 12
_output: ContextVar[mx.array | None] = ContextVar("output", default=None)
_stops_at: ContextVar[int | None] = ContextVar("stops_at", default=None)


class _Reached(BaseException):
    """Stops the model's call with a block's output. No `except Exception` of a model sees it."""


def count_unreached(model: Any) -> int:
    """The frozen blocks at the bottom, which backward does not reach."""
    trained = [len(tree_flatten(block.trainable_parameters())) for block in model.layers]
    if sum(trained) != len(tree_flatten(model.trainable_parameters())):
        return 0  # The embedding may be among the rest.
    return next((index for index, count in enumerate(trained) if count), 0)


def count_skippable(model: Any) -> int:
    """Those blocks, if all that the rest needs of them is the last's output."""
    lower = model.layers[: count_unreached(model)]
    calls: list[int] = []
    outputs: dict[type, Any] = {}

    def marked(call: Callable[..., Any], block: Module, *args: Any, **kwargs: Any) -> Any:
        if not args:
            raise _Reached
        x = args[0]
        # A list or a cache could carry something from one block to another.
        is_plain = all(isinstance(a, mx.array | str | None) for a in (*args, *kwargs.values()))
        if type(block) not in outputs:
            outputs[type(block)] = call(*args, **kwargs)
        out = outputs[type(block)]
        if not (is_plain and isinstance(out, mx.array) and out.shape == x.shape and x.ndim == 3):
            raise _Reached
        calls.append(id(block))
        # No model uses this operation, so it shows where else an output is read.
        return mx.zeros_like(x) if block is lower[-1] else mx.arccosh(x)

    try:
        with wrapping(lower, marked):
            logits = model(mx.zeros((1, _TRIAL_TOKENS), mx.int32))
    except _Reached:
        return 0
    mx.export_to_dot(graph := io.StringIO(), logits)
    return len(lower) if calls == list(map(id, lower)) and "ArcCosh" not in graph.getvalue() else 0


def output_of(block: Module, forward: Callable[[], object]) -> mx.array:
    """Inside `skipping`: what the last of those blocks gives during `forward`."""
    token = _stops_at.set(id(block))
    try:
        forward()
    except _Reached as reached:
        output: mx.array = reached.args[0]
        return output
    finally:
        _stops_at.reset(token)
    raise RuntimeError("The model did not call its last frozen block.")


def skipping(blocks: list[Module]) -> contextlib.AbstractContextManager[None]:
    """Inside, these blocks follow `starting_from` and `output_of`."""

    def wrapper(call: Callable[..., Any], block: Module, *args: Any, **kwargs: Any) -> Any:
        if (output := _output.get()) is not None:
            return output if block is blocks[-1] else args[0]
        out = call(*args, **kwargs)
        if _stops_at.get() == id(block):
            raise _Reached(out)
        return out

    return wrapping(blocks, wrapper)


@contextlib.contextmanager
def starting_from(output: mx.array | None) -> Iterator[None]:
    """Around a model's call: the skipped blocks' output for its batch, if that is known."""
    token = _output.set(output)
    try:
        yield
    finally:
        _output.reset(token)
