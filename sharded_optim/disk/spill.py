"""Training state on disk: a file for each array, written once and removed when it is replaced.

A write needs its array's value, so a step is evaluated in *rounds*, each written and freed while
the next is computed. That cannot be done inside a compiled function.
"""

import contextlib
import math
import os
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..compat.arrays import raw_bytes
from ..compat.loads import once_read
from ..compat.transforms import Arrays
from ..distributed.cluster import Cluster
from ..state.backing import Backing
from .scratch import Scratch
from .system import pass_cache_by


def unreadable(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Stands for what a faulty disk has lost, until the ranks meet and raise."""
    return mx.full(shape, math.nan if mx.issubdtype(dtype, mx.floating) else 0, dtype)


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class Stored:
    """An array that is in memory until its round is written, and then in a file."""

    def __init__(self, array: mx.array) -> None:
        self.array: mx.array | None = array
        self.shape, self.dtype = array.shape, array.dtype
        self.path = Path()


class Spill(Backing):
    """The backing on disk.

    An array is put in the open round. That round then ends, is started, and is written while the
    next one runs. After `finish`, all that was put is in files.
    """

    holds_arrays = False

    def __init__(self, scratch: Scratch, cluster: Cluster) -> None:
        self._scratch, self._cluster = scratch, cluster
        self._stream = cluster.comm.stream
        self._open: list[Stored] = []
        # Each round's arrays to store, and others that must be computed before those are freed.
        self._rounds: deque[tuple[list[Stored], Arrays]] = deque()
        self._running: list[Stored] = []

    def put(self, array: mx.array) -> Stored:
        self._open.append(Stored(array))
        return self._open[-1]

    def end_round(self, also: Arrays = ()) -> None:
        self._rounds.append((self._open, also))
        self._open = []

    def start_rounds(self) -> None:
        """Start each round that has ended, and meanwhile write the one before it."""
        while self._rounds:
            stored, also = self._rounds.popleft()
            with self._writing(), self._cluster.naming_faults():
                mx.async_eval([s.array for s in stored], also)
            self._running = stored

    def finish(self) -> None:
        self.start_rounds()
        if self._running:
            with self._writing():
                pass

    def get(self, handle: Any) -> mx.array:
        return once_read(self.get_to_send(handle), self._stream)

    def preparing_to_send(self) -> contextlib.AbstractContextManager[object]:
        """Compute must not wait for the disk, so what comes from there is cast as it arrives."""
        stream: Any = mx.stream(self._stream)
        return stream  # type: ignore[no-any-return]

    def get_to_send(self, handle: Any) -> mx.array:
        """A new lazy read, which holds the file's contents even if it is removed."""
        if isinstance(handle, mx.array):  # The store's mark for a gradient that is absent.
            return handle
        stored: Stored = handle
        if stored.array is not None:
            return stored.array
        with self._scratch.guarded():
            if not self._cluster.fault():
                with open(stored.path, "rb") as file:
                    pass_cache_by(file.fileno())
                    raw = mx.load(f"/dev/fd/{file.fileno()}", "npy", stream=self._stream)
                assert isinstance(raw, mx.array)
                with mx.stream(self._stream):
                    return raw.view(stored.dtype).reshape(stored.shape)
        return unreadable(stored.shape, stored.dtype)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Wait for the running round, and write it on another thread while the block runs."""
        with self._cluster.naming_faults():
            mx.eval([stored.array for stored in self._running])
        files = {}
        for stored in self._running:
            if stored.array is not None and not self._cluster.fault():
                stored.path = self._scratch.new_file(".npy")
                weakref.finalize(stored, _discard, stored.path)
                files[stored.path] = raw_bytes(stored.array)
        with ThreadPoolExecutor(1, "spill") as writer:
            written = writer.submit(self._write, files)
            yield
        written.result()
        while self._running:
            self._running.pop().array = None

    def _write(self, files: Mapping[Path, np.ndarray]) -> None:
        with self._scratch.guarded():
            for path, raw in files.items():
                with open(path, "wb") as file:
                    pass_cache_by(file.fileno())
                    # `np.save` would hide the cause of a failed write.
                    header = np.lib.format.header_data_from_array_1_0(raw)
                    np.lib.format.write_array_header_1_0(file, header)
                    file.write(raw.data)
