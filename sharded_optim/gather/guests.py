"""Models that are only run, such as a teacher, beside one that is trained.

A process has one order of collectives. So while a trained model's step is being built, a *guest*
puts its transfers on that model's chain, and takes its reads from that model's state.
"""

import threading
import weakref

from ..compat.transforms import tracing
from ..state.sync import StepSync
from .engine import Engine

_local = threading.local()


def _engines() -> "weakref.WeakSet[Engine]":
    """Those of this thread, because fake ranks are threads."""
    return vars(_local).setdefault("engines", weakref.WeakSet())  # type: ignore[no-any-return]


def register(engine: Engine) -> None:
    _engines().add(engine)
    hosts = [other for other in _engines() if not isinstance(other, Guest)]
    for guest in (other for other in _engines() if isinstance(other, Guest)):
        for host in hosts:
            guest.share_disk(host.sync)


def unregister(engine: Engine) -> None:
    _engines().discard(engine)


class Guest(Engine):
    _own: StepSync | None = None

    def share_disk(self, sync: StepSync) -> None:
        if disk := self.store.disk:
            sync.reads.include(disk.frozen, self.store.plan.buckets)

    def _join(self) -> None:
        self._own = own = self._own or self.sync
        hosts = [other for other in _engines() if not isinstance(other, Guest)]
        busy = (h for h in hosts if h.in_call or (tracing() and (h.sync.compiling or h.backward)))
        self.sync = next((host.sync for host in busy), own)
        self.comm.chain = self.sync.chain
        if self.store.disk:
            self.sync.cluster.disk_checks.add(self.store.disk.fault)
        if self.sync is not own or not self._sends():
            return
        if tracing():
            raise RuntimeError(
                "A model that sharded_optim.shard has spread over the ranks was called inside "
                "mx.grad or mx.compile, where its transfers could be mixed up with the trainer's. "
                "Call it before the step, or train with a ShardedOptimizer at stage 2 or 3."
            )
        for other in _engines():
            other.settle()

    def _sends(self) -> bool:
        buckets = self.store.plan.buckets
        return self.comm.size > 1 and any(b.transient and not b.streamed for b in buckets)

    def _leave(self) -> None:
        if self.sync is not self._own:
            return
        super()._leave()
        if not tracing():
            # At once, before the trainer issues collectives of its own.
            self.sync.cluster.drain()
            if fault := self.sync.cluster.disk_fault():
                raise fault
