"""One sharded model: what lasts from wrapping to `unshard()`."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer

from ..checkpoint import tensorfile
from ..checkpoint.replaced import Replacements, Replacer
from ..compat.transforms import Unmapped, tracing
from ..distributed.cluster import Cluster
from ..gather.spoiled import spoiled_on_failure
from ..plan.buckets import Plan
from ..plan.options import Options
from ..plan.rules import STATE_KEY
from ..state.integrity import FOR_SAVE, FOR_WEIGHTS, Harm, uninterrupted
from ..state.status import Status
from ..state.storage import Storage
from ..state.sync import StepSync
from ..update.plain_state import PlainState
from . import owners
from .parts import Parts


class Phase(enum.Enum):
    SHARDED = enum.auto()
    GATHERED = enum.auto()  # Inside `gathered()`.
    RETIRED = enum.auto()  # After `unshard()`.


class Sharding:
    """Building one evaluates nothing and leaves the model as it is. `start` shards it.

    It then goes between the phases SHARDED and GATHERED, and ends in RETIRED.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Module,
        plan: Plan,
        cluster: Cluster,
        options: Options,
        storage: Storage,
    ) -> None:
        self.optimizer, self.model, self.cluster, self.options = optimizer, model, cluster, options
        self.phase = Phase.SHARDED
        self._storage = storage
        self.status = Status(plan.scales_loss, cluster.comm.transport)
        self.sync = StepSync(cluster, self.status)
        # The wrapped optimizer's own dict where it has one, so its entries stay where they were.
        self.state: dict[str, Any] = optimizer.state
        self._captured: dict[str, Any] = {"plans": mx.zeros(0), "status": self.status.state}
        # What hangs in `state` under STATE_KEY. `mx.compile` fills a list in order, so all the rest
        # is in place when `sync` hears of a call.
        self.ours = Unmapped.of([self._captured, self.sync.state])
        self.parts = self._assemble(plan)
        self._brought = self._moments_brought()

    @property
    def plan(self) -> Plan:
        return self.parts.plan

    def start(self, load: bool = True) -> None:
        """Without `load`, as for the planner, no weight is read and nothing is evaluated."""
        self._storage.open(self.sync)
        self.parts.shard(load)
        self.parts.make_moments(load)
        if load and self.plan.trainable:
            names = [param.name for param in self.plan.params]
            self.sync.attention.arm(names, sees_backward=self.parts.proxies is not None)
        while self._brought:
            plain, moments = self._brought.popitem()
            plain.write({name: value for name, value in moments.items() if value is not None})
        self.state[STATE_KEY] = self.ours
        owners.claim(self.plan.params, self)
        self._storage.confirm_load()

    def change_plan(self, plan: Plan) -> None:
        """New and empty parts take the place of the old."""
        if plan.scales_loss != self.status.scales_loss:
            self.status.scale_loss(plan.scales_loss)
        old = self.parts
        old.retire()
        self.parts = self._assemble(plan)
        if old.proxies and self.parts.proxies:
            self.parts.proxies.for_save = old.proxies.for_save

    def check_usable(self, what: str, gathered_too: bool = False) -> None:
        if self.phase is Phase.RETIRED:
            raise RuntimeError(
                f"{what} cannot follow unshard(). Use the plain model, or wrap a new optimizer."
            )
        if self.phase is Phase.GATHERED and not gathered_too:
            raise RuntimeError(f"{what} cannot be used inside gathered(). Leave the block first.")

    def settle(
        self, what: str, gathered_too: bool = False, bearable: frozenset[Harm] = FOR_WEIGHTS
    ) -> None:
        """All ranks: finish what is under way, and raise what it found."""
        self.check_usable(what, gathered_too)
        if tracing():
            raise RuntimeError(f"{what} cannot run inside mx.compile or mx.grad. Call it outside.")
        if self.sync.compiling:
            self.status.integrity.note("the first call of a compiled function", Harm.VALUES)
        elif self.parts.partial_update.model_is_behind():
            self.status.integrity.note("the return from a compiled step", Harm.STATE)
        if objection := self.status.integrity.objection(what, bearable):
            self.cluster.meet(what, error=objection)  # It raises, on the other ranks too.
        if proxies := self.parts.proxies:
            proxies.engine.settle()
            proxies.engine.reset()
        self.sync.announce(what)
        self.cluster.drain()
        mx.eval(self.ours)
        self.sync.check()

    def save_weights(self, paths: Sequence[Path], instead: Replacements | None = None) -> None:
        self.settle("save_trainable_weights()", gathered_too=True, bearable=FOR_SAVE)
        self.cluster.comm.transport.before_save()
        entries = self.parts.checkpoints.weight_entries()
        if instead:
            entries = Replacer(self.parts.store, self.model).entries(entries, instead)
        tensorfile.write(self.cluster, paths, entries, "saving the weights")

    @uninterrupted("unshard()")
    def unshard(self) -> None:
        if self.phase is Phase.RETIRED:
            return
        self.settle("unshard()", gathered_too=True)
        with self.moving_weights("unshard()"):
            self.parts.restore(for_good=True)
            self.parts.store.free()
            self.parts.retire()
            self._storage.close()
            owners.give_up(self.plan.params)
            for plain in self.parts.plain_states:
                plain.hide()
            self.state.pop(STATE_KEY, None)
            self.model.pop(STATE_KEY, None)
            self.phase = Phase.RETIRED
        mx.clear_cache()

    @contextlib.contextmanager
    def moving_weights(self, what: str) -> Iterator[None]:
        """Around a change that, if it is cut short, leaves them neither whole nor sharded."""
        guard = spoiled_on_failure(self.model, self.plan.params)
        with guard, self.status.integrity.changing(what, Harm.SHARDS):
            yield

    def _assemble(self, plan: Plan) -> Parts:
        parts = Parts(
            self.optimizer, self.model, plan, self.options, self._storage, self.sync, self.state
        )
        self._captured |= parts.captured()
        # A new shape makes `mx.compile` trace again, even where no shard's shape has changed.
        self._captured["plans"] = mx.zeros(self._captured["plans"].size + 1)
        return parts

    def _moments_brought(self) -> dict[PlainState, dict[str, mx.array | None]]:
        """Those that the optimizer has already, from steps before it was wrapped."""
        brought = {}
        for plain in self.parts.plain_states:
            try:
                brought[plain] = plain.read(plain.optimizer.state)
            except ValueError:
                # State for another model is no loss unless the optimizer has stepped on it.
                if plain.optimizer.state.get("step", mx.array(0)).item():
                    raise
        return brought
