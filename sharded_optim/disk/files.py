"""The safetensors files from which frozen weights are read, and noticing if one changes."""

import contextlib
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import psutil

from ..checkpoint.header import read_header

_CHUNK_BYTES = 2**22


class _Version(NamedTuple):
    inode: int
    size: int
    modified: int


def _version(status: os.stat_result) -> _Version:
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns)


class WeightsFile:
    """A safetensors file that is only ever read. It is held open until this object is collected."""

    def __init__(self, path: str, stream: mx.Stream) -> None:
        self.path, self._stream = path, stream
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = _version(os.fstat(self._descriptor))
        # The CRC-32 of each tensor that stands for a weight.
        self.checksums: dict[str, int] = {}
        # Each lazy read is handed out once, or MLX would keep its result for the second use.
        self._unused = self._load()
        # By a tensor's name: its dtype and its bytes, and where in the file it starts.
        self.kinds = {name: (str(read.dtype), read.nbytes) for name, read in self._unused.items()}
        header = read_header(Path(path), self._descriptor)
        self.starts: dict[str, int] = {name: header.tensors[name]["start"] for name in self.kinds}
        self._header = self.bytes_at(0, header.nbytes)

    def bytes_at(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)

    def read(self, name: str) -> mx.array:
        """A new lazy read."""
        if name not in self._unused:
            self._unused = self._load()
        return self._unused.pop(name)

    def holds(self, name: str, raw: np.ndarray) -> bool:
        """Whether the tensor of that name has exactly these bytes."""
        for offset in range(0, raw.size, _CHUNK_BYTES):
            chunk = raw[offset : offset + _CHUNK_BYTES]
            if self.bytes_at(self.starts[name] + offset, chunk.size) != chunk.tobytes():
                return False
        return True

    def has_changed(self) -> bool:
        """A file that was moved, removed or only touched has not: it can be read as it was."""
        with contextlib.suppress(OSError):
            if os.stat(self.path).st_ino != self._version.inode:
                return True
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
        _, nbytes = self.kinds[name]
        end = self.starts[name] + nbytes
        crc = 0
        for offset in range(self.starts[name], end, _CHUNK_BYTES):
            crc = zlib.crc32(self.bytes_at(offset, min(_CHUNK_BYTES, end - offset)), crc)
        return crc

    def _load(self) -> dict[str, mx.array]:
        os.lseek(self._descriptor, 0, os.SEEK_SET)  # On macOS, MLX's descriptor shares our offset.
        arrays: Any = mx.load(f"/dev/fd/{self._descriptor}", "safetensors", stream=self._stream)
        return dict(arrays)


def open_weights_files(stream: mx.Stream) -> Iterator[WeightsFile]:
    """Those that this process has open."""
    # Not by suffix: the files in the Hub's cache have none.
    for path in sorted({file.path for file in psutil.Process().open_files()}):
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            yield WeightsFile(path, stream)
