"""SIGTERM and Ctrl-C: the first asks all ranks to stop at the next update, a second exits."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from sharded_optim.integration import Cluster


@contextlib.contextmanager
def stopping_gently(cluster: Cluster) -> Iterator[None]:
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

    def listen() -> None:
        while number := os.read(reader, 1):
            if number[0] not in numbers or (cluster.wants_stop and number[0] == signal.SIGHUP):
                continue
            if cluster.wants_stop:
                os._exit(128 + number[0])
            cluster.wants_stop = True
            with contextlib.suppress(OSError):
                text = f"Rank {cluster.rank}: stopping at the next update. Again to exit now.\n"
                os.write(2, text.encode())

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    pipe_before = signal.set_wakeup_fd(writer)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(pipe_before)
        os.close(writer)
        thread.join()
        os.close(reader)
        cluster.wants_stop = cluster.stopping = False
