"""Makes the ranks meet after a step is traced and before it is evaluated, compiled or not."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..compat.arrays import random_key, set_random_key
from ..compat.attention import AttentionCheck
from ..compat.transforms import listening_tuple, value_of
from ..distributed.cluster import Cluster
from ..errors import ClusterError
from .reads import Reads
from .status import Status

STEP = "a training step"
UPDATE = "an update"


class StepSync:
    """A compiled step runs no Python of ours, except to rebuild the tuple in `state`.

    The tuple holds a count of steps, a hash of their collectives, and the number of any refusal.
    None depends on a collective, so a rank can read them, and meet, before it evaluates the step.
    """

    def __init__(self, cluster: Cluster, status: Status) -> None:
        self.cluster, self.chain, self.status = cluster, cluster.comm.chain, status
        self.compiling, self.reads = False, Reads(cluster)
        self.attention = AttentionCheck()
        # Called when arrays from before are no longer valid: a trace has begun or ended.
        self.on_boundary: Callable[[], None] = lambda: None
        # Called as a trace begins, while `mx.compile` is putting its inputs into the state.
        self.on_trace: Callable[[], None] = lambda: None
        # Called once, before the next graph is evaluated.
        self.before_next: list[Callable[[], None]] = []
        # Called after each compiled step. It may raise, and all ranks then do.
        self.after_call: Callable[[], None] = lambda: None
        # Called with the result of each call of the model that is outside any transform.
        self.after_forward: Callable[[Any], None] = lambda _: None
        # `version` changes whenever the optimizer's state may have.
        self._count = self.refused = self.version = 0
        self._key = random_key()  # As it was when the latest trace began.
        self._refusals: list[Exception] = []
        self._last_status: dict[str, Any] | None = None
        self._tuple = listening_tuple(self._rebuilt)
        self.state: dict[str, Any] = {"link": self.chain.tail}
        self.state["counter"] = self._tuple([mx.array([0, 0, 0], mx.uint32)])

    def announce(self, activity: str) -> None:
        """The graph issued so far may be evaluated next: meet now, or after the compiled call."""
        schedule = self.chain.take_schedule()
        self.state["link"] = self.chain.tail
        if self.compiling:
            (counter,) = self.state["counter"]
            added = mx.array([1, schedule, self.refused], mx.uint32)
            counter = counter * mx.array([1, 31, 0], mx.uint32) + added
            self.state["counter"] = self._tuple([counter])
        else:
            self._meet(activity, schedule)

    def refuse(self, error: Exception) -> None:
        """Raise `error`: now, or as the compiled function returns, with no update after here.

        An exception inside a trace would leave all captured state with no values.
        """
        if not self.compiling:
            raise error
        if not self.refused:
            self._refusals.append(error.with_traceback(None))
            self.refused = len(self._refusals)
            self.announce(STEP)

    def admits_update(self, error: Exception | None, stage: int) -> bool:
        """All ranks: whether an update may go ahead. If one has an `error`, all raise."""
        if self.compiling and error:
            self.refuse(error)
        elif not self.compiling and (error or stage > 1):
            # At stage 1 the other ranks hear of it at the step's only meeting.
            self.cluster.meet(UPDATE if stage > 1 else STEP, self.chain.take_schedule(), error)
        return not self.refused

    def extend(self) -> None:
        """Add the collectives issued since the meeting, which are the same on every rank."""
        self.chain.take_schedule()
        self.state["link"] = self.cluster.agreed = self.chain.tail

    def check(self) -> None:
        """Raise what the latest update found."""
        self._last_status = None
        self.status.check()

    def _meet(self, activity: str, schedule: int, error: Exception | None = None) -> None:
        while self.before_next:
            self.before_next.pop()()
        self.cluster.watchdog.step += activity == STEP
        try:
            self.cluster.meet(activity, schedule, error, binding=activity in (STEP, UPDATE))
        except ClusterError:
            if self.cluster.agreed is not None:
                raise
            # What was refused must not run behind some later collective, such as a save's.
            self.state["link"] = mx.array(0)
            self.chain.restart(self.state["link"])
            raise

    def _rebuilt(self, counter: mx.array) -> None:
        value = value_of(counter)
        stepped = value is not None and value[0] > self._count
        if stepped or self.compiling != (value is None):
            self.compiling, self.refused = value is None, 0
            self.chain.restart(self.state["link"])
            self.on_boundary()
            if self.compiling:
                self._key = random_key()
                self.reads.begin_trace()
                self.on_trace()
        if stepped:
            self._count, self.version = value[0], self.version + 1
            try:
                self._after_step(*value[1:])
            except BaseException:
                # `mx.compile` now stops filling in the state. The rest of ours is done by then.
                self.state["counter"] = tuple.__new__(self._tuple, [counter])
                if value_of(random_key()) is None and (words := value_of(self._key)):
                    set_random_key(words)
                raise

    def _after_step(self, schedule: int, refusal: int) -> None:
        error = self._refusals[refusal - 1] if refusal else None
        self.reads.rows.fill()
        try:
            self.after_call()
        except ValueError as found:
            error = error or found
        self._meet(STEP, schedule, error)
        # Reading this step's status would evaluate it while `mx.compile` still holds the old
        # state, and double the memory. So its faults are raised one step later.
        last, self._last_status = self._last_status, None
        if last:
            self.status.check(last)
        self._last_status = dict(self.status.state)
