"""Reading an array, or some of its rows, straight into MLX's memory.

The host does the reading and waits for it, so a GPU only ever sees finished arrays.
"""

import bisect
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import mlx.core as mx

from ..compat.arrays import writable
from .files import WeightsFile
from .locator import Place
from .system import drop_from_cache

# An SSD reaches its speed only with several reads in flight.
_THREADS = 8
_CHUNK_BYTES = 2**22
_SAMPLE_BYTES = 2**27


class _Run(NamedTuple):
    """So many bytes of a place, and where they go in the result."""

    source: int
    target: int
    nbytes: int


class _Chunk(NamedTuple):
    """So many bytes of a file, and where they go in the result."""

    file: WeightsFile
    start: int
    target: int
    nbytes: int


class Reader:
    """Reads `Place`s, until `close`. A file that fails or has changed is an OSError."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def whole(self, place: Place) -> mx.array:
        return self._read(place, place.shape[0], [_Run(0, 0, place.nbytes)], is_scan=True)

    def rows(self, place: Place, rows: Sequence[int], packed: bool) -> mx.array:
        """Only `rows`: `packed` together, or each in its own place with zeros between."""
        width = place.nbytes // place.shape[0]
        targets = range(len(rows)) if packed else rows
        runs = [_Run(row * width, target * width, width) for row, target in zip(rows, targets)]
        # Over half of a table, as a prompt takes of the experts, is as good as all of it.
        is_scan = 2 * len(rows) > place.shape[0]
        return self._read(place, len(rows) if packed else place.shape[0], runs, is_scan)

    def rate(self, places: Sequence[Place], at_once: int) -> float:
        """Bytes a second, over a sample of `places`. About `at_once` bytes are held at most."""
        total = sum(min(place.nbytes, at_once) for place in places)
        nbytes, seconds = 0, 0.0
        for place in places[:: max(1, total // _SAMPLE_BYTES)]:
            width = place.nbytes // place.shape[0]
            rows = min(place.shape[0], max(1, min(at_once, _SAMPLE_BYTES) // width))
            runs = [_Run(0, 0, rows * width)]
            for chunk in _chunks(place, runs):
                drop_from_cache(chunk.file.for_scans, chunk.start, chunk.nbytes)
            began = time.perf_counter()
            self._read(place, rows, runs, is_scan=True)
            seconds += time.perf_counter() - began
            nbytes += rows * width
            if nbytes >= _SAMPLE_BYTES:
                break
        return nbytes / seconds

    def _read(self, place: Place, rows: int, runs: Sequence[_Run], is_scan: bool) -> mx.array:
        *outer, last = (rows, *place.shape[1:])
        raw = mx.zeros((*outer, last * place.dtype.size), mx.uint8, stream=mx.cpu)
        chunks = list(_chunks(place, runs))
        # Released at the end, since an idle thread that still refers to it would keep `raw` alive.
        with writable(raw).data.cast("B") as memory:

            def fill(own: Sequence[_Chunk]) -> None:
                for chunk in own:
                    _fill(chunk, memory[chunk.target : chunk.target + chunk.nbytes], is_scan)

            if len(chunks) == 1:
                fill(chunks)
            else:
                firsts = range(min(_THREADS, len(chunks)))
                list(self._threads.map(fill, (chunks[first::_THREADS] for first in firsts)))
        for file in {chunk.file for chunk in chunks}:
            if file.has_changed():
                raise _changed(file)
        return raw.view(place.dtype)


def _chunks(place: Place, runs: Sequence[_Run]) -> Iterator[_Chunk]:
    spans = [file.spans[name] for file, name in place.parts]
    ends = list(itertools.accumulate(span.nbytes for span in spans))
    for source, target, nbytes in runs:
        stop = source + nbytes
        while source < stop:
            index = bisect.bisect_right(ends, source)
            span, left = spans[index], ends[index] - source
            count = min(left, stop - source, _CHUNK_BYTES)
            yield _Chunk(place.parts[index].file, span.start + span.nbytes - left, target, count)
            source, target = source + count, target + count


def _fill(chunk: _Chunk, target: memoryview, is_scan: bool) -> None:
    file, done = chunk.file, 0
    descriptor = file.for_scans if is_scan else file.for_rows
    while done < chunk.nbytes:
        try:
            count = os.preadv(descriptor, [target[done:]], chunk.start + done)
        except OSError as error:
            raise OSError(
                f"cannot read {file.path} ({error.strerror}); check its disk, and run again"
            ) from None
        if not count:
            raise _changed(file)
        done += count


def _changed(file: WeightsFile) -> OSError:
    return OSError(f"{file.path} changed while weights were being read from it; run again")
