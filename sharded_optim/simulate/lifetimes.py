"""When each buffer of a graph is allocated and freed, by MLX's rules, without evaluating it."""

import math
from collections import Counter, deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..compat.graph import Operation, Value
from ..compat.scheduling import CPU_DISPATCHES_PER_TASK, MOST_TASKS, walk_width

Strides = tuple[int, ...]

# These hand their first inputs on. `CustomTransforms` hands on its last.
_PASSING = {"Depends", "Copy", "StopGradient", "CustomTransforms"}
_RESHAPES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims"}
_WINDOWS = {"Slice", "Split"}
# These read a matrix or its transpose, and copy any other layout first.
_PRODUCTS = {"Matmul", "AddMM", "GatherMM", "SegmentedMM"}
# Everything else may write over an input of its output's size that nothing else needs.
_NEVER_IN_PLACE = _PRODUCTS | {
    *("Concatenate", "Contiguous", "Convolution", "Gather", "GatherAxis", "GatherQMM", "Pad"),
    *("QuantizedMatmul", "ArgSort", "ArgPartition", "Sum", "Max", "Min", *_RESHAPES),
}


@dataclass(frozen=True)
class Queue:
    """MLX allocates when it queues work and frees when the work is done, some tasks later."""

    dispatches_per_task: int
    elements_per_task: float
    # The CPU queues a second dispatch behind each operation, to free its inputs.
    dispatches_to_free: int
    tasks: int = MOST_TASKS


CPU = Queue(CPU_DISPATCHES_PER_TASK, math.inf, 1)
METAL = Queue(50, 50 * 2**20, 0)


@dataclass(eq=False, slots=True)
class Buffer:
    nbytes: int
    born: int  # -1 if it was there before
    from_source: bool
    maker: Operation | None = None
    shape: tuple[int, ...] = ()
    last_read: int = -1
    freed: float = math.inf
    holders: int = 0


class Lifetimes:
    """Plays `mx.eval(outputs)`. Time counts operations. What derives from `sources` is marked.

    Any `rounds` are evaluated first, and each is awaited and given up once the next is queued.
    """

    def __init__(
        self,
        outputs: Sequence[Value],
        sources: Sequence[Value],
        queue: Queue,
        rounds: Sequence[Sequence[Value]] = (),
    ) -> None:
        self.queue, self._sources = queue, sources
        self.buffers: list[Buffer] = []
        self.first_use: dict[Value, int] = {}
        self._views: dict[Value, tuple[Buffer, Strides]] = {}
        self._tasks: deque[list[Buffer]] = deque([[]])
        self._dispatches = self._task_elements = self.now = 0
        done: set[Operation] = set()
        orders = [evaluation_order(values, done) for values in (*rounds, outputs)]
        self._uses = Counter(value for operation in done for value in operation.inputs)
        self._uses.update(value for values in (*rounds, outputs) for value in values)
        for order, earlier in zip(orders, [(), *rounds]):
            awaited = list(self._tasks)
            self._tasks.append([])
            for operation in order:
                self._run(operation)
                self.now += 1
            for task in awaited:
                while task:
                    self._drop(task.pop())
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
            self.first_use.setdefault(value, self.now)
            if value not in self._views:
                buffer = Buffer(value.nbytes, -1, value in self._sources)
                self.buffers.append(buffer)
                self._bind(value, buffer, _dense(value.shape))
        held = [self._views[value][0] for value in operation.inputs]
        for buffer in held:
            buffer.last_read = self.now
        views, dispatches = self._as_views(operation), 0
        if views is None:
            copies = [self._new(v, operation) for v in self._copied(operation)]
            views = self._cast_of_broadcast(operation) or [
                (self._place(operation, out), _dense(out.shape)) for out in operation.outputs
            ]
            dispatches = len(held) if operation.name == "Concatenate" else 1 + len(copies)
            held += copies
            self._task_elements += sum(
                self._views[v][0].nbytes // v.itemsize for v in operation.inputs
            )
        for value, view in zip(operation.outputs, views):
            self._bind(value, *view)
        for buffer in {*held, *(buffer for buffer, _ in views[1:])} - {views[0][0]}:
            buffer.holders += 1
            self._tasks[-1].append(buffer)
        self._let_go(operation.inputs, operation.outputs)
        self._dispatch(dispatches + self.queue.dispatches_to_free)

    def _let_go(self, used: Sequence[Value], made: Sequence[Value] = ()) -> None:
        self._uses.subtract(used)
        for value in {*used, *made}:
            if not self._uses[value] and value in self._views:
                self._drop(self._views.pop(value)[0])

    def _as_views(self, operation: Operation) -> list[tuple[Buffer, Strides]] | None:
        name, inputs, outputs = operation.name, operation.inputs, operation.outputs
        if name in _PASSING:
            passed = inputs[-len(outputs) :] if name == "CustomTransforms" else inputs
            return [self._views[value] for value in passed[: len(outputs)]]
        if not inputs:
            return None
        (buffer, strides), old, new = self._views[inputs[0]], inputs[0].shape, outputs[0].shape
        changed: Strides | None = None
        if name in _WINDOWS:
            changed = strides
        elif name in _RESHAPES:
            changed = _reshaped(old, strides, new)
        elif name == "Transpose":
            changed = _transposed(old, strides, new)
        elif name == "Broadcast":
            changed = (0,) * (len(new) - len(old)) + tuple(
                s * (n > 1) for n, s in zip(old, strides)
            )
        elif name in ("View", "AsStrided") or (name == "Contiguous" and self._fills(inputs[0])):
            changed = _dense(new)
        return None if changed is None else [(buffer, changed)] * len(outputs)

    def _cast_of_broadcast(self, operation: Operation) -> list[tuple[Buffer, Strides]]:
        """MLX casts only the elements that are stored, and the result is broadcast likewise."""
        if operation.name != "AsType":
            return []
        (given,), (out,) = operation.inputs, operation.outputs
        buffer, strides = self._views[given]
        stored = math.prod(size for size, stride in zip(given.shape, strides) if stride)
        if stored == math.prod(given.shape) or stored * given.itemsize != buffer.nbytes:
            return []
        return [(self._new(Value((stored,), out.itemsize), operation), strides)]

    def _copied(self, operation: Operation) -> Iterable[Value]:
        for value in operation.inputs[:2] if operation.name in _PRODUCTS else ():
            (rows, columns), strides = value.shape[-2:], self._views[value][1][-2:]
            if min(rows, columns) > 1 and strides not in ((columns, 1), (1, rows)):
                yield value

    def _place(self, operation: Operation, output: Value) -> Buffer:
        if len(operation.outputs) == 1 and operation.name not in _NEVER_IN_PLACE:
            for value in operation.inputs:
                buffer = self._views[value][0]
                alone = self._uses[value] == 1 and buffer.holders == 1
                same = value.nbytes == output.nbytes and value.itemsize == output.itemsize
                if alone and same and self._fills(value):
                    buffer.from_source = self._from_source(operation)
                    return buffer
        return self._new(output, operation)

    def _fills(self, value: Value) -> bool:
        """Whether `value` is all of its buffer, in order."""
        buffer, strides = self._views[value]
        in_order = _reshaped(value.shape, strides, (math.prod(value.shape),)) == (1,)
        return in_order and buffer.nbytes == value.nbytes

    def _from_source(self, operation: Operation) -> bool:
        return any(self._views[value][0].from_source for value in operation.inputs)

    def _new(self, value: Value, operation: Operation) -> Buffer:
        marked = self._from_source(operation)
        self.buffers.append(Buffer(value.nbytes, self.now, marked, operation, value.shape))
        return self.buffers[-1]

    def _bind(self, value: Value, buffer: Buffer, strides: Strides) -> None:
        buffer.holders += 1
        self._views[value] = buffer, strides

    def _drop(self, buffer: Buffer) -> None:
        buffer.holders -= 1
        if not buffer.holders:
            buffer.freed = self.now

    def _dispatch(self, count: int) -> None:
        closed, self._dispatches = divmod(self._dispatches + count, self.queue.dispatches_per_task)
        if not closed and self._task_elements > self.queue.elements_per_task:
            closed, self._dispatches = 1, 0
        for _ in range(closed):
            self._task_elements = 0
            self._tasks.append([])
        while len(self._tasks) > self.queue.tasks + 1:
            task = self._tasks.popleft()
            while task:
                self._drop(task.pop())


