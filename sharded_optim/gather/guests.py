"""Models that are only run, such as a teacher, beside one that is trained.

A process has one order of collectives. So while a trained model's step is being built, a *guest*
puts its transfers on that model's chain, and its sources serve that model's steps.
"""

import threading
import weakref

from mlx.nn import Module

from ..compat.transforms import tracing
from ..state.placeholders import NormCode
from ..state.store import Store
from ..state.sync import StepSync
from .backward import BackwardPass
from .engine import Engine

_local = threading.local()


def _engines() -> "weakref.WeakSet[Engine]":
    """Those of this thread, because fake ranks are threads."""
    if not hasattr(_local, "engines"):
        _local.engines = weakref.WeakSet()
    engines: weakref.WeakSet[Engine] = _local.engines
    return engines


def _hosts() -> list[Engine]:
    return [engine for engine in _engines() if not isinstance(engine, Guest)]


def register(engine: Engine) -> None:
    _engines().add(engine)
    for guest in _engines():
        if isinstance(guest, Guest):
            for host in _hosts():
                guest.store.serve(host.sync)


def unregister(engine: Engine) -> None:
    _engines().discard(engine)


class Guest(Engine):
    """Between uses its `sync` is whichever it last joined: a host's, or its own."""

    def __init__(self, model: Module, store: Store, code: NormCode, sync: StepSync) -> None:
        super().__init__(model, store, code, sync)
        self._own_sync = sync

    def _join(self) -> None:
        # A model whose step was cut short by an exception still seems to be building it.
        building = filter(_is_building_a_step, _hosts())
        host = max(building, key=lambda h: (h.calls.under_way, h.passes.recency), default=None)
        self.passes.sync = host.sync if host else self._own_sync
        self.store.comm.chain = self.sync.chain
        if self.store.storage.watches_steps:
            self.sync.cluster.hooks.add(self.store.storage)
        if host or not self._uses_link():
            return
        if tracing():
            raise RuntimeError(
                "A model that sharded_optim.shard has spread over the ranks was called inside "
                "mx.grad or mx.compile, where its transfers could be mixed up with the trainer's. "
                "Call it before the step, or train with a ShardedOptimizer at stage 2 or 3."
            )
        for other in _engines():
            other.settle()

    def _pass_joined(self) -> BackwardPass | None:
        hosts = (host for host in _hosts() if host.sync is self.sync)
        return next((host.backward for host in hosts), None)

    def _uses_link(self) -> bool:
        sources = self.store.sources.values()
        return self.store.comm.size > 1 and any(source.uses_link for source in sources)

    def _leave(self) -> None:
        if self.sync is not self._own_sync:
            return
        super()._leave()
        if not tracing():
            # At once, before the trainer issues collectives of its own.
            self.sync.cluster.drain()
            if fault := self.sync.cluster.fault():
                raise fault


def _is_building_a_step(host: Engine) -> bool:
    if host.calls.under_way:
        return True
    return tracing() and (host.sync.compiling or host.backward is not None)
