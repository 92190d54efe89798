"""Gradients of attention that Metal's fused kernel accepts, and then refuses to evaluate.

It has no sinks, and needs more than eight queries. One of MLX's switches takes the unfused path,
which keeps the attention scores for backward, and so is for only the runs that need it.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence

import mlx.core as mx

from .graph import Graph, Operation, can_read_graphs

_SWITCH = "MLX_SDPA_VJP_FALLBACK"
_MOST_REFUSED_TOKENS = 8
_SINKS = "with sinks"
_SHORT = f"on {_MOST_REFUSED_TOKENS} tokens or fewer"


def fused_attention_fails(parameter_names: Iterable[str], tokens: int | None = None) -> bool:
    """Whether a model with these parameters needs `unfused_attention` for rows of `tokens`."""
    if not _is_fused():
        return False
    if tokens is not None and tokens <= _MOST_REFUSED_TOKENS:
        return True
    return any("sink" in name.rpartition(".")[2] for name in parameter_names)


def unfused_attention() -> contextlib.AbstractContextManager[object]:
    """Around the tracing of gradients. It holds for this thread only."""
    scope: contextlib.AbstractContextManager[object] = mx.config.scoped_update(**{_SWITCH: 1})
    return scope


class AttentionCheck:
    """Names the switch before MLX raises, in a loop's own `mx.eval`, an error that does not.

    Reading a graph takes as long as tracing it, so only the first gradients after `arm` are read.
    """

    def __init__(self) -> None:
        self._armed = False

    def arm(self, parameter_names: Iterable[str], sees_backward: bool) -> None:
        self._armed = True
        # Otherwise a loop that accumulates would fail before it had shown us any gradient.
        if not sees_backward and fused_attention_fails(parameter_names):
            self._armed = False
            _name_the_cure(_SINKS)

    def read(self, gradients: Sequence[mx.array]) -> None:
        if not self._armed:
            return
        self._armed = False
        if not _is_fused() or not can_read_graphs():  # MLX's own error is then the only one.
            return
        for operation in _operations(Graph(gradients, given=[])):
            if kind := _refused_kind(operation):
                _name_the_cure(kind)
                return


def _is_fused() -> bool:
    on_metal = mx.metal.is_available() and mx.default_device().type == mx.gpu
    return on_metal and not mx.config.get(_SWITCH, 0)


def _operations(graph: Graph) -> Iterator[Operation]:
    pending = list(graph.outputs)
    seen: set[Operation] = set()
    while pending:
        operation = pending.pop().producer
        if operation is not None and operation not in seen:
            seen.add(operation)
            pending += operation.inputs
            yield operation


def _refused_kind(operation: Operation) -> str | None:
    if operation.name == "ScaledDotProductAttentionVJP":
        # Of its inputs, only the sinks are a vector.
        if any(len(value.shape) == 1 for value in operation.inputs):
            return _SINKS
    elif operation.name == "ScaledDotProductAttention":
        # Any call inside `mx.grad`, even a frozen model's, has a second output for backward.
        _, _, tokens, _ = operation.inputs[0].shape
        if len(operation.outputs) > 1 and tokens <= _MOST_REFUSED_TOKENS:
            return _SHORT
    return None


def _name_the_cure(kind: str) -> None:
    warnings.warn(
        f"Metal's fused kernel cannot take the gradient of attention {kind}. Set {_SWITCH}=1 in "
        f"the environment, or train inside `with mx.config.scoped_update({_SWITCH}=1):`.",
        RuntimeWarning,
        stacklevel=2,
    )
