"""Real ranks as processes on this machine, each with a deadline and a checked exit status."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    status: int
    output: str


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


def has_mpi():
    return sys.platform == "linux" and shutil.which("mpirun") is not None


def call(function, *args):
    """The command that runs `function(*args)`, whose arguments must be JSON."""
    target = f"{function.__module__}:{function.__name__}"
    return [sys.executable, "-m", "tests.support.rank", target, json.dumps(args, default=str)]


class Ranks:
    """`command` on `count` ranks. Each works in `folder`/rank<N>, so they share no disk."""

    def __init__(self, count, command, folder, backend="ring", env=None):
        self.count, self.folder, self.backend = count, Path(folder), backend
        paths = [str(ROOT), (env or {}).get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
        env = os.environ | {"PYTHONUNBUFFERED": "1"} | (env or {})
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        for rank in range(count):
            (self.folder / f"rank{rank}").mkdir(parents=True, exist_ok=True)
            (self.folder / f"status{rank}").unlink(missing_ok=True)
            (self.folder / f"log{rank}").write_text("")
        command = list(map(str, command))
        self.processes = (self._mpi if backend == "mpi" else self._ring)(command, env)

    def _ring(self, command, env):
        hostfile = self.folder / "hosts.json"
        hostfile.write_text(json.dumps([[f"127.0.0.1:{p}"] for p in free_ports(self.count)]))
        processes = []
        for rank in range(self.count):
            ring = {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hostfile)} if self.count > 1 else {}
            processes.append(self._spawn(command, env | ring, f"rank{rank}", f"log{rank}"))
        return processes

    def _mpi(self, command, env):
        # mpirun reports one status for all, so each rank's shell notes its own.
        script = 'r=$OMPI_COMM_WORLD_RANK; cd rank$r; "$@" >../log$r 2>&1; echo $? >../status$r'
        options = ["--oversubscribe", "--allow-run-as-root", "--mca", "btl", "self,vader"]
        options += ["--mca", "oob_tcp_if_include", "lo", "--mca", "mpi_yield_when_idle", "1"]
        options += ["--mca", "orte_allowed_exit_without_sync", "1", "--bind-to", "none"]
        mpirun = ["mpirun", *options, "-n", str(self.count), "sh", "-c", script, "sh", *command]
        return [self._spawn(mpirun, env | {"MLX_MPI_LIBNAME": "libmpi.so.40"}, ".", "mpirun.log")]

    def _spawn(self, command, env, cwd, log):
        with open(self.folder / log, "w") as output:
            return subprocess.Popen(
                command,
                env=env,
                cwd=self.folder / cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def output(self, rank):
        return (self.folder / f"log{rank}").read_text(errors="replace")

    def wait(self, deadline, ranks=None):
        """The outcome of each of `ranks`, or of all. Fails if one outlives `deadline` seconds."""
        end, ranks = time.monotonic() + deadline, ranks or range(self.count)
        waited = self.processes if self.backend == "mpi" else [self.processes[r] for r in ranks]
        try:
            for process in waited:
                process.wait(max(0, end - time.monotonic()))
        except subprocess.TimeoutExpired:
            logs = "\n".join(f"--- rank {r}\n{self.output(r)[-3000:]}" for r in range(self.count))
            raise AssertionError(f"still running after {deadline} s\n{logs}") from None
        return [Outcome(self._status(rank), self.output(rank)) for rank in ranks]

    def _status(self, rank):
        if self.backend != "mpi":
            return self.processes[rank].returncode
        noted = self.folder / f"status{rank}"
        return int(noted.read_text() or -1) if noted.exists() else -1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            # mpirun must be left time to end its own children.
            process.terminate() if self.backend == "mpi" else process.kill()
            process.wait()


def outcomes(count, command, folder, deadline=240, **keywords):
    with Ranks(count, command, folder, **keywords) as ranks:
        return ranks.wait(deadline)


def succeed(count, command, folder, **keywords):
    results = outcomes(count, command, folder, **keywords)
    logs = "\n".join(f"--- rank {r}: {o.status}\n{o.output[-4000:]}" for r, o in enumerate(results))
    assert all(result.status == 0 for result in results), logs
    return results


def launch(count, function, folder, *args, **keywords):
    """What `function(*args)` returns on each of `count` real ranks, all of which must succeed."""
    succeed(count, call(function, *args), folder, **keywords)
    return [json.loads(Path(folder, f"rank{r}", "result.json").read_text()) for r in range(count)]


def verdicts(cases, check):
    """On a rank: several cases in one launch. For each, None or why its assertions failed."""
    results = {}
    for name, case in cases.items():
        try:
            check(name, case)
            results[name] = None
        except AssertionError as error:
            results[name] = str(error) or "failed"
    return results
