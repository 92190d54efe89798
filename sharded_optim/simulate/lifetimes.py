"""When each buffer of a graph is allocated and freed, by MLX's rules, without evaluating it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..compat.graph import Operation, Value
from . import strides
from .kernels import RESHAPES, Kernel, kernel_of
from .order import evaluation_order
from .queues import Batch, Queues
from .strides import Strides
from .work import Task, task_of

# These hand their first inputs on. `CustomTransforms` hands on its last.
_PASSING = {"Depends", "Copy", "StopGradient", "CustomTransforms"}
_WINDOWS = {"Slice", "Split"}


@dataclass(eq=False, slots=True)
class Buffer:
    """One allocation. It is freed when no array and no unfinished batch holds it."""

    nbytes: int
    born: int  # -1 if it was there before
    from_source: bool
    maker: Operation | None = None
    shape: tuple[int, ...] = ()
    is_scratch: bool = False
    last_read: int = -1
    freed: float = math.inf
    holders: int = 0


class _View(NamedTuple):
    buffer: Buffer
    strides: Strides


class Lifetimes:
    """Plays `mx.eval(outputs)`. Time counts operations. What derives from `sources` is marked.

    Any `rounds` are evaluated first, and each is awaited and given up once the next is queued.
    """

    def __init__(
        self,
        outputs: Sequence[Value],
        sources: Sequence[Value],
        rounds: Sequence[Sequence[Value]] = (),
        with_tasks: bool = True,
    ) -> None:
        self._with_tasks = with_tasks
        self.buffers: list[Buffer] = []
        self.first_use: dict[Value, int] = {}
        # The operations as they were queued, and the task of each that is more than a view.
        self.order: list[Operation] = []
        self.tasks: dict[Operation, Task] = {}
        self.now = 0
        self._sources = sources
        self._views: dict[Value, _View] = {}
        self._queues = Queues(self._drop)
        self._batches: dict[Operation, Batch[Buffer]] = {}

        evaluations = [*rounds, outputs]
        done: set[Operation] = set()
        orders = [evaluation_order(values, done) for values in evaluations]
        self._has_gpu = any(operation.stream.on_gpu for operation in done)
        self._uses = Counter(value for operation in done for value in operation.inputs)
        self._uses.update(value for values in evaluations for value in values)
        for order, earlier in zip(orders, [(), *rounds]):
            awaited = self._queues.commit()
            self.order += order
            for operation in order:
                self._run(operation)
                self.now += 1
            for batch in awaited:
                self._queues.finish(batch)
            self._let_go(earlier)

    def growth(self, buffers: Iterable[Buffer]) -> list[int]:
        """At each time, the bytes of `buffers` that are held, less those held at the start."""
        changes = [0] * (self.now + 1)
        for buffer in buffers:
            if buffer.born >= 0:
                changes[buffer.born] += buffer.nbytes
            if buffer.freed < math.inf:
                changes[min(int(buffer.freed) + 1, self.now)] -= buffer.nbytes
        return list(accumulate(changes))

    def _run(self, operation: Operation) -> None:
        for value in operation.inputs:
            self._read(value, operation)
        held = [self._views[value].buffer for value in operation.inputs]
        dispatches = 0
        touched = []
        views = self._as_views(operation)
        if views is None:
            kernel = kernel_of(operation, [self._views[v].strides for v in operation.inputs])
            scratch = [self._new(value, operation, is_scratch=True) for value in kernel.scratch]
            views = self._cast_of_broadcast(operation) or self._place(operation, kernel)
            held += scratch
            dispatches = kernel.dispatches
            touched = [_extent(value, self._views[value]) for value in operation.inputs]
            touched += map(_extent, operation.outputs, views)
            self._note_task(operation, touched, in_place=views[0].buffer in held)
            touched += [(b, math.prod(b.shape)) for b in scratch]
        for value, view in zip(operation.outputs, views):
            self._bind(value, view)

        # The batch holds all that the operation touches, except the buffer of its first output.
        self._batches[operation] = batch = self._queues.open_batch(operation.stream)
        for buffer in {*held, *(view.buffer for view in views[1:])} - {views[0].buffer}:
            buffer.holders += 1
            batch.held.append(buffer)
        self._let_go(operation.inputs, operation.outputs)
        self._queues.queue(operation.stream, dispatches, touched)

    def _note_task(
        self, operation: Operation, extents: Sequence[tuple[Buffer, int]], in_place: bool
    ) -> None:
        # Those on the other device stand for transfers.
        if self._with_tasks and operation.stream.on_gpu == self._has_gpu:
            values = zip([*operation.inputs, *operation.outputs], extents)
            stored = [min(v.nbytes, elements * v.itemsize) for v, (_, elements) in values]
            self.tasks[operation] = task_of(operation, stored, in_place)

    def _read(self, value: Value, reader: Operation) -> None:
        self.first_use.setdefault(value, self.now)
        if value not in self._views:
            buffer = Buffer(value.nbytes, -1, value in self._sources)
            self.buffers.append(buffer)
            self._bind(value, _View(buffer, strides.dense(value.shape)))
        self._views[value].buffer.last_read = self.now
        if value.producer in self._batches:
            self._queues.wait_for(reader.stream, self._batches[value.producer])

    def _let_go(self, used: Sequence[Value], made: Sequence[Value] = ()) -> None:
        uses = self._uses
        for value in used:
            uses[value] -= 1
        for value in (*used, *made):
            if not uses.get(value) and value in self._views:
                self._drop(self._views.pop(value).buffer)

    def _as_views(self, operation: Operation) -> list[_View] | None:
        """The outputs, if the operation only looks at its inputs' buffers in another way."""
        name, inputs, outputs = operation.name, operation.inputs, operation.outputs
        if name in _PASSING:
            passed = inputs[-len(outputs) :] if name == "CustomTransforms" else inputs
            return [self._views[value] for value in passed[: len(outputs)]]
        if not inputs:
            return None
        buffer, before = self._views[inputs[0]]
        old, new = inputs[0].shape, outputs[0].shape
        after: Strides | None = None
        if name in _WINDOWS:
            after = before
        elif name in RESHAPES:
            after = strides.reshaped(old, before, new)
        elif name == "Transpose":
            after = strides.transposed(old, before, new)
        elif name == "Broadcast":
            after = strides.broadcast(old, before, new)
        elif name in ("View", "AsStrided") or (name == "Contiguous" and self._fills(inputs[0])):
            after = strides.dense(new)
        return None if after is None else [_View(buffer, after)] * len(outputs)

    def _cast_of_broadcast(self, operation: Operation) -> list[_View]:
        """MLX casts only the elements that are stored, and the result is broadcast likewise."""
        if operation.name != "AsType":
            return []
        (given,), (out,) = operation.inputs, operation.outputs
        view = self._views[given]
        stored = math.prod(size for size, stride in zip(given.shape, view.strides) if stride)
        if stored == math.prod(given.shape) or stored * given.itemsize != view.buffer.nbytes:
            return []
        return [_View(self._new(Value((stored,), out.itemsize), operation), view.strides)]

    def _place(self, operation: Operation, kernel: Kernel) -> list[_View]:
        first, *others = operation.outputs
        for value in kernel.reusable:
            buffer = self._views[value].buffer
            alone = self._uses[value] == 1 and buffer.holders == 1
            same = value.nbytes == first.nbytes and value.itemsize == first.itemsize
            if alone and same and self._fills(value):
                buffer.from_source = self._from_source(operation)
                break
        else:
            buffer = self._new(first, operation)
        views = [_View(buffer, kernel.strides or strides.dense(first.shape))]
        return views + [_View(self._new(v, operation), strides.dense(v.shape)) for v in others]

    def _fills(self, value: Value) -> bool:
        """Whether `value` is all of its buffer, in order."""
        view = self._views[value]
        return strides.in_order(value.shape, view.strides) and view.buffer.nbytes == value.nbytes

    def _from_source(self, operation: Operation) -> bool:
        return any(self._views[value].buffer.from_source for value in operation.inputs)

    def _new(self, value: Value, operation: Operation, is_scratch: bool = False) -> Buffer:
        marked = self._from_source(operation)
        buffer = Buffer(value.nbytes, self.now, marked, operation, value.shape, is_scratch)
        self.buffers.append(buffer)
        return buffer

    def _bind(self, value: Value, view: _View) -> None:
        view.buffer.holders += 1
        self._views[value] = view

    def _drop(self, buffer: Buffer) -> None:
        buffer.holders -= 1
        if not buffer.holders:
            buffer.freed = self.now


def _extent(value: Value, view: _View) -> tuple[Buffer, int]:
    return view.buffer, strides.span(value.shape, view.strides)
