"""Makes the ranks meet after a step is traced and before it is evaluated, compiled or not."""

from typing import Any, NamedTuple

import mlx.core as mx

from ..compat.arrays import random_key, set_random_key
from ..compat.attention import AttentionCheck
from ..compat.transforms import listening_tuple, value_of
from ..distributed.cluster import Cluster
from ..errors import ClusterError
from .status import Status

STEP = "a training step"
UPDATE = "an update"


class StepListener:
    """Hears of the events of a trainer's steps. Override those that matter."""

    def arrays_replaced(self) -> None:
        """`mx.compile` has put other arrays in the state: at any of the next three events."""

    def trace_began(self) -> None:
        """A compiled function is about to run in Python, on arrays with no values."""

    def trace_ended(self) -> None:
        """The state has its earlier values again."""

    def call_returned(self) -> None:
        """The state holds a compiled step's results, unevaluated. A ValueError stops all ranks."""

    def before_meeting(self) -> None:
        """The ranks are about to meet, and then to evaluate a graph."""

    def forward_returned(self, result: Any) -> None:
        """At stages 2 and 3, after a call of the model that is outside any transform."""


class _Tally(NamedTuple):
    """What a compiled step tells Python. None of it depends on a collective."""

    announcements: int
    schedule: int  # A hash of the collectives that were announced.
    refusal: int  # The number of a refusal, from 1, or 0.


class StepSync:
    """Follows `mx.compile` through the state that it captures.

    A compiled step runs no Python of ours, except to rebuild one tuple in `state`, which holds the
    tally. Whether that has a value, and whether it has grown, tells which event has happened:
    `compiling` is true from a trace's beginning to its end, and each call's return leads to a
    meeting before anything is evaluated.
    """

    def __init__(self, cluster: Cluster, status: Status) -> None:
        self.cluster, self.chain, self.status = cluster, cluster.comm.chain, status
        self.attention = AttentionCheck()
        # By name, so that a newer one takes the place of an older.
        self.listeners: dict[str, StepListener] = {}
        self.compiling = False
        # Changes whenever the optimizer's state may have.
        self.version = 0
        self._announcements = 0
        self._key = random_key()  # As it was when the latest trace began.
        # All that traces have refused, and the number of the open trace's refusal.
        self._refusals: list[Exception] = []
        self._refused = 0
        self._last_status: dict[str, Any] | None = None

        # Further state that a storage wants among the optimizer's.
        self.inputs: dict[str, Any] = {}
        self._link = [self.chain.tail]
        self._tuple = listening_tuple(self._rebuilt)
        self._tally = [self._tuple([mx.array([0, 0, 0], mx.uint32)])]
        # The tally is last, so that `mx.compile` has filled in the rest when we hear of it.
        self.state = [self.inputs, self._link, self._tally]

    def announce(self, activity: str) -> None:
        """The graph issued so far may be evaluated next: meet now, or after the compiled call."""
        schedule = self.chain.take_schedule()
        self._link[0] = self.chain.tail
        if not self.compiling:
            self._meet(activity, schedule)
            return
        (tally,) = self._tally[0]
        # Each field is multiplied and then added to: a count, a rolling hash, and the last value.
        times = _Tally(announcements=1, schedule=31, refusal=0)
        plus = _Tally(announcements=1, schedule=schedule, refusal=self._refused)
        tally = tally * mx.array(list(times), mx.uint32) + mx.array(list(plus), mx.uint32)
        self._tally[0] = self._tuple([tally])

    def refuse(self, error: Exception) -> None:
        """Raise `error`: now, or as the compiled function returns, with no update after here.

        An exception inside a trace would leave all captured state with no values.
        """
        if not self.compiling:
            raise error
        if not self._refused:
            self._refusals.append(error.with_traceback(None))
            self._refused = len(self._refusals)
            self.announce(STEP)

    def admits_update(self, error: Exception | None, stage: int) -> bool:
        """All ranks: whether an update may go ahead. If one has an `error`, all raise."""
        if self.compiling:
            if error:
                self.refuse(error)
        elif stage > 1:
            self.cluster.meet(UPDATE, self.chain.take_schedule(), error)
        elif error:  # At stage 1 the other ranks hear of it at the step's only meeting.
            self.cluster.meet(STEP, self.chain.take_schedule(), error)
        return not self._refused

    def extend(self) -> None:
        """Add the collectives issued since the meeting, which are the same on every rank."""
        self.chain.take_schedule()
        self._link[0] = self.cluster.agreed = self.chain.tail

    def check(self) -> None:
        """Raise what the latest update found."""
        self._last_status = None
        self.status.check()

    def note_forward(self, result: Any) -> None:
        for listener in self._listening():
            listener.forward_returned(result)

    def _listening(self) -> list[StepListener]:
        return list(self.listeners.values())

    def _meet(self, activity: str, schedule: int, error: Exception | None = None) -> None:
        for listener in self._listening():
            listener.before_meeting()
        if activity == STEP:
            self.cluster.watchdog.step += 1
        try:
            self.cluster.meet(activity, schedule, error, binding=activity in (STEP, UPDATE))
        except ClusterError:
            if self.cluster.agreed is None:
                # What was refused must not run behind some later collective, such as a save's.
                self._link[0] = mx.array(0)
                self.chain.restart(self._link[0])
            raise

    def _rebuilt(self, array: mx.array) -> None:
        values = value_of(array)
        if values is None:
            if not self.compiling:
                self._trace_began()
            return
        if self.compiling:
            self._trace_ended()
        tally = _Tally(*values)
        if tally.announcements > self._announcements:
            try:
                self._call_returned(tally)
            except BaseException:
                self._finish_filling(array)
                raise

    def _arrays_replaced(self, compiling: bool) -> None:
        self.compiling = compiling
        self._refused = 0
        self.chain.restart(self._link[0])
        for listener in self._listening():
            listener.arrays_replaced()

    def _trace_began(self) -> None:
        self._arrays_replaced(compiling=True)
        self._key = random_key()
        for listener in self._listening():
            listener.trace_began()

    def _trace_ended(self) -> None:
        self._arrays_replaced(compiling=False)
        for listener in self._listening():
            listener.trace_ended()

    def _call_returned(self, tally: _Tally) -> None:
        self._arrays_replaced(compiling=False)
        self._announcements = tally.announcements
        self.version += 1
        error = self._refusals[tally.refusal - 1] if tally.refusal else None
        for listener in self._listening():
            try:
                listener.call_returned()
            except ValueError as found:
                error = error or found
        self._meet(STEP, tally.schedule, error)
        # Reading this step's status would evaluate it while `mx.compile` still holds the old
        # state, and double the memory. So its faults are raised one step later.
        last, self._last_status = self._last_status, None
        if last:
            self.status.check(last)
        self._last_status = dict(self.status.state)

    def _finish_filling(self, tally: mx.array) -> None:
        """An exception stops `mx.compile` from filling in the tally and the random key."""
        self._tally[0] = tuple.__new__(self._tuple, [tally])
        if value_of(random_key()) is None and (words := value_of(self._key)):
            set_random_key(words)
