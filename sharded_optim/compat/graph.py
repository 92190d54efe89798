"""Reading an unevaluated graph, with its shapes, as `mx.compile` left it.

MLX has no call for this: `export_function` refuses custom gradients and lazy reads, and
`export_to_dot` gives no shapes. So this reads each node's *record*, the `ArrayDesc` of
`mlx/array.h`, whose fields it first finds on a known graph. Ask `can_read_graphs` before any use.
"""

import contextlib
import ctypes
import functools
import io
import itertools
import math
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from .handles import HANDLE_BYTES, MlxChanged, array_of, handle_of, handles_are_known, peek

# Set to 0, no record is read.
_SWITCH = "SHARDED_OPTIM_READ_GRAPHS"
# A record has 368 bytes in MLX 0.32, and may grow.
_LONGEST_RECORD = 1024
# Its fields, in bytes after its `size`,
_ITEMSIZE_AFTER_SIZE = 12
_PRIMITIVE_AFTER_SIZE = 16
# and after its `inputs`: the operation's other outputs, and this one's position among them all.
_SIBLINGS_AFTER_INPUTS = 24
_POSITION_AFTER_INPUTS = 48


class Stream(NamedTuple):
    number: int
    on_gpu: bool


_FIRST_CPU_STREAM = Stream(0, on_gpu=False)


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    itemsize: int
    producer: "Operation | None" = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    stream: Stream = _FIRST_CPU_STREAM
    # Where it joins copies of one array, that is listed once, and stands for so many.
    copies: int = 1


class _Layout(NamedTuple):
    """Where three fields of a record lie. The others that are read are their neighbours."""

    shape: int
    size: int
    inputs: int


class _Record:
    """One node's, as it is now."""

    def __init__(self, handle: bytes, layout: _Layout) -> None:
        self._handle, self._layout = handle, layout
        self._bytes = _read(_node_of(handle), layout.inputs + _POSITION_AFTER_INPUTS + 4)
        # The address of the operation that will compute it, or 0 if it has a value.
        self.primitive = self._number("Q", layout.size + _PRIMITIVE_AFTER_SIZE)

    def value(self) -> Value:
        shape = tuple(memoryview(self._vector(self._layout.shape)).cast("i"))
        return Value(shape, self._number("B", self._layout.size + _ITEMSIZE_AFTER_SIZE))

    def inputs(self) -> list[bytes]:
        return self._handles(self._layout.inputs)

    def outputs(self) -> list[bytes]:
        """Of its operation, with itself among them."""
        outputs = self._handles(self._layout.inputs + _SIBLINGS_AFTER_INPUTS)
        position = self._number("I", self._layout.inputs + _POSITION_AFTER_INPUTS)
        outputs.insert(position, self._handle)
        return outputs

    def _number(self, kind: str, offset: int) -> int:
        return int(struct.unpack_from(kind, self._bytes, offset)[0])

    def _vector(self, offset: int) -> bytes:
        begin, end = struct.unpack_from("QQ", self._bytes, offset)
        return ctypes.string_at(begin, end - begin) if end > begin else b""

    def _handles(self, offset: int) -> list[bytes]:
        raw = self._vector(offset)
        return [raw[start : start + HANDLE_BYTES] for start in range(0, len(raw), HANDLE_BYTES)]


def can_read_graphs() -> bool:
    return os.environ.get(_SWITCH) != "0" and _find_layout() is not None


class Graph:
    """The operations that lead from `given`, which count as evaluated, to `outputs`."""

    def __init__(self, outputs: Sequence[mx.array], given: Iterable[mx.array]) -> None:
        self._layout = _layout()
        self._values: dict[bytes, Value] = {}
        # Those that were read for their shapes, and whose operations are yet to be followed.
        self._records: dict[bytes, _Record] = {}
        labels = _primitive_labels(outputs)
        pending = list(map(handle_of, outputs))
        seen = set(map(handle_of, given))
        while pending:
            handle = pending.pop()
            if handle in seen:
                continue
            record = self._records.pop(handle, None) or _Record(handle, self._layout)
            outs = record.outputs()
            seen.update(outs)
            if record.primitive:
                ins = record.inputs()
                name = labels[record.primitive].partition(" ")[0]
                operation = Operation(name, stream=_stream_of(record.primitive))
                if name == "Concatenate" and ins.count(ins[0]) == len(ins):
                    operation.copies, ins = len(ins), ins[:1]
                operation.inputs += map(self._at, ins)
                operation.outputs += map(self._at, outs)
                for value in operation.outputs:
                    value.producer = operation
                pending += ins
        self.outputs = [self.value(array) for array in outputs]

    def value(self, array: mx.array) -> Value:
        return self._at(handle_of(array))

    def leaves_like(self, array: mx.array) -> list[Value]:
        """An uncompiled step may have given its function a copy, which is another node."""
        like = self.value(array)
        found = (value for value in self._values.values() if value.producer is None)
        return [v for v in found if (v.shape, v.itemsize) == (like.shape, like.itemsize)]

    def _at(self, handle: bytes) -> Value:
        if handle not in self._values:
            self._records[handle] = record = _Record(handle, self._layout)
            self._values[handle] = record.value()
        return self._values[handle]


