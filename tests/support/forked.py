"""Real ring ranks that start in an instant: copies of a process that has done the imports."""

import atexit
import json
import multiprocessing
import os
import sys
import time

from tests.support.cluster import Outcome, free_ports

# Apple's frameworks do not survive a fork.
_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


def _play(folder, rank, function, args):
    os.environ.update(MLX_RANK=str(rank), MLX_HOSTFILE=str(folder / "hosts.json"))
    os.chdir(folder / f"rank{rank}")
    with open(folder / f"log{rank}", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    function(rank, *args)
    atexit._run_exitfuncs()  # As the end of a command does, and that of a forked process may not.


class Forked:
    """`function(rank, *args)` on `count` ranks, each in `folder`/rank<N>."""

    def __init__(self, count, folder, function, *args):
        _CONTEXT.set_forkserver_preload(["sharded_lm.lora", function.__module__])
        self.folder, self.processes = folder, []
        for rank in range(count):
            (folder / f"rank{rank}").mkdir(parents=True, exist_ok=True)
            (folder / f"log{rank}").write_text("")
        hosts = [[f"127.0.0.1:{port}"] for port in free_ports(count)]
        (folder / "hosts.json").write_text(json.dumps(hosts))
        for rank in range(count):
            process = _CONTEXT.Process(target=_play, args=(folder, rank, function, args))
            process.start()
            self.processes.append(process)

    def output(self, rank):
        return (self.folder / f"log{rank}").read_text(errors="replace")

    def wait_for(self, rank, text, deadline=240):
        end = time.monotonic() + deadline
        while text not in self.output(rank):
            assert time.monotonic() < end and self.processes[rank].is_alive(), self.output(rank)
            time.sleep(0.05)

    def wait(self, ranks=None, deadline=240):
        end, ranks = time.monotonic() + deadline, ranks or range(len(self.processes))
        for rank in ranks:
            self.processes[rank].join(max(0, end - time.monotonic()))
            assert not self.processes[rank].is_alive(), f"still running\n{self.output(rank)}"
        return [Outcome(self.processes[rank].exitcode, self.output(rank)) for rank in ranks]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
