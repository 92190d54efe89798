"""Safetensors files written a piece at a time, by rank 0, for all ranks.

The `safetensors` package and MLX both need every tensor in memory at once.
"""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx

from ..compat.arrays import raw_bytes
from ..compat.loads import finish_loads
from ..distributed.cluster import Cluster
from ..layout.partition import Partition
from ..layout.pieces import Layout, Tensor, dtype_name
from ..state.progress import track
from .files import check_not_folder, flush_to_disk, partial_of, publish, writing

_SYNC_BYTES = 2**28


def dtype_code(dtype: mx.Dtype) -> str:
    """Such as BF16, F32 or U8."""
    name = dtype_name(dtype)
    if name == "bool":
        return "BOOL"
    kind = "BF" if name == "bfloat16" else name[0].upper()
    return f"{kind}{8 * dtype.size}"


@dataclass(frozen=True)
class Entry:
    """A tensor of a file, and the shards that it is made from."""

    name: str
    tensor: Tensor
    dtype: mx.Dtype
    layout: Layout
    # This rank's shard of each piece. Called only as the piece is written.
    read: Callable[[int], mx.array]

    @property
    def nbytes(self) -> int:
        return self.tensor.size * self.dtype.size


def computed(name: str, whole: mx.array) -> Entry:
    """An entry for a lazy array that all ranks compute. It is freed once it has been written."""
    tensor = Tensor(name, tuple(whole.shape), whole.dtype)
    layout = Layout([tensor], Partition(1))
    pieces = dict(enumerate(layout.pack({tensor: whole}, tensor.dtype)))
    return Entry(name, tensor, tensor.dtype, layout, pieces.pop)


def header_of(entries: Sequence[Entry]) -> dict[str, Any]:
    header = {}
    offset = 0
    for entry in entries:
        header[entry.name] = {
            "dtype": dtype_code(entry.dtype),
            "shape": list(entry.tensor.shape),
            "data_offsets": [offset, offset + entry.nbytes],
        }
        offset += entry.nbytes
    return header


def write(cluster: Cluster, paths: Sequence[Path], entries: Sequence[Entry], what: str) -> str:
    """All ranks: stream `entries` into each of `paths`, atomically. Returns rank 0's SHA-256."""
    paths = list(dict.fromkeys(paths)) if cluster.rank == 0 else []
    files: list[BinaryIO] = []
    digest = hashlib.sha256()
    unsynced = 0

    def put(data: bytes | memoryview, last: bool = False) -> None:
        nonlocal unsynced
        digest.update(data)
        unsynced += len(data)
        # Often enough that no single wait for the disk looks like a hang to the other ranks.
        flush = last or unsynced > _SYNC_BYTES
        if flush:
            unsynced = 0
        for path, file in zip(paths, files):
            with writing(path):
                file.write(data)
                if flush:
                    file.flush()
                    flush_to_disk(file.fileno())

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
                if not files:
                    chunks.clear()
                while chunks:  # Each is freed as soon as it is written.
                    put(raw_bytes(chunks.pop(0)).data)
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


def write_lazy(path: Path, arrays: dict[str, mx.array]) -> None:
    """On a single rank: evaluate, write and free one array at a time. `arrays` is emptied."""
    entries = [computed(name, arrays.pop(name)) for name in list(arrays)]
    write(Cluster(None, math.inf), [path], entries, "saving the weights")


def _gathered(cluster: Cluster, entries: Sequence[Entry]) -> Iterator[list[mx.array]]:
    """The file's data in order, as much at a time as one gathered piece holds.

    It is always the same list, which the caller must empty.
    """
    comm = cluster.comm
    chunks: list[mx.array] = []
    current = None
    for entry in track("save", entries):
        for index, segment in entry.layout.places[entry.tensor]:
            if current != (entry.layout, index):
                yield chunks
                current = (entry.layout, index)
                flat = entry.read(index)
                if comm.size == 1 or comm.overlaps:  # It orders transfers, so all ranks or none.
                    finish_loads([flat])
                if entry.layout.partition.ranks > 1:
                    flat = comm.gather(flat, entry.name, entry.dtype)
                comm.chain.evaluate(flat)
            chunks.append(segment.within(flat).astype(entry.dtype))
    yield chunks
