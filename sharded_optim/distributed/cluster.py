"""Meetings: the ranks wait for each other on the host, and check that they do the same thing."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..compat.transforms import tracing
from ..errors import ClusterError
from .backends import Group
from .collectives import Collectives
from .transport import connect
from .watchdog import Watchdog

# Marks a meeting's message, so that one paired with some other collective is noticed.
_MAGIC = 0x5A4D4C58
_BACKEND_ERROR = re.compile(r"\[(ring|jaccl|nccl|mpi)\]", re.IGNORECASE)


class _Greeting(NamedTuple):
    """What each rank brings to a meeting. All are whole numbers, and travel as one row."""

    magic: int
    activity: int  # A hash of its words.
    schedule: int
    has_failed: int
    wants_stop: int


class MeetingHook:
    """Work of this rank alone, which has to keep in step with the meetings."""

    def evaluate_first(self) -> None:
        """Called before the collectives that were agreed at the last meeting are evaluated."""

    def fault(self) -> Exception | None:
        """What has gone wrong here, if anything. The next meeting raises it on every rank."""
        return None

    def explain(self, error: RuntimeError) -> Exception | None:
        """The true cause, if an evaluation has raised `error` because of this work."""
        return None


class Cluster:
    """Every method is for all ranks.

    Each meeting leaves collectives `agreed`, which are run by the next one at the latest. After a
    fault that could pair them with others, the cluster is broken, and refuses all meetings.
    """

    def __init__(self, group: Group | None, timeout: float) -> None:
        comm = Collectives(connect(group, timeout))
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        # A GPU stream can be waited for only by the thread that made it.
        stream = comm.stream if comm.stream.device.type == mx.cpu else None
        self.watchdog = Watchdog(self.rank, self.size, timeout, stream)
        # Any rank may set `wants_stop`; all see `stopping` from the same meeting on.
        self.wants_stop = False
        self.stopping = False
        # The end of the chain as it was at the last meeting, until it has been evaluated.
        self.agreed: mx.array | None = None
        self.hooks: set[MeetingHook] = set()
        self._failed_evaluation: Exception | None = None
        # Why no collective may be run any more.
        self._broken: str | None = None
        # The message for the first rank that was found to be gone.
        self.loss: str | None = None

    def meet(
        self,
        activity: str,
        schedule: int = 0,
        error: BaseException | None = None,
        binding: bool = False,
    ) -> None:
        """Wait for all ranks. Raise on all if one brings an error or is doing something else.

        `binding` says that this rank's state already depends on the collectives to come. If
        they are refused, evaluating it would pair them with others, so no meeting may follow.
        """
        if self._broken:
            raise ClusterError(
                f"Rank {self.rank} cannot go on to {activity} after an earlier fault. Start again "
                f"from the last checkpoint. The fault: {self._broken}"
            ) from error
        if not tracing():
            self.drain()
        self.watchdog.activity = activity
        error = self.fault() or error
        checksum = zlib.crc32(activity.encode())
        mine = _Greeting(_MAGIC, checksum, schedule, error is not None, self.wants_stop)
        greetings = [_Greeting(*row) for row in self._exchange(np.array(mine, np.uint32)).tolist()]
        for rank, greeting in enumerate(greetings):
            if greeting.magic != _MAGIC:
                raise self._break(
                    f"Rank {self.rank} is at {activity}, but rank {rank} is in some other "
                    "collective, or the link corrupts data. Give every rank the same number of "
                    "batches and the same calls; sharded_optim.doctor tests the link."
                )
        self.stopping = any(greeting.wants_stop for greeting in greetings)
        in_step = len({(greeting.activity, greeting.schedule) for greeting in greetings}) == 1
        if not in_step or any(greeting.has_failed for greeting in greetings):
            failure = None if error is None else str(error) or repr(error)
            activities, failures, bound = zip(*self._share([activity, failure, binding]))
            schedules = [greeting.schedule for greeting in greetings]
            verdict = _disagreement(activities, failures, schedules)
            if in_step:
                self.agreed = self.comm.chain.tail  # The collectives ahead match all the same.
            elif any(bound):
                self._broken = verdict
            raise ClusterError(verdict) if error is None else error
        self.agreed = self.comm.chain.tail

    def drain(self) -> None:
        """Run the collectives agreed at the last meeting: another rank may be inside them."""
        agreed, self.agreed = self.agreed, None
        if agreed is not None:
            with self.naming_loss(), self.naming_faults():
                for hook in self.hooks:
                    hook.evaluate_first()
                mx.eval(agreed)

    def fault(self) -> Exception | None:
        """This rank's own, which the next meeting will raise."""
        for hook in self.hooks:
            if fault := hook.fault():
                return fault
        return self._failed_evaluation

    @contextlib.contextmanager
    def naming_faults(self) -> Iterator[None]:
        """Around an evaluation. After an error that a hook explains, this rank cannot go on.

        It must not evaluate the rest for the other ranks' sake. MLX may raise between counting a
        task and queueing it, and after ten of those every `mx.eval` blocks for good.
        """
        try:
            yield
        except RuntimeError as error:
            for hook in self.hooks:
                if cause := hook.explain(error):
                    self._failed_evaluation = cause
                    self._broken = str(cause)
                    raise cause from error
            raise

    @contextlib.contextmanager
    def together(self, activity: str) -> Iterator[None]:
        """Local work, then a meeting. If the work raises on any rank, all raise."""
        try:
            yield
        except Exception as error:
            self.meet(activity, error=error)
        else:
            self.meet(activity)

    def share(self, activity: str, value: Any) -> list[Any]:
        """Every rank's JSON `value`."""
        self.meet(activity)
        return self._share(value)

    def agree(self, activity: str, facts: Mapping[str, Any]) -> None:
        """Raise on every rank, naming the first of `facts` on which the ranks differ."""
        tables = self.share(activity, {name: str(fact) for name, fact in facts.items()})
        # Merge the ranks' orders, so that the most basic difference is the one reported.
        positions: dict[str, int] = {}
        for table in tables:
            for position, name in enumerate(table):
                positions[name] = max(position, positions.get(name, 0))
        for name in sorted(positions, key=positions.__getitem__):
            values = [table.get(name, "absent") for table in tables]
            for rank, value in enumerate(values):
                if value != values[0]:
                    raise ClusterError(
                        f"The ranks differ in {name}: {values[0]} on rank 0, {value} on rank "
                        f"{rank}. Make it the same on every rank."
                    )

    def _share(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        longest = int(self._exchange(np.array([len(text)], np.uint32)).max())
        rows = self._exchange(np.frombuffer(text.ljust(longest), np.uint8))
        try:
            return [json.loads(row.tobytes()) for row in rows]
        except ValueError:
            raise self._break(
                f"Rank {self.rank} received a corrupt all_gather from the "
                f"{self.comm.backend.name} backend. Try another backend or MLX release."
            ) from None

    def _exchange(self, row: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return row[None]
        watched: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self.comm.transport.can_hang:
            watched = self.watchdog.meeting()
        with watched, self.naming_loss():
            rows = self.comm.exchange(mx.array(row))
            mx.eval(rows)
        return np.array(rows)

    def _break(self, reason: str) -> ClusterError:
        self._broken = reason
        return ClusterError(reason)

    @contextlib.contextmanager
    def naming_loss(self) -> Iterator[None]:
        """Around an evaluation with collectives: a backend's error becomes a ClusterError."""
        try:
            yield
        except RuntimeError as error:
            if not _BACKEND_ERROR.match(str(error)):
                raise
            self.loss = self.loss or (
                f"Rank {self.rank} lost {self.watchdog.peers} at {self.watchdog.activity} "
                f"({error}). That rank crashed, was killed or finished early: see its output."
            )
            raise self._break(self.loss) from error


def _disagreement(
    activities: Sequence[str], failures: Sequence[str | None], schedules: Sequence[int]
) -> str:
    for rank, failure in enumerate(failures):
        if failure:
            return f"Rank {rank} failed at {activities[rank]}: {failure}"
    for rank, activity in enumerate(activities):
        if activity != activities[0]:
            return (
                f"The ranks are doing different things: rank 0 is at {activities[0]}, rank {rank} "
                f"at {activity}. Give every rank the same number of batches and the same calls. "
                "To use the model on one rank, do so inside `with optimizer.gathered():`. To let "
                "ranks with adapters generate answers of unlike lengths, use offload='frozen'."
            )
    for rank, schedule in enumerate(schedules):
        if schedule != schedules[0]:
            return (
                f"Ranks 0 and {rank} would gather different units in {activities[0]}. Every rank "
                "must call the same units in the same order: name units that hold all the "
                "branches, with `units=`, or use stage=1."
            )
    return f"The meeting for {activities[0]} got a corrupt all_gather. Run sharded_optim.doctor."
