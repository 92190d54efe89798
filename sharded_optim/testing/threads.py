"""Threads for fake ranks. They are reused: MLX never ends the worker of a thread's stream."""

import atexit
import queue
import threading
from collections.abc import Callable

import mlx.core as mx

# MLX walks graphs recursively, and a thread's default stack is small on macOS.
_STACK_BYTES = 2**26
_idle: list["_Worker"] = []


class _Worker(threading.Thread):
    """Runs one job at a time, and is in `_idle` between them. A job of None ends it."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.jobs: queue.SimpleQueue[tuple[Callable[[], None], threading.Event] | None]
        self.jobs = queue.SimpleQueue()
        usual = threading.stack_size(_STACK_BYTES)
        self.start()
        threading.stack_size(usual)

    def run(self) -> None:
        while work := self.jobs.get():
            job, done = work
            job()
            del work, job
            _idle.append(self)
            done.set()
        mx.clear_streams()


def start(job: Callable[[], None]) -> threading.Event:
    """Run `job`, which must not raise, on a thread of its own. The event is set afterwards."""
    done = threading.Event()
    worker = _idle.pop() if _idle else _Worker()
    worker.jobs.put((job, done))
    return done


@atexit.register
def _stop() -> None:
    while _idle:
        worker = _idle.pop()
        worker.jobs.put(None)
        worker.join()
