"""Frozen weights on disk: in the model's own files where they are found there, or else in a copy.

Nobody tells us where a model came from. But a lazily loaded one holds its files open, so each
weight is looked for, byte for byte, in the safetensors files that the process has open.
"""

import contextlib
import json
import os
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import psutil

from ..compat.arrays import raw_bytes, writable
from ..layout.pieces import Tensor
from .scratch import Scratch
from .spill import discard, unreadable

_SAMPLE_BYTES = 256
_COMPARED_BYTES = 2**22


class _File:
    """A safetensors file, held open, and only ever read."""

    def __init__(self, path: str, stream: mx.Stream) -> None:
        self.path, self._stream = path, stream
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = _version(os.fstat(self._descriptor))
        # The CRC-32 of each tensor that stands for a weight.
        self.checksums: dict[str, int] = {}
        # Each lazy read is handed out once, or MLX would keep its result for the second use.
        self._unused = self._load()
        self.kinds = {name: (str(a.dtype), a.nbytes) for name, a in self._unused.items()}
        length = int.from_bytes(self.bytes_at(0, 8), "little")
        self._header = self.bytes_at(0, 8 + length)
        header = json.loads(self._header[8:])
        self.starts = {name: 8 + length + header[name]["data_offsets"][0] for name in self.kinds}

    def bytes_at(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)

    def read(self, name: str) -> mx.array:
        if name not in self._unused:
            self._unused = self._load()
        return self._unused.pop(name)

    def has_changed(self) -> bool:
        """A file that was moved, removed or only touched has not: it can be read as it was."""
        try:
            if os.stat(self.path).st_ino != self._version.inode:
                return True
        except OSError:
            pass
        now = _version(os.fstat(self._descriptor))
        if now == self._version:
            return False
        if now.size != self._version.size or not self._is_intact():
            return True
        # The time from before the check, so a write during the check is seen at the next.
        self._version = now
        return False

    def _is_intact(self) -> bool:
        try:
            if self.bytes_at(0, len(self._header)) != self._header:
                return False
            return all(self._checksum(name) == crc for name, crc in self.checksums.items())
        except OSError:
            return False

    def _checksum(self, name: str) -> int:
        start, crc = self.starts[name], 0
        end = start + self.kinds[name][1]
        for at in range(start, end, _COMPARED_BYTES):
            crc = zlib.crc32(self.bytes_at(at, min(_COMPARED_BYTES, end - at)), crc)
        return crc

    def _load(self) -> dict[str, mx.array]:
        os.lseek(self._descriptor, 0, os.SEEK_SET)  # On macOS, MLX's descriptor shares our offset.
        arrays: Any = mx.load(f"/dev/fd/{self._descriptor}", "safetensors", stream=self._stream)
        return dict(arrays)


class _Version(NamedTuple):
    inode: int
    size: int
    modified: int


def _version(status: os.stat_result) -> _Version:
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns)


class _Place(NamedTuple):
    file: _File
    name: str


def _open_files(stream: mx.Stream) -> Iterator[_File]:
    # Not by suffix: the files in the Hub's cache have none.
    for path in sorted({file.path for file in psutil.Process().open_files()}):
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            yield _File(path, stream)


