"""Frozen weights on disk: in the model's own files where they are found there, or else in a copy.

Nobody tells us where a model came from. But a lazily loaded one holds its files open, so each
weight is looked for, byte for byte, in the safetensors files that the process has open.
"""

import weakref
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..compat.arrays import raw_bytes, writable
from ..layout.pieces import Tensor
from .files import WeightsFile, open_weights_files
from .scratch import Scratch
from .spill import discard, unreadable

_SAMPLE_BYTES = 256


class _InFile(NamedTuple):
    """A tensor of a file."""

    file: WeightsFile
    name: str


class Frozen:
    """Knows the file in which each frozen weight lies, and reads it from there.

    Make it before the model's weights are evaluated, which closes their files. A weight can be
    read once it has been through `adopt`. If a file then changes, that is a `fault` for good, and
    reads give NaN until the ranks meet and raise it.
    """

    def __init__(self, scratch: Scratch, stream: mx.Stream, rank: int) -> None:
        self._scratch, self._stream, self._rank = scratch, stream, rank
        # By a weight's name.
        self._adopted: dict[str, _InFile] = {}
        self._files: list[WeightsFile] = []
        self._changed: OSError | None = None
        # By dtype and size, then by the first bytes.
        self._candidates: dict[tuple[str, int], dict[bytes, list[_InFile]]] = {}
        for file in open_weights_files(stream):
            self._note(file)

    def to_copy(self, weights: Sequence[Tensor]) -> int:
        """The bytes of those that cannot be in any file."""
        return sum(w.nbytes for w in weights if (str(w.dtype), w.nbytes) not in self._candidates)

    def adopt(self, weights: Mapping[Tensor, mx.array]) -> None:
        """Find each of these values in a file, or else write them to a new one."""
        missing = {}
        for weight, values in weights.items():
            if found := self._find(weight, raw_bytes(values)):
                self._adopted[weight.name] = found
            else:
                missing[weight.name] = values
        if missing:
            self._write_copy(missing)
        for weight, values in weights.items():
            if weight.name in self._adopted:  # Unless its copy could not be written.
                file, name = self._adopted[weight.name]
                file.checksums[name] = zlib.crc32(raw_bytes(values).data)
        earlier = self._files
        self._files = list(dict.fromkeys(found.file for found in self._adopted.values()))
        for file in earlier:
            is_our_copy = file.path.startswith(str(self._scratch.path))
            if is_our_copy and file not in self._files:
                self._forget(file)

    def read(self, weights: Sequence[Tensor]) -> list[mx.array]:
        """A new lazy read of each."""
        if not self.fault():
            try:
                return [self._read_one(weight) for weight in weights]
            except (RuntimeError, ValueError, KeyError):
                self._changed = self.fault() or self._error("the file of a frozen weight")
        return [unreadable(weight.shape, weight.dtype) for weight in weights]

    def row_buffer(self, rows: int, width: int) -> mx.array:
        """Bytes for a compiled step to take rows from, once `fill` has put them there."""
        # All bits set is NaN in every float type, for a step that never has them filled.
        return mx.array(np.full((rows, width), 255, np.uint8))

    def rows(self, table: Tensor, indices: np.ndarray, width: int) -> mx.array:
        raw = np.empty((indices.size, width), np.uint8)
        self._read_rows(table, indices, raw)
        return mx.array(raw)

    def fill(self, buffer: mx.array, table: Tensor, indices: np.ndarray) -> None:
        self._read_rows(table, indices, writable(buffer))

    def _read_rows(self, table: Tensor, indices: np.ndarray, into: np.ndarray) -> None:
        """Fill the first rows of `into`, which holds bytes."""
        file, name = self._adopted[table.name]
        width = into.shape[1]
        rows, order = np.unique(indices % table.shape[0], return_inverse=True)
        # Only a file that has changed comes up short, and `fault` tells of that.
        parts = (file.bytes_at(file.starts[name] + row * width, width) for row in rows.tolist())
        raw = b"".join(part.ljust(width, b"\xff") for part in parts)
        into[: indices.size] = np.frombuffer(raw, np.uint8).reshape(-1, width)[order]

    def fault(self) -> OSError | None:
        if self._changed is None:
            for file in self._files:
                if file.has_changed():
                    self._changed = self._error(file.path)
        return self._changed

    def _read_one(self, weight: Tensor) -> mx.array:
        file, name = self._adopted[weight.name]
        with mx.stream(self._stream):
            return file.read(name).reshape(weight.shape)

    def _write_copy(self, weights: dict[str, mx.array]) -> None:
        path = self._scratch.new_file(".safetensors")
        with self._scratch.guarded():
            mx.save_safetensors(str(path), weights)
            file = WeightsFile(str(path), self._stream)
            self._note(file)
            weakref.finalize(file, discard, Path(file.path))
            self._adopted |= {name: _InFile(file, name) for name in weights}

    def _forget(self, file: WeightsFile) -> None:
        """A copy whose weights have all changed since is removed once nothing refers to it."""
        for by_sample in self._candidates.values():
            for alike in by_sample.values():
                alike[:] = [candidate for candidate in alike if candidate.file is not file]

    def _error(self, what: str) -> OSError:
        return OSError(
            f"On rank {self._rank}, {what} changed while frozen weights were being read from it. "
            "Put the model's files back as they were, and resume from the last checkpoint."
        )

    def _note(self, file: WeightsFile) -> None:
        for name, (dtype, nbytes) in file.kinds.items():
            sample = file.bytes_at(file.starts[name], min(nbytes, _SAMPLE_BYTES))
            by_sample = self._candidates.setdefault((dtype, nbytes), {})
            by_sample.setdefault(sample, []).append(_InFile(file, name))

    def _find(self, weight: Tensor, raw: np.ndarray) -> _InFile | None:
        by_sample = self._candidates.get((str(weight.dtype), weight.nbytes), {})
        alike = by_sample.get(raw[:_SAMPLE_BYTES].tobytes(), [])
        # One of the weight's own name is tried first.
        for candidate in sorted(alike, key=lambda other: other.name != weight.name):
            if candidate.file.holds(candidate.name, raw):
                return candidate
        return None
