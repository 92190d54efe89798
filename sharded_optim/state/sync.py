"""Makes the ranks meet after a step is traced and before it is evaluated, compiled or not."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..compat.transforms import listening_tuple, value_of
from ..distributed.cluster import Cluster
from ..errors import ClusterError
from .status import Status

STEP = "a training step"
UPDATE = "an update"


class StepSync:
    """A compiled step runs no Python of ours, except to rebuild the tuple in `state`.

    The tuple holds a count of steps and a hash of their collectives. Neither depends on a
    collective, so a rank can read them, and meet, before it evaluates the step.
    """

    def __init__(self, cluster: Cluster, status: Status) -> None:
        self.cluster, self.chain, self.status = cluster, cluster.comm.chain, status
        self.compiling = False
        # Called when arrays from before are no longer valid: a trace has begun or ended.
        self.on_boundary: list[Callable[[], None]] = []
        # Called once, before the next graph is evaluated.
        self.before_next: list[Callable[[], None]] = []
        self._count = 0
        self._last_status: dict[str, Any] | None = None
        self._tuple = listening_tuple(self._rebuilt)
        self.state: dict[str, Any] = {"link": self.chain.tail}
        self.state["counter"] = self._tuple([mx.array([0, 0], mx.uint32)])

    def announce(self, activity: str) -> None:
        """The graph issued so far may be evaluated next: meet now, or after the compiled call."""
        schedule = self.chain.take_schedule()
        self.state["link"] = self.chain.tail
        if self.compiling:
            (counter,) = self.state["counter"]
            counter = counter * mx.array([1, 31], mx.uint32) + mx.array([1, schedule], mx.uint32)
            self.state["counter"] = self._tuple([counter])
        else:
            self._meet(activity, schedule)

    def extend(self) -> None:
        """Add the collectives issued since the meeting, which are the same on every rank."""
        self.chain.take_schedule()
        self.state["link"] = self.cluster.agreed = self.chain.tail

    def check(self) -> None:
        """Raise what the latest update found."""
        self._last_status = None
        self.status.check()

    def _meet(self, activity: str, schedule: int) -> None:
        while self.before_next:
            self.before_next.pop()()
        self.cluster.watchdog.step += activity == STEP
        try:
            self.cluster.meet(activity, schedule, binding=activity in (STEP, UPDATE))
        except ClusterError:
            # What was refused must not run behind some later collective, such as a save's.
            self.state["link"] = mx.array(0)
            self.chain.restart(self.state["link"])
            raise

    def _rebuilt(self, counter: mx.array) -> None:
        value = value_of(counter)
        stepped = value is not None and value[0] > self._count
        if stepped or self.compiling != (value is None):
            self.compiling = value is None
            self.chain.restart(self.state["link"])
            for callback in self.on_boundary:
                callback()
        if stepped:
            self._count = value[0]
            self._meet(STEP, value[1])
            # Reading this step's status would evaluate it while `mx.compile` still holds the old
            # state, and double the memory. So its faults are raised one step later.
            last, self._last_status = self._last_status, None
            if last:
                self.status.check(last)
            self._last_status = dict(self.status.state)
