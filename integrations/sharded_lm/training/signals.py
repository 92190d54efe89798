"""A signal, or output that no one reads any more, stops all ranks at the next update."""

import contextlib
import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from sharded_lm.inputs.errors import printable
from sharded_optim.integration import Cluster


class _Unfailing:
    """A stream that, once it cannot be written, calls `on_failure` and drops what it is given."""

    def __init__(self, stream: TextIO, on_failure: Callable[[], None]) -> None:
        self._stream, self._on_failure = stream, on_failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, operation: Callable[..., Any], *arguments: Any) -> None:
        try:
            operation(*arguments)
        except OSError as error:
            if error.errno != errno.EAGAIN:  # That reader is only slow.
                self._on_failure()
                # Or Python's own last flush would fail, and with it the exit status.
                with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())


def _announce(cluster: Cluster, number: int, saves: str) -> None:
    rank = cluster.rank
    if cluster.loss:
        return
    if number == signal.SIGTERM and cluster.size > 1:
        # A launcher sends this when another rank has died, and then nothing can be saved.
        text = f"\nRank {rank}: got SIGTERM, and is stopping."
    else:
        stopping = f"Rank {rank}: stopping" if cluster.size > 1 else "Stopping"
        text = f"\n{stopping} at the next update, to save {printable(saves)}."
    again = "Press Ctrl-C again" if number == signal.SIGINT else "Again"
    text += f" {again} to exit now.\n"
    with contextlib.suppress(OSError):
        if number == signal.SIGINT and not os.isatty(2):
            # Ctrl-C has also ended any launcher, which was passing our output on to the terminal.
            with open("/dev/tty", "w", encoding="utf-8") as terminal:
                terminal.write(text)
    with contextlib.suppress(OSError):
        if rank == 0:
            os.write(2, text.encode())


@contextlib.contextmanager
def stopping_gently(cluster: Cluster, saves: str) -> Iterator[None]:
    """A second SIGTERM or Ctrl-C exits at once. `saves` tells the user what to wait for."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.SIGTERM, signal.SIGINT]
    # Ctrl-C on a launcher ends its ssh, and so reaches a remote rank as one or more hang-ups.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    # Python runs a handler only when MLX returns, which it may never do. But the signal's
    # number goes down this pipe at once.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def stop() -> None:
        cluster.wants_stop = True

    def listen() -> None:
        asked = False
        while number := os.read(reader, 1):
            if number[0] in numbers:
                stop()
            if number[0] == signal.SIGTERM:
                cluster.watchdog.terminated = True
            if number[0] in (signal.SIGTERM, signal.SIGINT):
                if asked:
                    os._exit(128 + number[0])
                asked = True
                _announce(cluster, number[0], saves)

    # Waits for a download or a load say nothing of how long those of training are.
    cluster.watchdog.longest_wait = 0.0
    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    pipe_before = signal.set_wakeup_fd(writer)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    streams: Any = _Unfailing(sys.stdout, stop), _Unfailing(sys.stderr, stop)
    try:
        with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(pipe_before)
        os.close(writer)
        thread.join()
        os.close(reader)
        cluster.wants_stop = cluster.stopping = False
        cluster.watchdog.terminated = False
