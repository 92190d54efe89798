"""What a step's operations have to compute, whatever the machine."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..compat.graph import Operation, Value
from .order import ancestors

_PRODUCTS = {"Matmul", "AddMM", "BlockMaskedMM"}
_QUANTIZED = {"QuantizedMatmul", "GatherQMM"}
# A name such as "CompiledSigmoidMultiply" lists the operations that were fused.
_CURVES = re.compile("Sigmoid|Exp(?!and)|Log(?!ical)|Tanh|Erf|Power|Sin|Cos")
_SOFTMAXES = {"Softmax", "LogSumExp"}
_LOOKUPS = {"Gather", "GatherAxis"}
# Only `awaited` joins so many copies of one array.
_PARTS_OF_A_PAUSE = 100


class Task(NamedTuple):
    """One kernel. It takes the time of its arithmetic, or of moving its bytes if that is longer."""

    kind: str  # One of `speeds.KINDS`.
    itemsize: int
    amount: float  # The FLOPs of a product, or else elements.
    nbytes: int


Tasks = dict[Task, float]  # How many of each.


@dataclass
class Work:
    """That of one gradient pass, and of the update."""

    forward: Tasks = field(default_factory=dict)
    backward: Tasks = field(default_factory=dict)
    # Forward and backward of whatever has the vocabulary's size. No transfer is beside most of it.
    head: Tasks = field(default_factory=dict)
    update: Tasks = field(default_factory=dict)
    # The pass's nodes, which the host builds and queues, and its waits for the GPU.
    nodes: float = 0
    pauses: float = 0
    # The same for the update.
    update_nodes: float = 0
    update_pauses: float = 0


def task_of(operation: Operation, stored: Sequence[int], in_place: bool) -> Task:
    """`stored` has the bytes of each input and output, which for a broadcast are few."""
    name, inputs, out = operation.name, operation.inputs, operation.outputs[0]
    elements, nbytes = math.prod(out.shape), sum(stored)
    if name in _PRODUCTS:
        return Task("product", out.itemsize, 2 * elements * inputs[0].shape[-1], nbytes)
    if name == "GatherMM":
        return Task("experts", out.itemsize, 2 * elements * inputs[0].shape[-1], nbytes)
    if name == "SegmentedMM":
        return Task("product", out.itemsize, 2 * math.prod(inputs[0].shape) * out.shape[-1], nbytes)
    if name in _QUANTIZED:
        return Task(_quantized(operation), out.itemsize, 2 * elements * inputs[0].shape[-1], nbytes)
    if name.startswith("ScaledDotProductAttention"):
        # Two products, or five for the gradient, of which a causal mask spares half.
        products = 5 if name.endswith("VJP") else 2
        flops = products * math.prod(inputs[0].shape) * inputs[1].shape[2]
        return Task("product", out.itemsize, flops, nbytes)
    if name in _LOOKUPS:
        nbytes = 2 * out.nbytes
    elif in_place and name.startswith(("Scatter", "SliceUpdate")):
        nbytes = 3 * inputs[-1].nbytes
    if name in _SOFTMAXES:
        return Task("softmax", out.itemsize, math.prod(inputs[0].shape), nbytes)
    if _CURVES.search(name):
        return Task("curve", out.itemsize, elements, nbytes)
    return Task("bytes", out.itemsize, 0, nbytes)


def _quantized(operation: Operation) -> str:
    """Whether the weights are transposed, as in forward. A square matrix does not show it."""
    given, weights = operation.inputs[:2]
    rows, inner = weights.shape[-2], given.shape[-1]
    if rows != inner:
        return "quantized"
    return "quantized either way" if rows == operation.outputs[0].shape[-1] else "quantized back"


class Tally:
    """Adds up a played graph. Each operation counts once, unless it is said to stand for more."""

    def __init__(self, order: Sequence[Operation], tasks: Mapping[Operation, Task]) -> None:
        self._order, self._tasks = order, tasks
        self._repeats: Counter[Operation] = Counter()

    def repeat(self, start: Value, end: Value, times: int) -> None:
        """What follows from `start` and not from `end` is done so many `times` more."""
        for operation in self._following(start) - self._following(end):
            self._repeats[operation] += times

    def work(self, loss: Value, last: Value, vocabulary: int, update_factor: float) -> Work:
        """The pass leads to the operation that uses `last`, and all else is the update's."""
        forward = ancestors(loss.producer) if loss.producer else set()
        in_pass = set(forward)
        for operation in self._order:
            if last in operation.inputs:
                in_pass |= ancestors(operation)
        work = Work()
        for operation in self._order:
            count: float = 1 + self._repeats[operation]
            is_a_pause = operation.copies >= _PARTS_OF_A_PAUSE
            if operation not in in_pass:
                part, count = work.update, update_factor
                work.update_nodes += count
                work.update_pauses += count * is_a_pause
            else:
                work.nodes += count
                work.pauses += count * is_a_pause
                part = work.forward if operation in forward else work.backward
            if task := self._tasks.get(operation):
                if operation in in_pass and _has_size(vocabulary, operation):
                    part = work.head
                part[task] = part.get(task, 0) + count
        return work

    def _following(self, value: Value) -> set[Operation]:
        found: set[Operation] = set()
        values = {value}
        for operation in self._order:
            if not values.isdisjoint(operation.inputs):
                found.add(operation)
                values.update(operation.outputs)
        return found


def _has_size(size: int, operation: Operation) -> bool:
    return any(size in value.shape for value in (*operation.inputs, *operation.outputs))
