"""A micro-batch as the losses take it, and the model's call on several."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_lm.compat.lower_blocks import starting_from
from sharded_optim.integration import Distinct, only_distinct, side_by_side

T = TypeVar("T")


class MicroBatch(NamedTuple):
    """Padded `inputs`, and columns that have an entry for each target."""

    inputs: mx.array
    # Where in the flattened inputs each is predicted. None if every place has one, in order.
    places: mx.array | None
    targets: mx.array
    # How many times it counts. It is 0 for one that only fills up the columns.
    weights: mx.array
    # The number of its bundle of sequences.
    owners: mx.array | None = None
    distinct: Distinct | None = None
    # The output of the frozen lower blocks, if it is known.
    lower: mx.array | None = None

    @classmethod
    def of(cls, tokens: mx.array, is_target: mx.array) -> "MicroBatch":
        return cls(tokens[:, :-1], None, tokens[:, 1:].reshape(-1), is_target[:, 1:].reshape(-1))

    def at_targets(self, x: mx.array) -> mx.array:
        """From an array with the inputs' first two axes, one row with an entry for each target."""
        flat = x.flatten(0, 1)
        return (flat if self.places is None else mx.take(flat, self.places, axis=0))[None]

    def through(self, function: Callable[[mx.array], T]) -> T:
        """`function` calls the model on the inputs, which then spares what it can."""
        with only_distinct(self.distinct), starting_from(self.lower):
            return function(self.inputs)


def shapes_in(batches: Sequence[object]) -> tuple[object, ...]:
    """Equal for batches that one trace of a step can serve."""
    return tuple(getattr(leaf, "shape", None) for leaf in dict(tree_flatten(batches)).values())


def through_together(
    model: Module, batches: Sequence[MicroBatch], function: Callable[[mx.array], T]
) -> list[T]:
    """Inside `as_call_of`. Several batches go through each unit together, which needs tiles."""
    return side_by_side(model, [partial(batch.through, function) for batch in batches])
