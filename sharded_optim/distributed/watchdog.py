"""Ends a rank that waits for ever, since MLX's backends have no timeouts.

MLX releases the GIL while it waits, which lets the watchdog's thread run.
"""

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import NoReturn

import mlx.core as mx

EXIT_STATUS = 70
_GRACE_SECONDS = 5
_TICK_SECONDS = 0.25
# After SIGTERM a rank waits this long, or this many times its longest wait so far if that is more.
_LEAST_PATIENCE_SECONDS = 30
_PATIENCE_FACTOR = 4


class Watchdog:
    """Fires when a meeting, or the work queued on the communication stream, is stuck.

    An idle process is in no meeting and has an empty stream, so it is never mistaken for one
    that is stuck. Only the watchdog of a process's latest meeting is on duty.

    A launcher sends one SIGTERM when another rank has died, which JACCL never reports. A person
    sends the same to stop a healthy run. So once `terminated` is set, the limit is no longer
    `timeout`, but a wait that is far longer than any that this run has come through.
    """

    def __init__(self, rank: int, ranks: int, timeout: float, stream: mx.Stream | None) -> None:
        self.rank, self.timeout = rank, timeout
        others = ", ".join(str(other) for other in range(ranks) if other != rank)
        self.peers = f"rank {others}" if ranks == 2 else f"one of ranks {others}"
        self.step = 0
        self.activity = "start-up"
        self._stream = stream
        self._watched = threading.get_ident()
        self._meetings = 0
        self._in_meeting = False
        # Where the watched thread was at the last tick, and for how many seconds it has been there.
        self._position: object = None
        self._still = 0.0
        # For how many seconds a probe has been waiting for the stream.
        self._probing = 0.0
        # If set, it ends the last message, in the place of the stack.
        self.advice: Callable[[], str] | None = None
        self.terminated = False
        self.longest_wait = 0.0
        self._since_terminated = 0.0

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        self._meetings += 1
        self._in_meeting = True
        _monitor().on_duty = weakref.ref(self)
        try:
            yield
        finally:
            self._in_meeting = False

    def tick(self, monitor: "_Monitor") -> None:
        # Counting ticks, not reading a clock, lets a cluster that was all suspended go on.
        before = self._position
        self._position = self._where()
        if self._position == before:
            self._still += _TICK_SECONDS
        else:
            self.longest_wait = max(self.longest_wait, self._still)
            self._still = 0.0
        if self.terminated:
            self._since_terminated += _TICK_SECONDS
        limit = self._limit()
        probing = monitor.probe.is_alive()
        self._probing = self._probing + _TICK_SECONDS if probing else 0.0
        if self._still >= limit:
            if self._in_meeting:
                self._time_out(limit, "at the meeting for")
            if self._probing >= limit / 2:
                self._time_out(limit, "in a collective that follows the meeting for")
        if self._still >= limit / 2 and self._stream and not (probing or self._in_meeting):
            monitor.send_probe(self)

    def probe(self) -> None:
        """Returns once the stream has done what is queued on it.

        Whoever waits first takes a stream's error, and the other never sees it. So only a thread
        that has stood still for long is probed, and an error taken here ends the process.
        """
        try:
            mx.synchronize(self._stream)
        except RuntimeError as error:
            self._fire(f"had an operation fail after the meeting for {self.activity}: {error}")

    def _limit(self) -> float:
        """How long a wait may last. One that SIGTERM finds under way gets the patience in full."""
        if not self.terminated:
            return self.timeout
        patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_FACTOR * self.longest_wait)
        before_the_signal = max(0.0, self._still - self._since_terminated)
        return min(self.timeout, before_the_signal + patience)

    def _where(self) -> object:
        if self._in_meeting:
            return self._meetings
        frame = sys._current_frames().get(self._watched)
        return self._meetings, frame and (frame.f_code, frame.f_lasti)

    def _time_out(self, limit: float, where: str) -> NoReturn:
        waited = f"has waited {limit:g} s for {self.peers} {where} {self.activity}"
        if limit < self.timeout:
            self._fire(
                f"got SIGTERM and {waited}. That rank seems to have died, so nothing more can be "
                "saved"
            )
        self._fire(
            f"{waited}. A rank has stopped, is asleep, is cut off or is doing something else; if "
            "it is only slow, raise `timeout`"
        )

    def _fire(self, what: str) -> NoReturn:
        try:
            signal.alarm(_GRACE_SECONDS)  # Writing blocks if no one reads our output.
            text = f"sharded-optim: rank {self.rank}, at step {self.step}, {what}."
            if advice := self.advice:
                text += f" {advice()}\n"
            else:
                frame = sys._current_frames().get(self._watched)
                text += "\n" + "".join(traceback.format_stack(frame) if frame else [])
            os.write(2, text.encode(errors="replace"))
        finally:
            os._exit(EXIT_STATUS)


class _Monitor:
    """The process's one watching thread. It runs from the first meeting until Python exits."""

    def __init__(self) -> None:
        self.on_duty: weakref.ref[Watchdog] | None = None
        self.probe = threading.Thread()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def send_probe(self, watchdog: Watchdog) -> None:
        self.probe = threading.Thread(target=watchdog.probe, daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is shutting down.
            self.probe.start()

    def _run(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            watchdog = self.on_duty() if self.on_duty else None
            if watchdog:
                watchdog.tick(self)
            del watchdog  # Or this thread would keep it alive while it sleeps.

    def _stop(self) -> None:
        # A thread that comes back from MLX while Python shuts down aborts the process.
        self._stopped.set()
        self._thread.join()
        if self.probe.is_alive():
            self.probe.join(_GRACE_SECONDS)


def die_soon() -> None:
    """End this failing process even if its exit blocks, as MPI's does until all ranks exit."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_GRACE_SECONDS)


@functools.cache
def _monitor() -> _Monitor:
    monitor = _Monitor()
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        rank = mx.distributed.init().rank()
        print(f"sharded-optim: rank {rank} stops: {kind.__name__}: {error}", file=sys.stderr)
        if not (hasattr(sys, "ps1") or sys.flags.inspect):
            die_soon()

    sys.excepthook = hook
    return monitor