class Frozen:
    """Make it before the model's weights are evaluated, which closes their files."""

    def __init__(self, scratch: Scratch, stream: mx.Stream, rank: int) -> None:
        self._scratch, self._stream, self._rank = scratch, stream, rank
        self._places: dict[str, _Place] = {}
        self._files: list[_File] = []
        self._changed: OSError | None = None
        # By dtype and size, then by the first bytes.
        self._candidates: dict[tuple[str, int], dict[bytes, list[_Place]]] = {}
        for file in _open_files(stream):
            self._note(file)

    def to_copy(self, weights: Sequence[Tensor]) -> int:
        """The bytes of those that cannot be in any file."""
        return sum(w.nbytes for w in weights if (str(w.dtype), w.nbytes) not in self._candidates)

    def adopt(self, weights: Mapping[Tensor, mx.array]) -> None:
        missing = {}
        for weight, values in weights.items():
            if place := self._find(weight, raw_bytes(values)):
                self._places[weight.name] = place
            else:
                missing[weight.name] = values
        if missing:
            path = self._scratch.new_file(".safetensors")
            with self._scratch.guarded():
                mx.save_safetensors(str(path), missing)
                self._note(file := _File(str(path), self._stream))
                weakref.finalize(file, discard, Path(file.path))
                self._places |= {name: _Place(file, name) for name in missing}
        for weight, values in weights.items():
            if place := self._places.get(weight.name):  # Unless its copy could not be written.
                place.file.checksums[place.name] = zlib.crc32(raw_bytes(values).data)
        earlier, self._files = self._files, [*dict.fromkeys(p.file for p in self._places.values())]
        # A copy of weights that have all been changed since is removed once nothing refers to it.
        if unused := {f for f in earlier if f.path.startswith(str(self._scratch.path))} - {
            *self._files
        }:
            for alike in (a for by_sample in self._candidates.values() for a in by_sample.values()):
                alike[:] = [place for place in alike if place.file not in unused]

    def read(self, weights: Sequence[Tensor]) -> list[mx.array]:
        """A new lazy read of each."""
        if not self.fault():
            with contextlib.suppress(RuntimeError, ValueError, KeyError), mx.stream(self._stream):
                places = (self._places[weight.name] for weight in weights)
                return [p.file.read(p.name).reshape(w.shape) for p, w in zip(places, weights)]
            self._changed = self.fault() or self._error("the file of a frozen weight")
        return [unreadable(weight.shape, weight.dtype) for weight in weights]

    def row_buffer(self, rows: int, width: int) -> mx.array:
        # All bits set is NaN in every float type, for a step that never has them filled.
        return mx.array(np.full((rows, width), 255, np.uint8))

    def rows(self, table: Tensor, indices: np.ndarray, width: int) -> mx.array:
        self._read_rows(table, indices, raw := np.empty((indices.size, width), np.uint8))
        return mx.array(raw)

    def fill(self, buffer: mx.array, table: Tensor, indices: np.ndarray) -> None:
        self._read_rows(table, indices, writable(buffer))

    def _read_rows(self, table: Tensor, indices: np.ndarray, into: np.ndarray) -> None:
        """Fill the first rows of `into`, which holds bytes."""
        file, name = self._places[table.name]
        width = into.shape[1]
        rows, order = np.unique(indices % table.shape[0], return_inverse=True)
        # Only a file that has changed comes up short, and `fault` tells of that.
        parts = (file.bytes_at(file.starts[name] + row * width, width) for row in rows.tolist())
        raw = b"".join(part.ljust(width, b"\xff") for part in parts)
        into[: indices.size] = np.frombuffer(raw, np.uint8).reshape(-1, width)[order]

    def fault(self) -> OSError | None:
        for file in () if self._changed else filter(_File.has_changed, self._files):
            self._changed = self._error(file.path)
        return self._changed

    def _error(self, what: str) -> OSError:
        return OSError(
            f"On rank {self._rank}, {what} changed while frozen weights were being read from it. "
            "Put the model's files back as they were, and resume from the last checkpoint."
        )

    def _note(self, file: _File) -> None:
        for name, kind in file.kinds.items():
            sample = file.bytes_at(file.starts[name], min(kind[1], _SAMPLE_BYTES))
            alike = self._candidates.setdefault(kind, {}).setdefault(sample, [])
            alike.append(_Place(file, name))

    def _find(self, weight: Tensor, raw: np.ndarray) -> _Place | None:
        by_sample = self._candidates.get((str(weight.dtype), weight.nbytes), {})
        alike = by_sample.get(raw[:_SAMPLE_BYTES].tobytes(), [])
        for file, name in sorted(alike, key=lambda place: place.name != weight.name):
            parts = (
                (at, raw[at : at + _COMPARED_BYTES]) for at in range(0, raw.size, _COMPARED_BYTES)
            )
            if all(file.bytes_at(file.starts[name] + at, p.size) == p.tobytes() for at, p in parts):
                return _Place(file, name)
        return None
