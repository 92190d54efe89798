"""Safetensors files written a piece at a time, by rank 0, for all ranks.

The `safetensors` package and MLX both need every tensor in memory at once.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx

from .cluster import Cluster
from .layout import Sharded, Tensor, dtype_name
from .progress import track
from .store import raw_bytes

_SYNC_BYTES = 2**28


def dtype_code(dtype: mx.Dtype) -> str:
    """Such as BF16, F32 or U8."""
    name = dtype_name(dtype)
    kind = "BF" if name == "bfloat16" else name[0].upper()
    return "BOOL" if name == "bool" else f"{kind}{8 * dtype.size}"


@dataclass(frozen=True)
class Entry:
    """A tensor of a file, and the shards that it is made from."""

    name: str
    tensor: Tensor
    dtype: mx.Dtype
    source: Sharded

    @property
    def nbytes(self) -> int:
        return self.tensor.size * self.dtype.size


def header_of(entries: Sequence[Entry]) -> dict[str, Any]:
    header, offset = {}, 0
    for entry in entries:
        header[entry.name] = {
            "dtype": dtype_code(entry.dtype),
            "shape": list(entry.tensor.shape),
            "data_offsets": [offset, offset + entry.nbytes],
        }
        offset += entry.nbytes
    return header


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    with contextlib.suppress(AttributeError, OSError):
        # On macOS, fsync stops at the drive's cache.
        fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009


def publish(partial: Path, path: Path) -> None:
    """Give a finished file or folder its name, durably."""
    os.replace(partial, path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some shares cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def partial_of(path: Path) -> Path:
    """Where `path` is written until it is whole. No loader's pattern matches it."""
    return path.with_name(f".{path.name}.partial")


class _WriteError(OSError):
    """Names its file already."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into one that names the file and the fix."""
    try:
        yield
    except _WriteError:
        raise
    except OSError as error:
        raise _WriteError(
            error.errno,
            f"Rank 0 cannot write {path}: {error.strerror or error}. Free some space, or choose "
            "a folder that it can write to",
        ) from error


def check_not_folder(path: Path) -> None:
    """The rename would find this out, but only after the whole file was written."""
    with writing(path):
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))


def write_text(path: Path, text: str) -> None:
    """This rank alone: write a small file atomically."""
    with writing(path):
        try:
            with open(partial_of(path), "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                sync(file.fileno())
            publish(partial_of(path), path)
        finally:
            partial_of(path).unlink(missing_ok=True)


def write(cluster: Cluster, paths: Sequence[Path], entries: list[Entry], what: str) -> str:
    """All ranks: stream `entries` into each of `paths`, atomically. Returns rank 0's SHA-256.

    It empties `entries` as it goes, so that shards computed for this file do not pile up.
    """
    paths = list(dict.fromkeys(paths)) if cluster.rank == 0 else []
    files: list[BinaryIO] = []
    digest, unsynced = hashlib.sha256(), 0

    def put(data: bytes | memoryview, last: bool = False) -> None:
        nonlocal unsynced
        digest.update(data)
        unsynced += len(data)
        # Often enough that no single wait for the disk looks like a hang to the other ranks.
        flush, unsynced = (True, 0) if last or unsynced > _SYNC_BYTES else (False, unsynced)
        for path, file in zip(paths, files):
            with writing(path):
                file.write(data)
                if flush:
                    file.flush()
                    sync(file.fileno())

    try:
        with cluster.together(what):
            for path in paths:
                check_not_folder(path)
                with writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    files.append(open(partial_of(path), "wb"))  # noqa: SIM115
            header = json.dumps({"__metadata__": {"format": "mlx"}} | header_of(entries)).encode()
            header += b" " * (-len(header) % 8)
            put(len(header).to_bytes(8, "little") + header)
        for chunks in _gathered(cluster, entries):
            with cluster.together(what):
                while chunks and files:
                    put(raw_bytes(chunks.pop(0)).data)
                chunks.clear()
        with cluster.together(what):
            put(b"", last=True)
            for path in paths:
                with writing(path):
                    publish(partial_of(path), path)
    finally:
        for path, file in zip(paths, files):
            with contextlib.suppress(OSError):
                try:
                    file.close()
                finally:
                    partial_of(path).unlink(missing_ok=True)
    return digest.hexdigest()


def _gathered(cluster: Cluster, entries: list[Entry]) -> Iterator[list[mx.array]]:
    """The file's data in order, as much at a time as one gathered piece holds."""
    comm, chunks, current = cluster.comm, list[mx.array](), None
    for _ in track("save", range(len(entries))):
        entry = entries.pop(0)
        layout = entry.source.layout
        for index, segment in layout.places[entry.tensor]:
            if current != (layout, index):
                yield chunks
                current, flat = (layout, index), entry.source.shards[index]
                if layout.pieces[index].ranks > 1:
                    flat = comm.gather(flat, entry.name, entry.dtype)
                    comm.schedule = 0
                mx.eval(flat)
            chunks.append(segment.within(flat).astype(entry.dtype))
    yield chunks
