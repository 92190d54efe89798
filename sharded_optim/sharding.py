"""One sharded model: puts the parts together, and takes them apart again."""

import contextlib
import gc
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.optimizers.optimizers import Optimizer

from . import tensorfile
from .checkpoint import Checkpoints
from .cluster import Cluster
from .engine import Engine
from .layout import Sharded
from .moments import Moments
from .plan import Plan
from .proxies import Proxies
from .pulse import Pulse
from .rules import STATE_KEY
from .status import Status
from .store import Store
from .structure import Structure
from .tokens import Ledger
from .units import flatten, modules_of, walk
from .update import Update
from .workarounds import tracing

# By the id of a module that holds parameters. Stage 1 may not mark the model itself.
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


class Sharding:
    """Building one evaluates nothing and leaves the model as it is. `start` shards it."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: Module,
        plan: Plan,
        cluster: Cluster,
        max_grad_norm: float | None = None,
    ) -> None:
        self.optimizer, self.model, self.plan, self.cluster = optimizer, model, plan, cluster
        self.rehearsal = cluster.comm.backend.rehearsal
        self.store = store = Store(plan, cluster)
        self.status = Status(plan.float16 and plan.stage > 1, stops=not self.rehearsal)
        self.pulse = Pulse(cluster, self.status)
        ledger = Ledger(cluster.rank, cluster.size)
        self.moments = Moments(optimizer, store)
        self.update = Update(store, self.moments, ledger, self.pulse, max_grad_norm)
        self.checkpoints = Checkpoints(store, self.moments, self.status)
        # What a forward or backward pass touches. The pulse is last, so that the rest is
        # already in place when `mx.compile` rebuilds it.
        shared = store.containers()
        shared |= {"ledger": ledger.state, "status": self.status.state, "pulse": self.pulse.state}
        self.state: dict[str, Any] = {"moments": [s.shards for s in self.moments], "model": shared}
        self.proxies = None
        if plan.stage > 1:
            engine = Engine(model, store, ledger, self.pulse)
            self.proxies = Proxies(engine, shared, self.check_model)
        self.retired = False
        self._inside_gathered = False

    def start(self) -> None:
        self._shard()
        self.moments.initialize()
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
        given, tokens = flatten(parameters), set(self.plan.tokens)
        params = [p for bucket in self.plan.trainable for p in bucket.params if p.name in given]
        for param in params:
            if given[param.name].shape != param.read().shape:
                raise ValueError(
                    f"apply_gradients was given a {param.name} that is not the wrapped model's. "
                    "Pass model.trainable_parameters(), and change weights inside gathered()."
                )
        for param in params:
            if param not in tokens:
                param.write(given[param.name])

    def check_usable(self, what: str, gathered_too: bool = False) -> None:
        if self.retired:
            raise RuntimeError(
                f"{what} cannot follow unshard(). Use the plain model, or wrap a new optimizer."
            )
        if self._inside_gathered and not gathered_too:
            raise RuntimeError(f"{what} cannot be used inside gathered(). Leave the block first.")

    def settle(self, what: str, gathered_too: bool = False) -> None:
        """All ranks: finish what is under way, and raise what it found."""
        self.check_usable(f"{what}()", gathered_too)
        if tracing():
            raise RuntimeError(
                f"{what}() cannot run inside mx.compile or mx.grad. Call it outside."
            )
        if self.rehearsal and "save" in what:
            warnings.warn(
                "This is a rehearsal, so what is saved is meaningless. Save to a scratch folder.",
                RuntimeWarning,
                stacklevel=2,
            )
        if self.proxies:
            self.proxies.engine.reset()
        self.pulse.announce(f"{what}()")
        self.cluster.drain()
        mx.eval(self.state)
        self.pulse.check()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        if self._inside_gathered:
            yield
            return
        self.settle("gathered")
        self._restore(for_good=False)
        structure = Structure(self.model, self.plan.params)
        self._inside_gathered = True
        try:
            yield
        except Exception as error:
            self._leave_gathered(structure, error)
            raise
        else:
            self._leave_gathered(structure, None)
        finally:
            self._inside_gathered = False

    def unshard(self) -> None:
        if self.retired:
            return
        self.settle("unshard", gathered_too=True)
        self._restore(for_good=True)
        for sharded in self.moments:
            sharded.shards.clear()
        for param in self.plan.params:
            _owners.pop(id(param.container), None)
        self.optimizer.state.pop(STATE_KEY, None)
        self.retired = True
        mx.clear_cache()

    def weight_entries(self) -> list[tensorfile.Entry]:
        entries = []
        for bucket in self.plan.trainable:
            source = Sharded(bucket.layout, self.store.masters(bucket))
            names = ((name, param) for param in bucket.params for name in param.names)
            entries += [tensorfile.Entry(name, p, p.dtype, source) for name, p in names]
        return entries

    def save_weights(self, paths: Sequence[Path]) -> None:
        self.settle("save_trainable_weights", gathered_too=True)
        tensorfile.write(self.cluster, paths, self.weight_entries(), "saving the weights")

    def _shard(self) -> None:
        self.store.absorb()
        if self.proxies:
            self.proxies.install()

    def _restore(self, for_good: bool) -> None:
        self.store.restore(for_good)
        if self.proxies:
            self.proxies.remove()

    def _leave_gathered(self, structure: Structure, error: Exception | None) -> None:
        if self.retired:
            return
        failure = structure.restore() or error
        # Shard again before raising, so that all ranks are left alike whichever one failed.
        self.cluster.meet("the end of gathered()")
        self._shard()
        self.cluster.meet("the end of gathered()", error=failure)
