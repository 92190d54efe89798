"""Reading an array, or some of its rows, straight into MLX's memory.

The host does the reading and waits for it, so a GPU only ever sees finished arrays.
"""

import bisect
import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

from ..compat.arrays import writable
from .places import Place, Span

# An SSD reaches its speed only with several reads in flight.
_THREADS = 8
_CHUNK_BYTES = 2**22
_SAMPLE_BYTES = 2**27


class Reader:
    """Reads `Place`s, until `close`."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def whole(self, place: Place) -> mx.array:
        return self._read(place, place.shape[0], [(0, 0, place.nbytes)])

    def rows(self, place: Place, rows: Sequence[int], packed: bool) -> mx.array:
        """Only `rows`: `packed` together, or each in its own place with zeros between."""
        width = place.nbytes // place.shape[0]
        targets = range(len(rows)) if packed else rows
        copies = [(row * width, target * width, width) for row, target in zip(rows, targets)]
        return self._read(place, len(rows) if packed else place.shape[0], copies)

    def rate(self, places: Sequence[Place], at_once: int) -> float:
        """Bytes a second, over a sample of `places`. About `at_once` bytes are held at most."""
        total = sum(min(place.nbytes, at_once) for place in places)
        nbytes, seconds = 0, 0.0
        for place in places[:: max(1, total // _SAMPLE_BYTES)]:
            width = place.nbytes // place.shape[0]
            rows = min(place.shape[0], max(1, min(at_once, _SAMPLE_BYTES) // width))
            _drop_from_cache(_chunks(place, 0, rows * width))
            began = time.perf_counter()
            self._read(place, rows, [(0, 0, rows * width)])
            seconds += time.perf_counter() - began
            nbytes += rows * width
            if nbytes >= _SAMPLE_BYTES:
                break
        return nbytes / seconds

    def _read(self, place: Place, rows: int, copies: list[tuple[int, int, int]]) -> mx.array:
        """Each of `copies` is a byte of the place, a byte of the result, and a count."""
        *outer, last = (rows, *place.shape[1:])
        raw = mx.zeros((*outer, last * place.dtype.size), mx.uint8, stream=mx.cpu)
        memory = writable(raw).data.cast("B")
        spans, targets = [], []
        for source, target, nbytes in copies:
            for span in _chunks(place, source, nbytes):
                spans.append(span)
                targets.append(memory[target : target + span.nbytes])
                target += span.nbytes
        if len(spans) == 1:
            _fill(spans[0], targets[0])
        else:
            list(self._threads.map(_fill, spans, targets))
        # An idle thread may still refer to its target, which must not keep the array alive.
        for view in targets:
            view.release()
        for file in {span.file for span in spans}:
            if file.has_changed():
                raise _changed(file.name)
        return raw.view(place.dtype)


def _chunks(place: Place, start: int, nbytes: int) -> Iterator[Span]:
    """Where those bytes of the array lie."""
    ends = list(itertools.accumulate(span.nbytes for span in place.spans))
    stop = start + nbytes
    while start < stop:
        index = bisect.bisect_right(ends, start)
        span = place.spans[index]
        left = ends[index] - start
        count = min(left, stop - start, _CHUNK_BYTES)
        yield Span(span.file, span.start + span.nbytes - left, count)
        start += count


def _fill(span: Span, target: memoryview) -> None:
    done = 0
    while done < span.nbytes:
        try:
            count = os.preadv(span.file.descriptor, [target[done:]], span.start + done)
        except OSError as error:
            raise OSError(
                f"cannot read {span.file.name} ({error.strerror}); check its disk, and run again"
            ) from None
        if not count:
            raise _changed(span.file.name)
        done += count


def _changed(name: str) -> OSError:
    return OSError(f"{name} changed while weights were being read from it; run again")


def _drop_from_cache(spans: Iterable[Span]) -> None:
    """macOS has no such call. But there too, a model that does not fit is mostly not cached."""
    if sys.platform == "linux":
        for span in spans:
            os.posix_fadvise(span.file.descriptor, span.start, span.nbytes, os.POSIX_FADV_DONTNEED)
