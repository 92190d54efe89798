"""How long an update takes: the longer of what overlaps, plus what does not, plus the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..compat.scheduling import command_buffer_limits
from ..plan import memory
from ..plan.buckets import Plan
from .speeds import Speeds
from .work import Work


@dataclass(frozen=True)
class Times:
    """Seconds for an update on one rank. The parts overlap, so their sum may pass `total`."""

    total: float
    compute: float
    link: float
    disk: float
    host: float
    # For as many rows, where no gradient is taken.
    validation: float

    @property
    def bound_by(self) -> str:
        parts = {"compute": self.compute, "link": self.link, "disk": self.disk, "host": self.host}
        return max(parts, key=parts.__getitem__)


@dataclass(frozen=True)
class Passes:
    """An update's gradient passes, and what the traced one stands for."""

    count: float
    # The update's work over the traced one's, and its micro-batches over those that were traced.
    repeats: float
    graphs: float
    compiled: bool
    # The shares of the blocks' forward passes that are not made, and that are made again.
    skipped: float = 0.0
    again: float = 0.0


def update_times(
    plan: Plan, work: Work, passes: Passes, speeds: Speeds, link_rate: float, rank: int
) -> Times:
    forward, backward, head, update = (
        speeds.seconds(tasks) for tasks in (work.forward, work.backward, work.head, work.update)
    )
    forward, backward = forward * (1 - passes.skipped), backward + forward * passes.again
    kernels = sum(sum(tasks.values()) for tasks in (work.forward, work.backward, work.head))
    starts = (kernels * passes.graphs + sum(work.update.values())) * speeds.launch
    compute = (forward + backward + head) * passes.repeats + update + starts
    link = _between(passes.count, lambda count: memory.bytes_in_turn(plan, count) / link_rate)
    disk = _between(
        passes.count, lambda count: _seconds(memory.disk_use(plan, count, rank), speeds)
    )
    nodes = work.nodes * passes.graphs + work.update_nodes
    pauses = work.pauses * passes.graphs + work.update_pauses
    # A compiled step is built once, and only copied at each call.
    host = nodes * speeds.build * (1 if passes.compiled else 2)
    # After a pause the GPU is idle until the host has filled a command buffer.
    host += pauses * speeds.pause + min(nodes, pauses * command_buffer_limits()[0]) * speeds.queue

    moves = [
        (
            traffic,
            traffic.sent_forward / link_rate + traffic.read_forward / speeds.read,
            traffic.sent_backward / link_rate + traffic.read_backward / speeds.read,
        )
        for traffic in memory.traffic_by_unit(plan, rank)
    ]
    hidden = 0.0
    if speeds.overlaps:
        a_pass = passes.repeats / passes.count
        blocks = [(traffic, early, late) for traffic, early, late in moves if traffic.is_block]
        hidden += _hidden(forward * a_pass, [early for _, early, _ in blocks])
        late = [seconds + traffic.written / speeds.write for traffic, _, seconds in blocks]
        hidden += _hidden(backward * a_pass, late)
        hidden *= passes.count
    # New state is written on a thread of its own, while the next is computed.
    state = memory.disk_use(plan, 0, rank).written
    hidden += min(update, state / speeds.write)

    # The host queues work while it is being done, unless it is the slower of the two.
    total = max(compute + link + disk - hidden, nodes * speeds.queue) + host
    validation = (forward + head / 3) * passes.repeats + passes.count * sum(
        early for _, early, _ in moves
    )
    return Times(total, compute, link, disk, host, validation)


def _between(passes: float, seconds: Callable[[int], float]) -> float:
    """Updates differ in their numbers of passes, so the mean need not be whole."""
    whole, part = divmod(passes, 1)
    return (1 - part) * seconds(int(whole)) + (part and part * seconds(int(whole) + 1))


def _seconds(use: memory.DiskUse, speeds: Speeds) -> float:
    return use.read / speeds.read + use.written / speeds.write


def _hidden(compute: float, moves: Sequence[float]) -> float:
    """Each block's transfers run beside the compute of one other block."""
    return sum(min(seconds, compute / len(moves)) for seconds in moves)
