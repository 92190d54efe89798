"""When queued work finishes, and so frees what it holds.

MLX allocates an output when the host queues its operation, and frees the inputs when a whole
*batch* of operations has run. The host stops while more than ten batches are unfinished. Devices
are taken to be slower than the host, as they are at any size where memory matters.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..compat.graph import Stream
from ..compat.scheduling import CPU_DISPATCHES_PER_TASK, MOST_TASKS, command_buffer_limits

Held = TypeVar("Held")


@dataclass(eq=False)
class Batch(Generic[Held]):
    """A Metal command buffer, or ten dispatches on a CPU stream: open, then closed, then done."""

    lane: "_Lane[Held]"
    held: list[Held] = field(default_factory=list)
    # Batches of other streams whose results it waits for.
    needs: "set[Batch[Held]]" = field(default_factory=set)
    # Only a batch that was closed because it was full counts among the host's ten.
    counted: bool = False
    number: int = 0  # In the order of closing.
    used: bool = False
    done: bool = False


class _Lane(Generic[Held]):
    """One stream's batches, and how full its open one is."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.open: Batch[Held] = Batch(self)
        self.closed: deque[Batch[Held]] = deque()
        self.dispatches = self.elements = 0
        # The buffers whose elements the open command buffer has counted already.
        self.bound: set[Held] = set()


class Queues(Generic[Held]):
    """All streams. `release` is called for each thing that a batch held, as the batch finishes."""

    def __init__(self, release: Callable[[Held], None]) -> None:
        self._release = release
        self._lanes: dict[Stream, _Lane[Held]] = {}
        self._numbers = itertools.count()
        self._unfinished = 0
        self._most_kernels, self._most_elements = command_buffer_limits()

    def open_batch(self, stream: Stream) -> Batch[Held]:
        if stream not in self._lanes:
            self._lanes[stream] = _Lane(stream.on_gpu)
        batch = self._lanes[stream].open
        batch.used = True
        return batch

    def wait_for(self, stream: Stream, source: Batch[Held]) -> None:
        """The next operation on `stream` uses a result of `source`."""
        batch = self.open_batch(stream)
        if source.done or source.lane is batch.lane:
            return
        batch.needs.add(source)
        # Waiting and signalling each end Metal's encoder, and the next one counts buffers anew.
        batch.lane.bound.clear()
        if source is source.lane.open:
            source.lane.bound.clear()
            if not source.lane.on_gpu:  # A CPU runs what it has, and waits for no batch to fill.
                self._close(source.lane, counted=False)

    def queue(self, stream: Stream, dispatches: int, touched: Iterable[tuple[Held, int]]) -> None:
        """Add an operation, which touches so many elements of each buffer, and wait if need be."""
        lane = self._lanes[stream]
        if lane.on_gpu:
            self._queue_on_gpu(lane, dispatches, touched)
        else:
            # The CPU queues one more dispatch behind each operation, to free its inputs.
            total = lane.dispatches + dispatches + 1
            filled, lane.dispatches = divmod(total, CPU_DISPATCHES_PER_TASK)
            for _ in range(filled):
                self._close(lane, counted=True)
        if self._unfinished > MOST_TASKS:
            self._commit_gpu()
        while self._unfinished > MOST_TASKS:
            self.finish(self._next_to_finish())

    def commit(self) -> list[Batch[Held]]:
        """The end of an evaluation. Returns each stream's last batch."""
        last = [lane.open for lane in self._lanes.values()]
        for lane in self._lanes.values():
            self._close(lane, counted=False)
        return last

    def finish(self, batch: Batch[Held]) -> None:
        """Let `batch` run, after those before it on its stream and those that it waits for."""
        while not batch.done and batch.lane.closed:
            first = batch.lane.closed.popleft()
            first.done = True
            if first.counted:
                self._unfinished -= 1
            for source in first.needs:
                self.finish(source)
            first.needs.clear()
            while first.held:
                self._release(first.held.pop())

    def _queue_on_gpu(
        self, lane: _Lane[Held], kernels: int, touched: Iterable[tuple[Held, int]]
    ) -> None:
        lane.dispatches += kernels
        for buffer, elements in touched:
            if buffer not in lane.bound:
                lane.bound.add(buffer)
                lane.elements += elements
        if lane.dispatches > self._most_kernels or lane.elements >= self._most_elements:
            self._close(lane, counted=True)

    def _commit_gpu(self) -> None:
        """Before the host waits, it hands the GPU whatever it has queued."""
        for lane in self._lanes.values():
            if lane.on_gpu and lane.open.used:
                self._close(lane, counted=False)

    def _close(self, lane: _Lane[Held], counted: bool) -> None:
        batch = lane.open
        lane.open = Batch(lane)
        batch.counted = counted
        batch.number = next(self._numbers)
        lane.closed.append(batch)
        if counted:
            self._unfinished += 1
        if lane.on_gpu:
            lane.dispatches = lane.elements = 0
            lane.bound.clear()

    def _next_to_finish(self) -> Batch[Held]:
        """A CPU's batch that waits for nothing is over sooner than a GPU's. Else the oldest."""
        firsts = [lane.closed[0] for lane in self._lanes.values() if lane.closed]
        for batch in firsts:
            if not batch.lane.on_gpu and all(source.done for source in batch.needs):
                return batch
        return min(firsts, key=lambda batch: batch.number)
