"""Where a benchmark's ranks run: on this machine, or across a slow link made inside it."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Host:
    address: str = "127.0.0.1"
    interface: str = ""
    prefix: tuple[str, ...] = ()


@contextlib.contextmanager
def slow_link(rate: str, burst: str = "1mb") -> Iterator[list[Host]]:
    """Two network namespaces joined by a link of `rate` each way. Needs Linux and root."""

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    names = [f"zero{os.getpid()}{end}" for end in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add end netns {names[0]} type veth peer name end netns {names[1]}")
        hosts = []
        for number, name in enumerate(names, 1):
            host = Host(f"10.77.0.{number}", "end", ("ip", "netns", "exec", name))
            run(f"ip -n {name} address add {host.address}/24 dev end")
            run(f"ip -n {name} link set end up")
            run(f"ip -n {name} link set lo up")
            # As on macOS. BBR is slow to fill a link that is idle now and then.
            run(f"ip -n {name} route replace 10.77.0.0/24 dev end congctl cubic")
            run(f"tc -n {name} qdisc add dev end root tbf rate {rate} burst {burst} limit 8mb")
            hosts.append(host)
        yield hosts


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launch(hosts: list[Host], command: list[str], deadline: float) -> str:
    """Run `command` as one rank on each host, and return what the ranks printed.

    Not through mlx.launch, which spins a core for each rank and so distorts timings.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        hostfile, log = Path(folder, "hosts.json"), Path(folder, "log")
        hostfile.write_text(json.dumps([[f"{host.address}:{_free_port()}"] for host in hosts]))
        shared = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": str(_free_port())}
        shared |= {"WORLD_SIZE": str(len(hosts)), "MLX_HOSTFILE": str(hostfile)}
        output, ranks = stack.enter_context(open(log, "a")), []
        for rank, host in enumerate(hosts):
            own = {"MLX_RANK": str(rank), "RANK": str(rank)}
            own |= {"GLOO_SOCKET_IFNAME": host.interface} if host.interface else {}
            env = os.environ | (shared | own if len(hosts) > 1 else {})
            ranks.append(
                subprocess.Popen([*host.prefix, *command], env=env, stdout=output, stderr=output)
            )
            stack.callback(ranks[-1].kill)
        end = time.monotonic() + deadline
        if any(rank.wait(max(0, end - time.monotonic())) for rank in ranks):
            raise RuntimeError(f"A rank of {' '.join(command)} failed:\n{log.read_text()[-3000:]}")
        return log.read_text()
