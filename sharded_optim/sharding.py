"""One sharded model: puts the parts together, and takes them apart again."""

import contextlib
import enum
import gc
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer

from .checkpoint import tensorfile
from .checkpoint.checkpoints import Checkpoints
from .checkpoint.replaced import Replacements, Replacer
from .compat.transforms import Unmapped, from_compile, listening_tuple, tracing
from .distributed.cluster import Cluster
from .errors import ClusterError
from .gather import guests
from .gather.engine import Engine
from .gather.proxies import Proxies
from .gather.rebinding import check_rebinding
from .gather.spoiled import check_unspoiled, spoiled_on_failure
from .layout.structure import Structure, changes_since
from .layout.units import Param, flatten, modules_of
from .plan.buckets import MASTER, Plan
from .plan.memory import fit
from .plan.options import Options
from .plan.rules import STATE_KEY, inner_states
from .state.disk import Disk
from .state.integrity import FOR_SAVE, FOR_UPDATE, FOR_WEIGHTS, Harm, uninterrupted
from .state.loading import absorb, restore
from .state.placeholders import NormCode, placeholder_shape
from .state.status import Status
from .state.store import Store
from .state.sync import StepSync
from .state.witness import Witness
from .update.gradients import Update
from .update.moments import Moments
from .update.plain_state import PlainState

# Who has wrapped each module, by its id. Stage 1 must leave no mark on the model itself.
_owners: "weakref.WeakValueDictionary[int, Sharding]" = weakref.WeakValueDictionary()


# By module path: the lazy arrays to save in the place of that module's trainable weights.
_ENTERING = "the start of gathered()"
_LEAVING = "the end of gathered()"


def check_unwrapped(model: Module) -> None:
    def wrapped() -> bool:
        return any(id(module) in _owners for module in modules_of(model).values())

    check_unspoiled(model)
    if wrapped():
        gc.collect()  # A stage 1 optimizer that was dropped holds no claim.
    if wrapped():
        raise ValueError(
            "This model, or a part of it, is already wrapped by a ShardedOptimizer. Keep using "
            "that one, or call its unshard() first. For two optimizers, wrap one "
            "mlx.optimizers.MultiOptimizer."
        )


class _Phase(enum.Enum):
    SHARDED = enum.auto()
    GATHERED = enum.auto()  # Inside `gathered()`.
    RETIRED = enum.auto()  # After `unshard()`.