def evaluation_order(
    outputs: Sequence[Value], evaluated: set[Operation] | None = None
) -> list[Operation]:
    """MLX's order: the reverse of a breadth-first walk from the outputs, of limited width.

    It leaves out what is in `evaluated`, and adds the rest to that set.
    """
    root, width, skip = Operation("", list(outputs)), walk_width(), evaluated or set()
    waiting = Counter(v.producer for op in ancestors(root, skip) for v in op.inputs if v.producer)
    tape, done = [root], 0
    deferred: list[tuple[Operation, int]] = []
    while done < len(tape) or deferred:
        if done < len(tape):
            operation, start, done = tape[done], 0, done + 1
        else:
            operation, start = deferred.pop()
        for index in range(start, len(operation.inputs)):
            if (producer := operation.inputs[index].producer) is None or producer in skip:
                continue
            if len(tape) - done >= width:
                deferred.append((operation, index))
                break
            waiting[producer] -= 1
            if not waiting[producer]:
                tape.append(producer)
    if evaluated is not None:
        evaluated.update(tape[1:])
    return tape[:0:-1]


def ancestors(operation: Operation, skip: Container[Operation] = ()) -> set[Operation]:
    """`operation`, and all that must run before it."""
    found, pending = {operation}, [operation]
    while pending:
        for value in pending.pop().inputs:
            if value.producer and value.producer not in found and value.producer not in skip:
                found.add(value.producer)
                pending.append(value.producer)
    return found


def _dense(shape: tuple[int, ...]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _reshaped(old: tuple[int, ...], strides: Strides, new: tuple[int, ...]) -> Strides | None:
    """The strides of a reshape, or None if it must copy."""
    runs: list[list[int]] = []
    for size, stride in zip(old, strides):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    if 0 in new or not runs:
        return _dense(new)
    result = []
    for size in new:
        if size > 1 and runs[0][0] == 1:
            runs.pop(0)
        if runs[0][0] % size:
            return None
        runs[0][0] //= size
        result.append(runs[0][0] * runs[0][1])
    return tuple(result)


def _transposed(old: tuple[int, ...], strides: Strides, new: tuple[int, ...]) -> Strides:
    """The graph does not give the axes. Where shapes leave a choice, take the last two."""
    if new == (*old[:-2], *old[:-3:-1]):
        return (*strides[:-2], *strides[:-3:-1])
    axes = list(zip(old, strides))
    return tuple(axes.pop([size for size, _ in axes].index(wanted))[1] for wanted in new)
