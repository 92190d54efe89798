"""Reading an unevaluated graph, with its shapes, as `mx.compile` left it.

MLX has no call for this: `export_function` refuses custom gradients, and `export_to_dot` gives
no shapes. So this reads the `ArrayDesc` of `mlx/array.h`, and finds its fields on a known graph.
"""

import copy
import ctypes
import functools
import io
import itertools
import math
import os
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from .arrays import node_pointer

_DESC_BYTES = 368
_HANDLE_BYTES = 16  # An `array` is one shared pointer.
# Fields of an `ArrayDesc`, in bytes after its `size`,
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


class Graph:
    """The operations that lead from `given`, which count as evaluated, to `outputs`."""

    def __init__(self, outputs: Sequence[mx.array], given: Iterable[mx.array]) -> None:
        self._shape_at, self._size_at, self._inputs_at = _offsets()
        self._values: dict[int, Value] = {}
        names = _primitive_names(outputs)
        pending = list(map(_address, outputs))
        seen = set(map(_address, given))
        while pending:
            address = pending.pop()
            if address in seen:
                continue
            desc = ctypes.string_at(address, _DESC_BYTES)
            (primitive,) = struct.unpack_from("Q", desc, self._size_at + _PRIMITIVE_AFTER_SIZE)
            outs = _handles(desc, self._inputs_at + _SIBLINGS_AFTER_INPUTS)
            (position,) = struct.unpack_from("I", desc, self._inputs_at + _POSITION_AFTER_INPUTS)
            outs.insert(position, address)
            seen.update(outs)
            if primitive:
                ins = _handles(desc, self._inputs_at)
                operation = Operation(names[primitive], stream=_stream_of(primitive))
                if operation.name == "Concatenate" and ins.count(ins[0]) == len(ins):
                    operation.copies, ins = len(ins), ins[:1]
                operation.inputs += map(self._at, ins)
                operation.outputs += map(self._at, outs)
                for value in operation.outputs:
                    value.producer = operation
                pending += ins
        self.outputs = [self.value(array) for array in outputs]

    def value(self, array: mx.array) -> Value:
        return self._at(_address(array))

    def leaves_like(self, array: mx.array) -> list[Value]:
        """An uncompiled step may have given its function a copy, which is another node."""
        like = self.value(array)
        found = (value for value in self._values.values() if value.producer is None)
        return [v for v in found if (v.shape, v.itemsize) == (like.shape, like.itemsize)]

    def _at(self, address: int) -> Value:
        if address not in self._values:
            desc = ctypes.string_at(address, _DESC_BYTES)
            shape = tuple(memoryview(_vector(desc, self._shape_at)).cast("i"))
            self._values[address] = Value(shape, desc[self._size_at + _ITEMSIZE_AFTER_SIZE])
        return self._values[address]


def nearest_behind(
    outputs: Sequence[mx.array], wanted: Callable[[str, Stream], bool], before: str = ""
) -> list[mx.array]:
    """The nearest unevaluated arrays behind `outputs` whose operation and stream are `wanted`.

    The search does not pass the operation `before`. Where this release's graphs cannot be read,
    it finds none.
    """
    try:
        _, size_at, inputs_at = _offsets()
    except ValueError:
        return []
    labels = _primitive_labels(outputs)
    pending = [bytes(node_pointer(array)) for array in outputs]
    seen: set[bytes] = set()
    found = []
    while pending:
        handle = pending.pop()
        if handle in seen:
            continue
        seen.add(handle)
        desc = ctypes.string_at(struct.unpack_from("Q", handle)[0], _DESC_BYTES)
        (primitive,) = struct.unpack_from("Q", desc, size_at + _PRIMITIVE_AFTER_SIZE)
        if not primitive:
            continue
        if wanted(labels[primitive], _stream_of(primitive)):
            found.append(_array_of(handle))
        elif labels[primitive] != before:
            inputs = _vector(desc, inputs_at)
            for start in range(0, len(inputs), _HANDLE_BYTES):
                pending.append(inputs[start : start + _HANDLE_BYTES])
    return found