class Sharding:
    """Building one evaluates nothing and leaves the model as it is. `start` shards it."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: Module,
        plan: Plan,
        cluster: Cluster,
        options: Options,
        disk: Disk | None = None,
    ) -> None:
        self._disk = disk
        self.optimizer, self.model, self.cluster, self._options = optimizer, model, cluster, options
        self.status = Status(plan.float16 and plan.stage > 1, cluster.comm.transport)
        self.sync = StepSync(cluster, self.status)
        self._phase = _Phase.SHARDED
        self.proxies: Proxies | None = None
        self._held: dict[str, Any] = {"plans": mx.zeros(0)}
        self._assemble(plan)
        # The moments that the optimizer brings with it. Unless it has stepped, none would be lost.
        self._earlier: dict[PlainState, dict[str, mx.array | None]] = {}
        for plain in self._plain:
            stepped = plain.optimizer.state.get("step", mx.array(0)).item()
            with contextlib.suppress(*[ValueError] * (not stepped)):
                self._earlier[plain] = plain.read(plain.optimizer.state)

    @property
    def _spills(self) -> bool:
        return any(bucket.on_disk for bucket in self.plan.buckets)

    def start(self, load: bool = True) -> None:
        """Without `load`, as for the planner, no weight is read and nothing is evaluated."""
        # The wrapped optimizer's own dict where it has one, so its entries stay where they were.
        self.state: dict[str, Any] = self.optimizer.state
        self._ours = Unmapped.of(self._held)
        if self._disk:
            self.cluster.disk_checks.add(self._disk.fault)
            self.cluster.spill = self._disk.spill.finish
            if self._spills:
                self._disk.stop_compiling()
        self._shard(load)
        self._initialize(load)
        if load and self.plan.trainable:
            names = [param.name for param in self.plan.params]
            self.sync.attention.arm(names, sees_backward=self.proxies is not None)
        while self._earlier:
            plain, changes = self._earlier.popitem()
            plain.write({name: value for name, value in changes.items() if value is not None})
        self.state[STATE_KEY] = self._ours
        for param in self.plan.params:
            _owners[id(param.container)] = self
        if self._disk:
            self.cluster.meet("writing to the disk")

    def check_model(self) -> None:
        """Refuse a model whose parameters are no longer those that were wrapped."""
        if changes := changes_since(self.model, self.plan.params, set(self.plan.placeholders)):
            raise ValueError(
                f"{min(changes)} after the optimizer was wrapped. Freeze parameters, tie modules "
                "and add LoRA layers first; cast inside `with optimizer.gathered():`; or call "
                "unshard(), and wrap a new optimizer."
            )

    def follow_state(self) -> None:
        """Take in what a loop has done to the dict that `optimizer.state` gave it."""
        if self.state.get(STATE_KEY) is not self._ours and tracing():
            raise ValueError(f"optimizer.state has lost its {STATE_KEY!r}. Leave that entry alone.")
        self.state[STATE_KEY] = self._ours
        for plain in self._plain:
            plain.follow()

    def replace_state(self, state: dict[str, Any]) -> None:
        """All ranks: `optimizer.state = state`, with a plain optimizer's or a copy of ours."""
        self.settle("Assigning optimizer.state", gathered_too=True)
        with self.cluster.together("assigning optimizer.state"):
            given = dict(inner_states(self.optimizer, state))
            changes = {plain: plain.read(given[plain.optimizer]) for plain in self._plain}
        what = "assigning optimizer.state"
        with uninterrupted(what), self.status.integrity.changing(what, Harm.STATE):
            for plain in self._plain:
                plain.assign(given.pop(plain.optimizer), changes[plain])
            for optimizer, own in given.items():  # These hold their whole state themselves.
                held = optimizer.state
                kept = {k: v for k, v in held.items() if isinstance(v, mx.array | Unmapped)}
                own = kept | {k: v for k, v in own.items() if k != STATE_KEY}
                held.clear()
                held.update(own)
                optimizer.state = held

    @uninterrupted("the update")
    def update(self, gradients: Any, parameters: Any = None) -> None:
        """`parameters` are the weights to start from, if not the model's own."""
        self.check_usable("An update")
        if not tracing():
            self.cluster.drain()  # With backward evaluated, the loop's own graph is quick to read.
        elif not self.sync.compiling and from_compile(list(flatten(gradients).values())):
            self._refuse_uncaptured()
            return
        error: Exception | None = None
        try:
            if objection := self.status.integrity.objection("An update", FOR_UPDATE):
                raise objection
            self.check_model()
            self.follow_state()
            weights = {} if parameters is None else self._residents_in(parameters)
            accepted = self._update.accept(gradients)
        except (ValueError, RuntimeError) as found:
            error = found
        if not self.sync.admits_update(error, self.plan.stage):
            self.discard_gradients()
            return
        self.sync.attention.read(list(accepted.values()))
        with self._witness.updating(self.sync.compiling):
            for param, weight in weights.items():
                param.write(weight)
            self._update(accepted)

    def discard_gradients(self) -> None:
        self._update.discard()

    def check_usable(self, what: str, gathered_too: bool = False) -> None:
        if self._phase is _Phase.RETIRED:
            raise RuntimeError(
                f"{what} cannot follow unshard(). Use the plain model, or wrap a new optimizer."
            )
        if self._phase is _Phase.GATHERED and not gathered_too:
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
        elif self._witness.model_is_behind():
            self.status.integrity.note("the return from a compiled step", Harm.STATE)
        if objection := self.status.integrity.objection(what, bearable):
            self.cluster.meet(what, error=objection)  # It raises, on the other ranks too.
        if self.proxies:
            self.proxies.engine.settle()
            self.proxies.engine.reset()
        self.sync.announce(what)
        self.cluster.drain()
        mx.eval(self._held)
        self.sync.check()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        if self._phase is _Phase.GATHERED:
            yield
            return
        self.settle("gathered()")
        placeholders = {param: param.read() for param in self.plan.placeholders}
        structure = None
        try:
            with uninterrupted(_ENTERING), self.status.integrity.changing(_ENTERING, Harm.MODEL):
                self._restore()
                structure = Structure(self.model, self.plan.params)
                self._phase = _Phase.GATHERED
            yield
        except GeneratorExit:
            raise  # The garbage collector, at a time that the other ranks do not know.
        except BaseException as error:
            if structure:
                self._leave_gathered(structure, placeholders, error)
            raise
        self._leave_gathered(structure, placeholders, None)

    @uninterrupted("unshard()")
    def unshard(self) -> None:
        if self._phase is _Phase.RETIRED:
            return
        self.settle("unshard()", gathered_too=True)
        with self._resharding("unshard()"):
            self._restore(for_good=True)
            self.store.free()
            self._retire_engine()
            if self._disk:
                self._disk.close()
            for param in self.plan.params:
                _owners.pop(id(param.container), None)
            for plain in self._plain:
                plain.hide()
            self.state.pop(STATE_KEY, None)
            self.model.pop(STATE_KEY, None)
            self._phase = _Phase.RETIRED
        mx.clear_cache()

    def save_weights(self, paths: Sequence[Path], instead: Replacements | None = None) -> None:
        self.settle("save_trainable_weights()", gathered_too=True, bearable=FOR_SAVE)
        self.cluster.comm.transport.before_save()
        entries = self.checkpoints.weight_entries()
        if instead:
            entries = Replacer(self.store, self.model).entries(entries, instead)
        tensorfile.write(self.cluster, paths, entries, "saving the weights")

    def _assemble(self, plan: Plan) -> None:
        self._retire_engine()
        cluster, self.plan = self.cluster, plan
        self.store = store = Store(plan, cluster, self._disk)
        if self._disk:
            self.sync.reads.include(self._disk.frozen, plan.buckets)
        shapes = [placeholder_shape(param, cluster.size) for param in plan.placeholders]
        code = NormCode(cluster.rank, cluster.size, shapes)
        self.moments = Moments(self.optimizer, store)
        self._plain = [PlainState(inner, store, self.sync) for inner in self.moments.sharded]
        self._update = Update(store, self.moments, code, self.sync, self._options["max_grad_norm"])
        self.checkpoints = Checkpoints(store, self.moments, self.status)
        # A new shape makes `mx.compile` trace again, even where no shard's shape has changed.
        self._held["plans"] = mx.zeros(self._held["plans"].size + 1)
        self._held |= {"moments": store.state(moments=True), "store": store.state(moments=False)}
        self._witness = Witness(plan)
        self.sync.on_trace = self._witness.begin_trace
        self._held |= {"reads": self.sync.reads.state, "witness": self._witness.state}
        # `sync` is last, so that the rest is already in place when `mx.compile` rebuilds its tuple.
        self._held |= {"norms": code.state, "status": self.status.state, "sync": self.sync.state}
        if plan.stage > 1:
            kind = Engine if plan.trainable else guests.Guest
            engine, earlier = kind(self.model, store, code, self.sync), self.proxies
            guests.register(engine)
            self.proxies = Proxies(engine, lambda: self.state, self.check_model)
            self.proxies.for_save = earlier.for_save if earlier else None
            # A compiled step would not notice modules that changed places after it was traced.
            modules, check = Structure(self.model, []), self.check_model
            self.sync.after_call = lambda: check() if modules.moved() else None

    def _retire_engine(self) -> None:
        if self.proxies:
            guests.unregister(self.proxies.engine)
            self.sync.reads.exclude(self.plan.buckets)

    def _initialize(self, load: bool) -> None:
        for plain in self._plain:
            plain.hide()
        self.moments.initialize(load)
        for plain in self._plain:
            plain.show()

    def _residents_in(self, parameters: Any) -> dict[Param, mx.array]:
        """The real weights among `parameters`. The rest must be the model's own placeholders."""
        given, placeholders = flatten(parameters), set(self.plan.placeholders)
        found = {p: given[p.name] for b in self.plan.trainable for p in b.params if p.name in given}
        for param, value in found.items():
            if value.shape != param.read().shape:
                raise ValueError(
                    f"apply_gradients was given a {param.name} that is not the wrapped model's. "
                    "Pass model.trainable_parameters(), and change weights inside gathered()."
                )
        sharded = {param: found.pop(param) for param in placeholders & found.keys()}
        check_rebinding({param: param.read() for param in sharded}, sharded)
        return found

    def _refuse_uncaptured(self) -> None:
        """At stage 1 the model holds none of our state, so a step cannot do without ours."""

        def raise_after_call(_: mx.array) -> None:
            if not tracing():
                raise RuntimeError(
                    "The compiled step does not capture optimizer.state, so no update was applied. "
                    "Compile it with inputs=state and outputs=state, where "
                    "state = [model.state, optimizer.state]."
                )

        # Raising here, inside the trace, would leave the model's weights with no values.
        self.model[STATE_KEY] = listening_tuple(raise_after_call)([mx.array(0)])

    def _shard(self, load: bool = True) -> None:
        absorb(self.store, load)
        if self.proxies:
            self.proxies.install()

    def _restore(self, for_good: bool = False) -> None:
        restore(self.store, for_good)
        if self.proxies:
            self.proxies.remove()

    @contextlib.contextmanager
    def _resharding(self, what: str) -> Iterator[None]:
        guard = spoiled_on_failure(self.model, self.plan.params)
        with guard, self.status.integrity.changing(what, Harm.SHARDS):
            yield

    @uninterrupted(_LEAVING)
    def _leave_gathered(
        self, structure: Structure, placeholders: dict[Param, mx.array], error: BaseException | None
    ) -> None:
        if self._phase is _Phase.RETIRED:
            return
        structure.restore_modules()
        failure = structure.restore_shapes() or error
        # Shard again before raising, so that all ranks are left alike whichever one failed.
        plan = None
        if any(self.cluster.share(_LEAVING, bool(structure.casts()))):
            try:
                self.cluster.agree(_LEAVING, structure.casts())
                with self.cluster.together(_LEAVING):
                    plan = self._plan_again()
            except (ValueError, ClusterError) as refused:
                structure.undo_casts()
                plan, failure = None, failure or refused
        with self._resharding(_LEAVING):
            self._phase = _Phase.SHARDED
            if plan:
                self._move_to(plan)
            unchanged = structure.release()
            self._shard()
            if unchanged:  # A loop that has kept the placeholders may go on using them.
                for param, placeholder in placeholders.items():
                    param.write(placeholder)
        self.cluster.meet(_LEAVING, error=failure)

    def _plan_again(self) -> Plan:
        params = [replace(param, dtype=param.read().dtype) for param in self.plan.params]
        options: Any = self._options | {"stage": self.plan.stage}
        return fit(params, self.optimizer, self.plan.partition, options, self.plan.budgets)

    def _move_to(self, plan: Plan) -> None:
        """Follow a cast. Moments carry over, as do the masters of weights that were not cast."""
        old, cast = (
            self.moments,
            {a.name for a, b in zip(plan.params, self.plan.params) if a.dtype != b.dtype},
        )
        if (scales_loss := plan.float16 and plan.stage > 1) != self.status.scales_loss:
            self.status.scale_loss(scales_loss)
        self._assemble(plan)
        self._initialize(load=False)
        store = self.store
        places = {
            tensor.name: (bucket, kind, tensor)
            for bucket, kinds in store.moments.items()
            for kind in (MASTER, *kinds)
            for tensor in store.layout(bucket, kind).tensors
            if store.holds(bucket, kind) and tensor.name not in cast
        }
        for name, whole in old.wholes():
            mx.eval(store.write_tensor(*places[name], whole) if name in places else [])
