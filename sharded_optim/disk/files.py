"""The safetensors files from which weights are read, and noticing if one changes."""

import contextlib
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..checkpoint.header import read_header
from .system import pass_cache_by

_CHUNK_BYTES = 2**22
_SAMPLE_BYTES = 256


class Span(NamedTuple):
    """The bytes of one tensor."""

    start: int
    nbytes: int


class _Version(NamedTuple):
    inode: int
    size: int
    modified: int


def _version(status: os.stat_result) -> _Version:
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns)


class WeightsFile:
    """Held open until it is collected, so it can be read even if it is moved or removed.

    It is open twice. Whole weights are read through `for_scans`, past the system's cache. Single
    rows are often wanted again, and are read through `for_rows`. Lazy reads run on `stream`.
    """

    def __init__(
        self, path: str, stream: mx.Stream, content: Mapping[str, mx.array] | None = None
    ) -> None:
        """With `content`, `path` is an empty file, which loses its name and is then written."""
        self.path, self._stream = path, stream
        self.for_scans = self._open(os.O_RDONLY if content is None else os.O_RDWR)
        self.for_rows = self._open(os.O_RDONLY)
        pass_cache_by(self.for_scans)
        if content is not None:
            os.unlink(path)
            with open(self.for_scans, "wb", closefd=False) as file:
                mx.save_safetensors(file, dict(content))
        self._version = _version(os.fstat(self.for_scans))
        header = read_header(Path(path), self.for_scans)
        self._header = Span(0, header.nbytes)
        self.spans = {name: Span(t["start"], t["nbytes"]) for name, t in header.tensors.items()}
        # The CRC-32 of the header, and of each tensor that is relied on. None if it was not read.
        self._checksums: dict[Span, int | None] = {self._header: self._checksum(self._header)}
        # Each lazy read is handed out once, or MLX would keep its result for the second use.
        self._unused = self._load()
        self._names: dict[tuple[str, int], list[str]] = {}
        for name, read in self._unused.items():
            self._names.setdefault((str(read.dtype), read.nbytes), []).append(name)
        self._samples: dict[str, bytes] = {}

    @classmethod
    def written(
        cls, content: Mapping[str, mx.array], folder: Path | None, stream: mx.Stream
    ) -> "WeightsFile":
        """A new one, in `folder` or the temporary folder. With no name, it outlives no kill."""
        descriptor, path = tempfile.mkstemp(".safetensors", dir=folder)
        os.close(descriptor)
        return cls(path, stream, content)

    def names_like(self, dtype: mx.Dtype, nbytes: int) -> list[str]:
        return self._names.get((str(dtype), nbytes), [])

    def holds(self, name: str, raw: np.ndarray) -> bool:
        """Whether the tensor of that name, which is as long as `raw`, has exactly those bytes."""
        span = self.spans[name]
        if name not in self._samples:
            self._samples[name] = os.pread(self.for_rows, min(raw.size, _SAMPLE_BYTES), span.start)
        if self._samples[name] != raw[:_SAMPLE_BYTES].tobytes():
            return False
        starts = range(0, raw.size, _CHUNK_BYTES)
        ours = (raw[start : start + _CHUNK_BYTES].tobytes() for start in starts)
        return all(chunk == own for chunk, own in zip(self._chunks(span), ours))

    def rely_on(self, name: str, raw: np.ndarray | None = None) -> None:
        """That tensor stands for a weight. `raw` is its bytes, if they have been read."""
        if raw is None:
            self._checksums.setdefault(self.spans[name], None)
        else:
            self._checksums[self.spans[name]] = zlib.crc32(raw.data)

    def read(self, name: str) -> mx.array:
        """A new lazy read."""
        if name not in self._unused:
            self._unused = self._load()
        return self._unused.pop(name)

    def has_changed(self) -> bool:
        """Not if it was moved or removed. Nor if it was only touched, and checksums show that."""
        with contextlib.suppress(OSError):
            if os.stat(self.path).st_ino != self._version.inode:
                return True
        now = _version(os.fstat(self.for_scans))
        if now == self._version:
            return False
        if now.size != self._version.size or not self._is_intact():
            return True
        # The time from before the check, so a write during the check is seen at the next.
        self._version = now
        return False

    def _is_intact(self) -> bool:
        try:
            return all(self._checksum(span) == crc for span, crc in self._checksums.items())
        except OSError:
            return False

    def _checksum(self, span: Span) -> int:
        crc = 0
        for chunk in self._chunks(span):
            crc = zlib.crc32(chunk, crc)
        return crc

    def _chunks(self, span: Span) -> Iterator[bytes]:
        end = span.start + span.nbytes
        for start in range(span.start, end, _CHUNK_BYTES):
            yield os.pread(self.for_scans, min(_CHUNK_BYTES, end - start), start)

    def _open(self, mode: int) -> int:
        descriptor = os.open(self.path, mode)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _load(self) -> dict[str, mx.array]:
        os.lseek(self.for_scans, 0, os.SEEK_SET)  # On macOS, MLX's descriptor shares our offset.
        arrays: Any = mx.load(f"/dev/fd/{self.for_scans}", "safetensors", stream=self._stream)
        return dict(arrays)
