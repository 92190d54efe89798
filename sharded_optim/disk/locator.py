"""Where the bytes of a weight lie: in the model's own files if they are there, or in a copy."""

import contextlib
import copy
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import psutil

from ..compat.arrays import raw_bytes
from ..compat.graph import Graph, Value, can_read_graphs
from .files import WeightsFile
from .system import allow_open_files

# Operations that leave the bytes, taken row by row, as they were.
_SAME_BYTES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "View", "Contiguous"}


class Part(NamedTuple):
    """A tensor of a file."""

    file: WeightsFile
    name: str


class Place(NamedTuple):
    """An array whose bytes are those of `parts`, end to end."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    parts: list[Part]

    @property
    def nbytes(self) -> int:
        return sum(file.spans[name].nbytes for file, name in self.parts)


class Locator:
    """Is told of files, and then gives weights their places in them.

    `place` serves any weight, but has to read it. A loader that says what it loaded can ask
    `find` first, which reads nothing. Lazy reads of the files will run on `stream`.
    """

    def __init__(self, stream: mx.Stream | None = None) -> None:
        allow_open_files()
        self._stream = stream or mx.default_stream(mx.Device(mx.cpu))
        self._files: list[WeightsFile] = []
        # A copy gives back its space once no place refers to it.
        self._copies: weakref.WeakSet[WeightsFile] = weakref.WeakSet()
        self._loaded: list[tuple[mx.array, Part]] = []

    def note(self, path: str | Path, loaded: Mapping[str, mx.array]) -> None:
        """`loaded` is what `mx.load(path)` has just returned."""
        file = WeightsFile(str(path), self._stream)
        self._files.append(file)
        # A copy stays this tensor if the loader goes on to change the array in place.
        self._loaded += [(copy.copy(array), Part(file, name)) for name, array in loaded.items()]

    def note_open_files(self) -> None:
        """For a model of unknown origin. Until it is evaluated, it holds its files open."""
        # Not by suffix: the files in the Hub's cache have none.
        for path in sorted({file.path for file in psutil.Process().open_files()}):
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                self.note(path, {})

    def may_hold(self, dtype: mx.Dtype, nbytes: int) -> bool:
        return any(file.names_like(dtype, nbytes) for file in self._files)

    def find(self, weights: Sequence[mx.array]) -> list[Place | None]:
        """The places of those whose graphs only lay loaded tensors end to end. Ask it once."""
        # Held any longer, each tensor would stay in memory once something has read it.
        loaded, self._loaded = self._loaded, []
        if not can_read_graphs():
            return [None] * len(weights)
        graph = Graph(weights, [array for array, _ in loaded])
        known = {graph.value(array): part for array, part in loaded}
        places: list[Place | None] = []
        for weight, value in zip(weights, graph.outputs):
            parts = _parts_of(value, known)
            for file, name in parts:
                file.rely_on(name)
            places.append(Place(weight.shape, weight.dtype, parts) if parts else None)
        return places

    def place(self, weights: Sequence[mx.array], folder: Path | None = None) -> list[Place]:
        """One tensor for each: the first with its bytes, or else a new one in `folder`."""
        raws = [raw_bytes(weight) for weight in weights]
        found = [self._holding(weight.dtype, raw) for weight, raw in zip(weights, raws)]
        missing = {str(index): weights[index] for index, part in enumerate(found) if not part}
        if missing:
            new = WeightsFile.written(missing, folder, self._stream)
            self._copies.add(new)
        places = []
        for index, (weight, raw) in enumerate(zip(weights, raws)):
            part = found[index] or Part(new, str(index))
            part.file.rely_on(part.name, raw)
            places.append(Place(weight.shape, weight.dtype, [part]))
        return places

    def _holding(self, dtype: mx.Dtype, raw: np.ndarray) -> Part | None:
        for file in (*self._files, *self._copies):
            for name in file.names_like(dtype, raw.size):
                if file.holds(name, raw):
                    return Part(file, name)
        return None


def _parts_of(value: Value, known: Mapping[Value, Part]) -> list[Part]:
    """Empty if it is more than known tensors laid end to end, such as a transposed one."""
    if value in known:
        return [known[value]]
    operation = value.producer
    if operation is None:
        return []
    same_rows = all(v.shape[1:] == value.shape[1:] for v in operation.inputs)
    if operation.name not in _SAME_BYTES and not (operation.name == "Concatenate" and same_rows):
        return []
    found = [_parts_of(one, known) for one in operation.inputs]
    if not all(found):
        return []
    return [part for parts in found for part in parts] * operation.copies
