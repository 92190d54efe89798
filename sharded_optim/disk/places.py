"""Where the bytes of a lazily loaded weight lie, found from its graph without reading them."""

import copy
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ..checkpoint.header import read_header
from ..compat.arrays import raw_bytes
from ..compat.graph import Graph, Value

# Operations that leave the bytes, taken row by row, as they were.
_SAME_BYTES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "View", "Contiguous"}


class OpenFile:
    """Held open until it is collected, so it can be read even if it is moved or replaced."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name, self.descriptor = name, descriptor
        weakref.finalize(self, os.close, descriptor)
        self.note_version()

    def note_version(self) -> None:
        self._noted = self._version()

    def has_changed(self) -> bool:
        return self._version() != self._noted

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class Span(NamedTuple):
    file: OpenFile
    start: int
    nbytes: int


class Place(NamedTuple):
    """An array whose bytes are those of `spans`, end to end."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    spans: list[Span]

    @property
    def nbytes(self) -> int:
        return sum(span.nbytes for span in self.spans)


class Loads:
    """Is told of each file that is loaded, and then finds, once, the weights made from them."""

    def __init__(self) -> None:
        self._tensors: list[tuple[mx.array, Span]] = []

    def note(self, path: str | Path, loaded: Mapping[str, mx.array]) -> None:
        """`loaded` is what `mx.load(path)` has just returned."""
        file = OpenFile(str(path), os.open(path, os.O_RDONLY))
        tensors = read_header(Path(path), file.descriptor).tensors
        for name, array in loaded.items():
            span = Span(file, tensors[name]["start"], tensors[name]["nbytes"])
            # A copy stays this tensor if the loader goes on to change the array in place.
            self._tensors.append((copy.copy(array), span))

    def find(self, weights: Sequence[mx.array]) -> list[Place | None]:
        """None for a weight that is more than tensors laid end to end, such as a transposed one."""
        graph = Graph(weights, [array for array, _ in self._tensors])
        known = {graph.value(array): span for array, span in self._tensors}
        self._tensors = []  # Or each would stay in memory once something has read it.
        places: list[Place | None] = []
        for weight, value in zip(weights, graph.outputs):
            spans = _spans(value, known)
            places.append(Place(weight.shape, weight.dtype, spans) if spans else None)
        return places


def _spans(value: Value, known: Mapping[Value, Span]) -> list[Span] | None:
    if value in known:
        return [known[value]]
    if value.producer is None:
        return None
    name, inputs = value.producer.name, value.producer.inputs
    joins_rows = name == "Concatenate" and all(v.shape[1:] == value.shape[1:] for v in inputs)
    if name not in _SAME_BYTES and not joins_rows:
        return None
    spans = []
    for part in inputs:
        found = _spans(part, known)
        if found is None:
            return None
        spans += found
    return spans


class Copies:
    """A temporary file for weights that lie in no other. With no name, it never outlives a kill."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._file = OpenFile("a temporary file", os.dup(file.fileno()))

    def add(self, weight: mx.array) -> Place:
        with open(self._file.descriptor, "ab", closefd=False) as file:
            start = file.tell()
            file.write(raw_bytes(weight).data)
        self._file.note_version()
        return Place(weight.shape, weight.dtype, [Span(self._file, start, weight.nbytes)])
