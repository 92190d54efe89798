"""One sharded model: puts the parts together, and takes them apart again."""

import contextlib
import enum
import gc
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer

from .checkpoint import tensorfile
from .checkpoint.checkpoints import Checkpoints
from .compat.transforms import tracing
from .distributed.cluster import Cluster
from .gather.engine import Engine
from .gather.proxies import Proxies
from .layout.structure import Structure
from .layout.units import flatten, modules_of, walk
from .plan.buckets import Plan
from .plan.options import Options
from .plan.rules import STATE_KEY
from .state.loading import absorb, restore
from .state.placeholders import NormCode
from .state.status import Status
from .state.store import Store
from .state.sync import StepSync
from .update.gradients import Update
from .update.moments import Moments

# Who has wrapped each module, by its id. Stage 1 must leave no mark on the model itself.
_owners: "weakref.WeakValueDictionary[int, Sharding]" = weakref.WeakValueDictionary()


def check_unwrapped(model: Module) -> None:
    def wrapped() -> bool:
        return any(id(module) in _owners for module in modules_of(model).values())

    if wrapped():
        gc.collect()  # A stage 1 optimizer that was dropped holds no claim.
    if wrapped():
        raise ValueError(
            "This model, or a part of it, is already wrapped by a ShardedOptimizer. Keep using "
            "that one, or call its unshard() first."
        )


class _Phase(enum.Enum):
    SHARDED = enum.auto()
    GATHERED = enum.auto()  # Inside `gathered()`.
    RETIRED = enum.auto()  # After `unshard()`.


class Sharding:
    """Building one evaluates nothing and leaves the model as it is. `start` shards it."""

    def __init__(
        self, optimizer: Optimizer, model: Module, plan: Plan, cluster: Cluster, options: Options
    ) -> None:
        self.optimizer, self.model, self.plan, self.cluster = optimizer, model, plan, cluster
        self.store = store = Store(plan, cluster)
        self.status = Status(plan.float16 and plan.stage > 1, cluster.comm.transport)
        self.sync = StepSync(cluster, self.status)
        code = NormCode(cluster.rank, cluster.size)
        self.moments = Moments(optimizer, store)
        self.update = Update(store, self.moments, code, self.sync, options["max_grad_norm"])
        self.checkpoints = Checkpoints(store, self.moments, self.status)
        # What a forward or backward pass touches. `sync` is last, so that the rest is already
        # in place when `mx.compile` rebuilds its tuple.
        shared = {"store": store.state(moments=False), "norms": code.state}
        shared |= {"status": self.status.state, "sync": self.sync.state}
        self.state: dict[str, Any] = {"moments": store.state(moments=True), "model": shared}
        self.proxies = None
        if plan.stage > 1:
            self.proxies = Proxies(Engine(model, store, code, self.sync), shared, self.check_model)
        self._phase = _Phase.SHARDED

    def start(self, load: bool = True) -> None:
        """Without `load`, as for the planner, no weight is read and nothing is evaluated."""
        self._shard(load)
        self.moments.initialize(load)
        self.optimizer.state[STATE_KEY] = self.state
        for param in self.plan.params:
            _owners[id(param.container)] = self

    def check_model(self) -> None:
        """Refuse a model whose parameters are no longer those that were wrapped."""
        places = {(id(param.container), param.key) for param in self.plan.params}
        trainable = flatten(Module.trainable_parameters(self.model)).keys()
        wrapped = dict(self.plan.names()).keys()
        changes = [f"{name} was frozen or removed" for name in wrapped - trainable]
        changes += [f"{name} was unfrozen or added" for name in trainable - wrapped]
        changes += [
            f"the module of {name} was replaced"
            for name, container, key, _ in walk(self.model)
            if name in wrapped and (id(container), key) not in places
        ]
        if changes:
            raise ValueError(
                f"{min(changes)} after the optimizer was wrapped. Freeze parameters and add LoRA "
                "layers first; or call unshard(), and wrap a new optimizer."
            )

    def adopt(self, parameters: Any) -> None:
        """Make `parameters` the weights that the next update starts from."""
        given, placeholders = flatten(parameters), set(self.plan.placeholders)
        params = [p for bucket in self.plan.trainable for p in bucket.params if p.name in given]
        for param in params:
            if given[param.name].shape != param.read().shape:
                raise ValueError(
                    f"apply_gradients was given a {param.name} that is not the wrapped model's. "
                    "Pass model.trainable_parameters(), and change weights inside gathered()."
                )
        for param in params:
            if param not in placeholders:
                param.write(given[param.name])

    def check_usable(self, what: str, gathered_too: bool = False) -> None:
        if self._phase is _Phase.RETIRED:
            raise RuntimeError(
                f"{what} cannot follow unshard(). Use the plain model, or wrap a new optimizer."
            )
        if self._phase is _Phase.GATHERED and not gathered_too:
            raise RuntimeError(f"{what} cannot be used inside gathered(). Leave the block first.")

    def settle(self, what: str, gathered_too: bool = False) -> None:
        """All ranks: finish what is under way, and raise what it found."""
        self.check_usable(f"{what}()", gathered_too)
        if tracing():
            raise RuntimeError(
                f"{what}() cannot run inside mx.compile or mx.grad. Call it outside."
            )
        if self.proxies:
            self.proxies.engine.reset()
        self.sync.announce(f"{what}()")
        self.cluster.drain()
        mx.eval(self.state)
        self.sync.check()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        if self._phase is _Phase.GATHERED:
            yield
            return
        self.settle("gathered")
        self._restore()
        structure = Structure(self.model, self.plan.params)
        self._phase = _Phase.GATHERED
        try:
            yield
        except Exception as error:
            self._leave_gathered(structure, error)
            raise
        else:
            self._leave_gathered(structure, None)
        finally:
            if self._phase is _Phase.GATHERED:
                self._phase = _Phase.SHARDED

    def unshard(self) -> None:
        if self._phase is _Phase.RETIRED:
            return
        self.settle("unshard", gathered_too=True)
        self._restore(for_good=True)
        self.store.free()
        for param in self.plan.params:
            _owners.pop(id(param.container), None)
        self.optimizer.state.pop(STATE_KEY, None)
        self._phase = _Phase.RETIRED
        mx.clear_cache()

    def save_weights(self, paths: Sequence[Path]) -> None:
        self.settle("save_trainable_weights", gathered_too=True)
        self.cluster.comm.transport.before_save()
        entries = self.checkpoints.weight_entries()
        tensorfile.write(self.cluster, paths, entries, "saving the weights")

    def _shard(self, load: bool = True) -> None:
        absorb(self.store, load)
        if self.proxies:
            self.proxies.install()

    def _restore(self, for_good: bool = False) -> None:
        restore(self.store, for_good)
        if self.proxies:
            self.proxies.remove()

    def _leave_gathered(self, structure: Structure, error: Exception | None) -> None:
        if self._phase is _Phase.RETIRED:
            return
        failure = structure.restore() or error
        # Shard again before raising, so that all ranks are left alike whichever one failed.
        self.cluster.meet("the end of gathered()")
        self._shard()
        self.cluster.meet("the end of gathered()", error=failure)
