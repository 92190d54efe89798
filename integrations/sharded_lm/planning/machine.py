"""Each rank's machine, and how much of its memory the rank may use."""

import platform
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import mlx.core as mx
import psutil

from sharded_optim.integration import machine_memory, unused_memory

# A CPU reports all of the machine's memory. macOS gives a GPU about this much of it.
_USABLE_BY_CPU = 0.75


@dataclass(frozen=True)
class Machine:
    """What a rank tells the others before a run is planned."""

    identity: str
    on_cpu: bool
    memory: int  # What MLX may use.
    unused: int  # What no other program is using now.
    budget: int | None  # The user's `memory_budget`.
    timeout: float

    @classmethod
    def here(cls, args: SimpleNamespace) -> "Machine":
        on_cpu = mx.default_device() == mx.cpu
        memory = machine_memory()
        shares_system_memory = on_cpu or mx.metal.is_available()
        unused = unused_memory() if shares_system_memory else memory
        return cls(_identity(), on_cpu, memory, unused, args.memory_budget, args.timeout)


def budgets_of(machines: Sequence[Machine], asked: bool) -> list[int]:
    """The most that each rank may use. Unless the user `asked` for a plan, it is a cautious one."""
    budgets = []
    for machine in machines:
        usable = _USABLE_BY_CPU if machine.on_cpu else 1
        cautious = int(machine.memory * usable / _ranks_on(machine, machines))
        budgets.append(machine.budget or (machine.memory if asked else cautious))
    return budgets


def unused_of(machines: Sequence[Machine]) -> list[int]:
    """What each rank can take without taking it from another program. A budget overrides that."""
    return [m.budget or m.unused // _ranks_on(m, machines) for m in machines]


def _ranks_on(machine: Machine, machines: Sequence[Machine]) -> int:
    return sum(other.identity == machine.identity for other in machines)


def _identity() -> str:
    """The same for all ranks on this machine, and for no others.

    The name is not enough: two Macs can have the same one. But machines that reach each other
    cannot have the same addresses.
    """
    addresses = [
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET
    ]
    return " ".join([platform.node(), *sorted(addresses)])
