"""The memory that evaluating some lazy arrays will take, where no gradient is involved."""

from collections.abc import Sequence

import mlx.core as mx

from ..compat.graph import Graph, Value
from .lifetimes import Lifetimes


def added_bytes(
    outputs: Sequence[mx.array],
    rounds: Sequence[Sequence[mx.array]] = (),
    kept: Sequence[mx.array] = (),
    given_up: Sequence[mx.array] = (),
) -> int:
    """The most that is added to memory while each of `rounds` is evaluated, and then `outputs`.

    `kept` and `given_up` count as evaluated. The latter are freed after their last use.
    """
    graph = Graph([*outputs, *(array for arrays in rounds for array in arrays)], [*kept, *given_up])
    evaluations: list[list[Value]] = []
    for arrays in rounds:
        # A round is awaited once the next is queued. With an empty one next, that is at once.
        evaluations += [[graph.value(array) for array in arrays], []]
    played = Lifetimes([graph.value(array) for array in (*outputs, *kept)], (), evaluations)
    return max(played.growth(played.buffers))
