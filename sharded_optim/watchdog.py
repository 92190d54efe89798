"""Ends a rank that waits for ever, since MLX's backends have no timeouts."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from types import TracebackType

import mlx.core as mx

EXIT_STATUS = 70
_GRACE_SECONDS = 5


class Watchdog:
    """Fires when a meeting, or the work queued on the communication stream, is stuck.

    An idle process is in no meeting and has an empty stream, so it is never mistaken for one
    that is stuck. MLX releases the GIL while it waits, which lets these threads run.
    """

    def __init__(self, rank: int, ranks: int, timeout: float, stream: mx.Stream | None) -> None:
        self.rank, self.ranks, self.timeout = rank, ranks, timeout
        self.step = 0
        self.activity = "start-up"
        self._stream = stream
        self._waits: dict[str, float] = {}
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._watched = threading.get_ident()

    def start(self, owner: object) -> None:
        """Watch for as long as `owner` lives."""
        jobs = [self._watch] if self._stream is None else [self._watch, self._probe]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()
        weakref.finalize(owner, self._stopped.set)
        atexit.register(self._join)
        _exit_on_exception(self.rank)

    @contextlib.contextmanager
    def waiting(self, where: str) -> Iterator[None]:
        self._waits[where] = time.monotonic()
        try:
            yield
        finally:
            del self._waits[where]

    def _ticks(self) -> Iterator[None]:
        while not self._stopped.wait(min(1.0, self.timeout / 4)):
            yield

    def _probe(self) -> None:
        for _ in self._ticks():
            with self.waiting("inside the graph of"):
                try:
                    mx.synchronize(self._stream)
                except RuntimeError as error:
                    # Whoever waits first takes the stream's error. If training never saw it,
                    # it would carry on with whatever the failed transfer left behind.
                    self._fire(f"lost {self._peers()} during {self.activity}: {error}")

    def _watch(self) -> None:
        for _ in self._ticks():
            for where, since in sorted(self._waits.copy().items()):
                if time.monotonic() - since > self.timeout:
                    self._fire(
                        f"has waited {self.timeout:g} s for {self._peers()} {where} "
                        f"{self.activity}. A rank has stopped, is asleep, is cut off or is "
                        "doing something else; if it is only slow, raise `timeout`"
                    )

    def _peers(self) -> str:
        others = [str(rank) for rank in range(self.ranks) if rank != self.rank]
        return f"rank {others[0]}" if len(others) == 1 else f"one of ranks {', '.join(others)}"

    def _fire(self, what: str) -> None:
        frame = sys._current_frames().get(self._watched)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        with contextlib.suppress(OSError, ValueError):
            text = f"sharded-optim: rank {self.rank}, at step {self.step}, {what}.\n{stack}"
            os.write(2, text.encode())
        os._exit(EXIT_STATUS)

    def _join(self) -> None:
        # A thread that is inside MLX when Python shuts down aborts the process.
        self._stopped.set()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)


def die_soon() -> None:
    """End this failing process even if its exit blocks, as MPI's does until all ranks exit."""
    signal.alarm(_GRACE_SECONDS)


def _exit_on_exception(rank: int) -> None:
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        print(f"sharded-optim: rank {rank} stops: {kind.__name__}: {error}", file=sys.stderr)
        if not (hasattr(sys, "ps1") or sys.flags.inspect):
            die_soon()

    sys.excepthook = hook
