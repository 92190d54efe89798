"""Safetensors files written and read a piece at a time, by rank 0, for all ranks.

The `safetensors` package and MLX both need every tensor in memory at once.
"""

import contextlib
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
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import fcntl

        # On macOS, fsync stops at the drive's cache.
        fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009


def publish(partial: Path, path: Path) -> None:
    """Give a finished file or folder its name, durably."""
    os.replace(partial, path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def partial_of(path: Path) -> Path:
    """Where `path` is written until it is whole. No loader's pattern matches it."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into one that names the file and the fix."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Rank 0 cannot write {path}: {error.strerror or error}. Free some space, or choose "
            "a folder that it can write to",
        ) from error


def write_text(path: Path, text: str) -> None:
    """This rank alone: write a small file atomically."""
    with writing(path):
        with open(partial_of(path), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            sync(file.fileno())
        publish(partial_of(path), path)


def write(cluster: Cluster, paths: Sequence[Path], entries: Sequence[Entry], what: str) -> str:
    """All ranks: stream `entries` into each of `paths`, atomically. Returns rank 0's SHA-256."""
    paths = paths if cluster.rank == 0 else []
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
                partial_of(path).unlink(missing_ok=True)
                file.close()
    return digest.hexdigest()


def _gathered(cluster: Cluster, entries: Sequence[Entry]) -> Iterator[list[mx.array]]:
    """The file's data in order, as much at a time as one gathered piece holds."""
    comm, chunks, current = cluster.comm, list[mx.array](), None
    for entry in track("save", entries):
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