def _array_of(handle: bytes) -> mx.array:
    """A Python array for a C++ one. A blank array is lent the node while MLX makes a true copy."""
    blank = mx.array(0)
    pointer = node_pointer(blank)
    own = bytes(pointer)
    try:
        ctypes.memmove(pointer, handle, _HANDLE_BYTES)
        return copy.copy(blank)
    finally:
        ctypes.memmove(pointer, own, _HANDLE_BYTES)


def _address(array: mx.array) -> int:
    node, _ = node_pointer(array)
    return int(node)


def _stream_of(primitive: int) -> Stream:
    """A `Primitive` holds its stream's number and kind of device, after its virtual table."""
    number, device = struct.unpack("ii", ctypes.string_at(primitive + 8, 8))
    return Stream(number, on_gpu=device == 1)


def _vector(desc: bytes, offset: int) -> bytes:
    begin, end = struct.unpack_from("QQ", desc, offset)
    return ctypes.string_at(begin, end - begin) if end > begin else b""


def _handles(desc: bytes, offset: int) -> list[int]:
    return list(memoryview(_vector(desc, offset)).cast("Q")[::2])


def _primitive_names(outputs: Sequence[mx.array]) -> dict[int, str]:
    return {at: label.partition(" ")[0] for at, label in _primitive_labels(outputs).items()}


def _primitive_labels(outputs: Sequence[mx.array]) -> dict[int, str]:
    dot = io.StringIO()
    mx.export_to_dot(dot, *outputs)
    return {
        int(at): name for at, name in re.findall(r'\{ (\d+) \[label ="([\w ]+)', dot.getvalue())
    }


def _peek(address: int, size: int) -> bytes:
    """Through a pipe, so that a bad address is an OSError and not a crash."""
    reader, writer = os.pipe()
    try:
        return os.read(reader, os.write(writer, (ctypes.c_char * size).from_address(address)))
    finally:
        os.close(reader)
        os.close(writer)


@functools.cache
def _offsets() -> tuple[int, int, int]:
    """Where `shape`, `size` and `inputs` lie. The other fields are their neighbours."""
    parts: Any = mx.depends([mx.zeros((1, 7, 11), mx.float16)] * 13, [mx.array(0)])
    probe = mx.concatenate(parts)
    try:
        desc, last = (_peek(_address(array), _DESC_BYTES) for array in (probe, parts[-1]))
        words, last_words = (list(memoryview(raw).cast("Q")) for raw in (desc, last))
        # A vector is the pointers to its start and its end.
        spans = [end - start for start, end in itertools.pairwise(words)]
        shape, size = spans.index(4 * probe.ndim), words.index(probe.size)
        inputs = spans.index(13 * _HANDLE_BYTES, size)
        sound = (
            _peek(words[shape], spans[shape]) == struct.pack("3i", *probe.shape)
            and desc[8 * size + _ITEMSIZE_AFTER_SIZE] == probe.itemsize
            and _primitive_names([probe]).get(words[size + 2]) == "Concatenate"
            and _stream_of(words[size + 2]).on_gpu == (mx.default_device().type == mx.gpu)
            and _peek(words[inputs], 8) == struct.pack("Q", _address(parts[0]))
            and last_words[inputs + 4] - last_words[inputs + 3] == 12 * _HANDLE_BYTES
            and last_words[inputs + 6] % 2**32 == 12
        )
    except (OSError, ValueError, IndexError, OverflowError):
        sound = False
    if not sound:
        raise ValueError(
            "The planner cannot read the graphs of this MLX release. Upgrade sharded-optim, or "
            "name a stage and leave memory_budget unset."
        )
    return 8 * shape, 8 * size, 8 * inputs