def nearest_behind(
    outputs: Sequence[mx.array], wanted: Callable[[str, Stream], bool], before: str = ""
) -> list[mx.array]:
    """The nearest unevaluated arrays behind `outputs` whose operation and stream are `wanted`.

    The search does not pass the operation `before`.
    """

    def is_wanted(record: _Record, label: str) -> bool:
        return bool(label) and wanted(label, _stream_of(record.primitive))

    return list(_search(outputs, is_wanted, before))


def numbers_behind(outputs: Sequence[mx.array], before: str) -> list[mx.array]:
    """The scalars, such as Python's numbers, that enter behind `outputs` and after `before`."""
    return list(_search(outputs, lambda record, label: not (label or record.value().shape), before))


def _search(
    outputs: Sequence[mx.array], is_wanted: Callable[[_Record, str], bool], before: str
) -> Iterator[mx.array]:
    """An array that no operation will compute has the label ""."""
    layout = _layout()
    labels = _primitive_labels(outputs)
    pending = list(map(handle_of, outputs))
    seen: set[bytes] = set()
    while pending:
        handle = pending.pop()
        if handle in seen:
            continue
        seen.add(handle)
        record = _Record(handle, layout)
        # Only an operation that MLX itself has listed has a label, so this is a live node.
        label = labels[record.primitive] if record.primitive else ""
        if is_wanted(record, label):
            yield array_of(handle)
        elif label and label != before:
            pending += record.inputs()


def _node_of(handle: bytes) -> int:
    return int.from_bytes(handle[:8], "little")


def _read(node: int, size: int, read: Callable[[int, int], bytes] = ctypes.string_at) -> bytes:
    """The start of a node's record."""
    return read(node, size)


def _stream_of(primitive: int, read: Callable[[int, int], bytes] = ctypes.string_at) -> Stream:
    """A `Primitive` holds its stream's number and kind of device, after its virtual table."""
    number, device = struct.unpack("ii", read(primitive + 8, 8))
    return Stream(number, on_gpu=device == 1)


def _primitive_labels(outputs: Sequence[mx.array]) -> dict[int, str]:
    dot = io.StringIO()
    mx.export_to_dot(dot, *outputs)
    return {
        int(at): name for at, name in re.findall(r'\{ (\d+) \[label ="([\w ]+)', dot.getvalue())
    }


def _layout() -> _Layout:
    layout = _find_layout() if can_read_graphs() else None
    if layout is None:
        raise MlxChanged("The planner cannot read the graphs of this MLX release")
    return layout


@functools.cache
def _find_layout() -> _Layout | None:
    """Looks for the fields of two known nodes, and follows no pointer except through `peek`."""
    if not handles_are_known():
        return None
    parts: Any = mx.depends([mx.zeros((1, 7, 11), mx.float16)] * 13, [mx.array(0)])
    joined = mx.concatenate(parts)
    try:
        record, last = (_as_much_as_can_be_read(array) for array in (joined, parts[-1]))
        words = list(memoryview(record).cast("Q"))
        # A vector is the pointers to its start and its end.
        spans = [end - start for start, end in itertools.pairwise(words)]
        shape, size = spans.index(4 * joined.ndim), words.index(joined.size)
        inputs = spans.index(len(parts) * HANDLE_BYTES, size)
        layout = _Layout(8 * shape, 8 * size, 8 * inputs)

        (primitive,) = struct.unpack_from("Q", record, layout.size + _PRIMITIVE_AFTER_SIZE)
        begin, end = struct.unpack_from("QQ", last, layout.inputs + _SIBLINGS_AFTER_INPUTS)
        (position,) = struct.unpack_from("I", last, layout.inputs + _POSITION_AFTER_INPUTS)
        is_sound = (
            peek(words[shape], spans[shape]) == struct.pack("3i", *joined.shape)
            and record[layout.size + _ITEMSIZE_AFTER_SIZE] == joined.itemsize
            and _primitive_labels([joined]).get(primitive) == "Concatenate"
            and _tells_streams_apart(layout)
            and peek(words[inputs], spans[inputs]) == b"".join(map(handle_of, parts))
            and end - begin == (len(parts) - 1) * HANDLE_BYTES
            and peek(begin, end - begin) == b"".join(map(handle_of, parts[:-1]))
            and position == len(parts) - 1
        )
    except (OSError, ValueError, OverflowError, struct.error):
        return None
    return layout if is_sound else None


def _tells_streams_apart(layout: _Layout) -> bool:
    devices = [mx.Device(mx.cpu), mx.default_device()]
    arrays = [mx.negative(mx.array(0), stream=device) for device in devices]
    on_cpu, default = (_stream_of(_Record(handle_of(a), layout).primitive, peek) for a in arrays)
    has_gpu = mx.default_device().type == mx.gpu
    return not on_cpu.on_gpu and default.on_gpu == has_gpu


def _as_much_as_can_be_read(array: mx.array) -> bytes:
    """Of its record, whose length is not known, and which may end where mapped memory does."""
    for size in range(_LONGEST_RECORD, 0, -8):
        with contextlib.suppress(OSError):
            return _read(_node_of(handle_of(array)), size, peek)
    return b""
