"""Making calls a tile at a time, in forward and again in backward, with one set of weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import mlx.core as mx

from ...compat.arrays import is_float, random_key
from ...compat.scheduling import depends, link_after, paced
from ...compat.transforms import Arrays, with_vjp
from ..distinct import Distinct, only_distinct
from ..functional.effects import drawing_from

# A GPU queues only so much work. With this many elements in its input a tile is most of that, so a
# pause before it would save little memory.
_LARGE_TILE = 3_000_000


@dataclass(frozen=True)
class Cuts:
    """How a call is cut. Its other inputs go whole to every tile."""

    axis: int = 0
    slices: Sequence[slice] = (slice(None),)
    inputs: frozenset[int] = frozenset()  # The indices of those that are cut. All outputs are.

    @classmethod
    def evenly(cls, axis: int, size: int, most: int, inputs: frozenset[int]) -> "Cuts":
        count = -(-size // most)
        edges = [size * index // count for index in range(count + 1)]
        return cls(axis, [slice(a, b) for a, b in pairwise(edges)], inputs)

    def part(self, array: mx.array, tile: slice) -> mx.array:
        return array if len(self.slices) == 1 else array[(slice(None),) * self.axis + (tile,)]

    def of_inputs(self, inputs: Arrays, tile: slice) -> list[mx.array]:
        return [self.part(a, tile) if i in self.inputs else a for i, a in enumerate(inputs)]

    def join(self, parts: Arrays) -> mx.array:
        return parts[0] if len(parts) == 1 else mx.concatenate(list(parts), self.axis)


@dataclass
class Task:
    """One call: `function(inputs, weights)` gives its outputs."""

    function: Callable[[Arrays, Arrays], list[mx.array]]
    cuts: Cuts
    # For each tile, which of its tokens need computing, if not all.
    distincts: Sequence[Distinct | None]
    # For each tile, the random key before it, if it drew from that.
    keys: list[mx.array | None] = field(default_factory=list)


def in_tiles(
    tasks: Sequence[Task],
    inputs: Sequence[Arrays],
    weights: Arrays,
    trained: Sequence[int],
    weights_again: Callable[[Arrays, mx.array], Arrays] = lambda weights, _: weights,
) -> list[list[mx.array]]:
    """Each task's outputs. Backward keeps only the inputs, and computes the tiles again.

    Only the `trained` weights get gradients. Backward uses `weights_again(weights, link)`, where
    `link` is ready when the outputs' gradients are.
    """
    outputs = _forward(tasks, inputs, weights)
    input_counts, output_counts = list(map(len, inputs)), list(map(len, outputs))

    def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
        *inputs, weights = _grouped(primals, [*input_counts, len(primals) - sum(input_counts)])
        link = link_after([cotangent for cotangent in cotangents if is_float(cotangent)])
        backward = _Backward(weights_again(weights, link), trained, link)
        to_inputs = []
        for task, own, to_outputs in zip(tasks, inputs, _grouped(cotangents, output_counts)):
            to_inputs += backward.through(task, own, to_outputs)
        # The block before this one waits for all, so that no tile's activations outlive it.
        to_inputs = depends(to_inputs, list(backward.totals.values()) or [link])
        return [*to_inputs, *backward.to_weights(weights)]

    primals = [*(array for own in inputs for array in own), *weights]
    results = with_vjp(primals, [array for own in outputs for array in own], vjp)
    return _grouped(results, output_counts)


def _forward(
    tasks: Sequence[Task], inputs: Sequence[Arrays], weights: Arrays
) -> list[list[mx.array]]:
    outputs, previous = [], list[mx.array]()
    for task, own in zip(tasks, inputs):
        parts = []
        for tile, distinct in zip(task.cuts.slices, task.distincts):
            given: Arrays = task.cuts.of_inputs(own, tile)
            held = weights
            if previous:
                given, held = _after(link_after(previous), given, weights)
            key = random_key()
            before = copy.copy(key)
            with only_distinct(distinct):
                previous = task.function(given, held)
            task.keys.append(None if random_key() is key else before)
            parts.append(previous)
        outputs.append([task.cuts.join(column) for column in zip(*parts)])
    return outputs


class _Backward:
    """Takes the tiles in turn. `totals` has the sums of the weights' gradients so far."""

    def __init__(self, weights: Arrays, trained: Sequence[int], link: mx.array) -> None:
        self._weights, self._trained, self._link = weights, trained, link
        self.totals: dict[int, mx.array] = {}

    def through(self, task: Task, inputs: Arrays, cotangents: Arrays) -> list[mx.array]:
        """The gradients of the task's inputs."""
        cuts, parts = task.cuts, dict[int, list[mx.array]]()
        for tile, key, distinct in zip(cuts.slices, task.keys, task.distincts):
            own = [cuts.part(cotangent, tile) for cotangent in cotangents if is_float(cotangent)]
            with drawing_from(key), only_distinct(distinct):
                to_inputs = self._tile(task, cuts.of_inputs(inputs, tile), own)
            for index, gradient in to_inputs.items():
                if index in parts and index not in cuts.inputs:
                    to_inputs[index] = gradient = parts[index].pop() + gradient
                parts.setdefault(index, []).append(gradient)
            self._link = link_after([*to_inputs.values(), *self.totals.values()])
        return [
            cuts.join(parts[index]) if index in parts else mx.zeros_like(array)
            for index, array in enumerate(inputs)
        ]

    def to_weights(self, weights: Arrays) -> list[mx.array]:
        return [
            self.totals[index].astype(weight.dtype)
            if index in self.totals
            else mx.zeros_like(weight)
            for index, weight in enumerate(weights)
        ]

    def _tile(self, task: Task, inputs: Arrays, cotangents: Arrays) -> dict[int, mx.array]:
        inputs, weights = _after(self._link, inputs, self._weights)
        count = len(inputs)
        live = [index for index, array in enumerate(inputs) if is_float(array)]
        wanted = {*live, *(count + index for index in self._trained)}

        def function(*primals: mx.array) -> list[mx.array]:
            arrays = [a if i in wanted else mx.stop_gradient(a) for i, a in enumerate(primals)]
            return [out for out in task.function(arrays[:count], arrays[count:]) if is_float(out)]

        # Every array goes in as a primal. MLX would search all that leads to any other, for each
        # tile, and tracing would take time that grows with the square of their number.
        _, gradients = mx.vjp(function, [*inputs, *weights], list(cotangents))
        for index in self._trained:
            gradient = gradients[count + index]
            if index in self.totals:
                gradient = self.totals[index].astype(mx.float32) + gradient
            self.totals[index] = gradient
        return {index: gradients[index] for index in live}


def _after(link: mx.array, inputs: Arrays, weights: Arrays) -> tuple[Arrays, Arrays]:
    """Both, once what leads to `link` is freed. So nothing of a tile is computed early."""
    # The first array decides the stream, which must be compute's and not the transfers'.
    arrays = [mx.stop_gradient(inputs[0]), *inputs[1:], *weights]
    fills_the_queue = mx.default_device().type == mx.gpu and inputs[0].size >= _LARGE_TILE
    arrays = depends(arrays, [link if fills_the_queue else paced(link)])
    return arrays[: len(inputs)], arrays[len(inputs) :]


def _grouped(arrays: Arrays, counts: Sequence[int]) -> list[list[mx.array]]:
    remaining = iter(arrays)
    return [[next(remaining) for _ in range(count)] for count in counts]
