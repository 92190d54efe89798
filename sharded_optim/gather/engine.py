"""Gather on access, release after use, regather for backward.

The model's places always hold placeholders. A gather is derived from those that are there when
it is made, so it stays right under any transform that rebinds them, `mx.checkpoint` included.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..compat.arrays import is_float
from ..compat.fanout import gate_all
from ..compat.library import indexes_rows, is_lookup
from ..compat.scheduling import depends
from ..compat.transforms import Arrays, from_compile, in_backward, tracing, with_vjp
from ..errors import warn
from ..layout.pieces import Tensor
from ..layout.units import Param, modules_of
from ..state.guards import guard
from ..state.placeholders import NormCode
from ..state.store import Store
from ..state.sync import StepSync
from .backward import BackwardPass
from .fetching import fetch_unit, look_up_rows
from .lookup import look_up
from .rebinding import refusal
from .replay import Method, Place, Replay, SideEffects, call, is_replayable, members, plain_class
from .scaling import scaled_call

_UNSCALED = (
    "The loss calls parts of this float16 model but never the model itself, so it cannot be "
    "scaled, and small gradients will underflow. Call the model, or use bfloat16."
)


@dataclass(eq=False)
class Gathered:
    """A unit's whole weights, for one call."""

    number: int
    wholes: dict[Tensor, mx.array]
    # Whether backward would keep a transient piece alive through a weight that it needs.
    transient: bool
    used: set[Tensor] = field(default_factory=set)
    copies: dict[Tensor, mx.array] = field(default_factory=dict)
    assigned: dict[Tensor, mx.array] = field(default_factory=dict)


class Engine:
    def __init__(self, model: Module, store: Store, code: NormCode, sync: StepSync) -> None:
        self.model, self.store, self.code, self.sync = model, store, code, sync
        self.comm, plan = store.comm, store.plan
        self.units = {u: [b for b in buckets if b.proxied] for u, buckets in plan.units.items()}
        self.sites: dict[int, dict[str, Param]] = {}
        for param in (p for bucket in plan.buckets if bucket.proxied for p in bucket.params):
            self.sites.setdefault(id(param.container), {})[param.key] = param
        self._streamed = {
            p: b for b in plan.buckets if b.streamed and b.transient for p in b.params
        }
        self._deferred = {p for b in plan.trainable if b.defers_reduce for p in b.params}
        self._unit_of = {id(m): path for path, m in modules_of(model).items() if path in self.units}
        self._stack: list[Module] = []
        self._layers = {id(m): self._weights_of(m) for m in modules_of(model).values()}
        # The layer whose call is being recorded, and whether it may have views of whole pieces.
        self._layer: Module | None = None
        self._views = False
        self._input: mx.array | None = None
        # The unit that `mx.checkpoint` is running again. Its backward is next, so needs no replay.
        self._rerun: str | None = None
        self._gathers = self._events = 0
        self._fixed = guard(lambda: sync.refuse(refusal("This weight")), has_values=True)
        # The placeholders as they were before the open pass's transform replaced them.
        self._before: Mapping[Param, mx.array] = {}
        self._shown: Mapping[Param, mx.array] = {}
        self.reset()
        sync.on_boundary = self._cross_boundary

    @property
    def in_call(self) -> bool:
        return bool(self._stack)

    def reset(self) -> None:
        """Forget every array of the last pass."""
        self.backward: BackwardPass | None = None
        # Whether each method's last call could be replayed. Each pass finds out anew, so that a
        # rank's collectives do not depend on how many passes it has traced.
        self._replayed: dict[Method, bool] = {}
        self._release()

    def settle(self) -> None:
        """Outside any transform, a pass that is still open was cut short by an exception."""
        if not tracing():
            self.sync.cluster.drain()
            if self.backward:
                self.reset()
            self._put_back()

    def note_shown(self) -> None:
        """A loop has asked for the parameters. These are the ones to put back after its pass."""
        if self.backward is None:
            self._shown = {param: param.read() for param in self.store.plan.placeholders}

    def rebound(self, is_root: bool, before: Mapping[Param, mx.array]) -> None:
        """The model has new placeholders. At the root, under a transform, a pass begins."""
        self._open.clear()
        self._events += 1
        units = {param.unit for param in before}
        self._rerun = units.pop() if len(units) == 1 and in_backward() else None
        if self.backward:
            self.backward.edits.forget_reads()
        if is_root and self.backward is None and tracing() and self.store.plan.trainable:
            self._begin_pass()
            self._before = self._shown or {p: before[p] for p in self.store.plan.placeholders}
            self._shown = {}

    def call(self, method: Method, module: Module, arguments: dict[Any, Any]) -> Any:
        if module is self._layer:
            return call(method, module, arguments)
        arrays = [value for value in arguments.values() if isinstance(value, mx.array)]
        outermost = not self._stack
        if outermost:
            self._enter(arrays)
        self._events += 1
        self._input = next(filter(is_float, arrays), arrays[0] if arrays else self._input)
        self._stack.append(module)
        try:
            out = self._dispatch(method, module, arguments)
        except BaseException:
            if outermost:
                self.reset()
            raise
        finally:
            self._stack.pop()
            if (unit := self._unit_of.get(id(module))) is not None and not self._in_call_of(unit):
                self._open.pop(unit, None)
        if outermost and self.backward is None:
            self._release()
            self._leave()
            if module is self.model and not tracing():
                self.sync.after_forward(out)
        return out

    def read(self, param: Param) -> mx.array:
        """The whole weight, with its gradient, for whoever asks."""
        if not self._stack:
            self._join()
        if not self._stack and not tracing():
            return self._fixed(self._read_outside(param))
        gathered = self._open.get(param.unit) or self._gather(param.unit)[0]
        gathered.used.add(param)
        own = param in self._layers.get(id(self._layer), {}).values()
        self._events += not own
        if param in gathered.assigned:
            return gathered.assigned[param]
        weight = gathered.wholes[param]
        if gathered.transient and not (own and self._views):
            # Backward will keep this weight. A copy lets the rest of its piece be released.
            weight = gathered.copies.setdefault(param, mx.contiguous(weight))
        if self.backward:
            return self.backward.edits.track(param, weight)
        return weight if self._stack else self._fixed(weight)

    def assign(self, param: Param, value: Any) -> None:
        """Forward may put a cast or a copy in a weight's place, until the unit is released."""
        if not self._stack or not isinstance(value, mx.array) or value.shape != param.shape:
            self.sync.refuse(refusal(param.name))
            return
        self.read(param)
        gathered = self._open[param.unit]
        if self.backward:
            self.backward.edits.note_assignment(param, value)
        self._events += 1
        gathered.assigned[param] = value

    def _weights_of(self, module: Module) -> dict[Place, Param]:
        """The weights behind proxies, if `module` is a layer that lies within one unit."""
        sites = ((name, self.sites.get(id(m), {})) for name, m in members(module).items())
        found = {(name, key): param for name, own in sites for key, param in own.items()}
        holds_arrays = any(isinstance(value, mx.array) for value in module.values())
        return found if holds_arrays and len({p.unit for p in found.values()}) == 1 else {}

    def _cross_boundary(self) -> None:
        self._before = self._shown = {}  # `mx.compile` has put its own arrays in the model.
        self.reset()

    def _put_back(self) -> None:
        before, self._before = self._before, {}
        for param, placeholder in before.items():
            param.write(placeholder)

    def _release(self) -> None:
        self._open: dict[str, Gathered] = {}
        self._regathered: dict[int, dict[Tensor, mx.array]] = {}
        self._input = None
        self._fetched = False
        self._rerun = None

    def _in_call_of(self, unit: str) -> bool:
        return any(self._unit_of.get(id(module)) == unit for module in self._stack)

    def _join(self) -> None:
        """Before any use from outside the model. A guest picks the chain that it will use."""

    def _enter(self, arrays: Arrays) -> None:
        self._join()
        self.settle()
        if not self.sync.compiling and tracing() and from_compile(arrays):
            raise RuntimeError(
                "A sharded model was called under mx.vmap, or under mx.compile without its "
                "state, which would freeze today's weights into the function. Compile with "
                "inputs=model.state (and outputs=model.state, if it takes gradients)."
            )

    def _leave(self) -> None:
        """After an outermost call that takes no gradients."""
        if self.comm.chain.pending and not tracing():
            self.sync.announce("a forward pass")
        elif self.comm.size == 1 and not tracing() and (fault := self.sync.cluster.disk_fault()):
            raise fault

    def _dispatch(self, method: Method, module: Module, arguments: dict[Any, Any]) -> Any:
        is_root = module is self.model and len(self._stack) == 1
        if is_root and self.backward and self.sync.status.scales_loss:
            self._open.clear()
            out = scaled_call(method, module, arguments, self.backward)
            self._open.clear()
            return out
        own, kind = self._layers.get(id(module)), plain_class(module)
        if own and indexes_rows(method, kind) and self._may_read_rows(module, arguments):
            tables = {key: (p, self._streamed[p]) for (_, key), p in own.items()}
            return look_up_rows(method, module, arguments[0], tables, self.store, self.sync)
        if own and is_lookup(method, kind) and (out := self._look_up(own, arguments)) is not None:
            return out
        inputs = [key for key, value in arguments.items() if is_float(value)]
        hopeless = not self._replayed.get(method, True) and id(module) not in self.sites
        if not own or not inputs or hopeless or not is_replayable(module, arguments):
            # With integer inputs alone it is a lookup, whose backward needs no weights.
            return call(method, module, arguments)
        unit = next(iter(own.values())).unit
        if unit not in self._open:
            _, (arguments[inputs[0]],) = self._gather(unit, [arguments[inputs[0]]])
        gathered = self._open[unit]
        worthwhile = gathered.transient and any(len(p.shape) > 1 for p in own.values())
        assigned = any(param in gathered.assigned for param in own.values())
        if not worthwhile or assigned or self._edited(own) or not self._replayed.get(method, True):
            return call(method, module, arguments)
        return self._call_layer(method, module, arguments, unit)

    def _may_read_rows(self, module: Module, arguments: dict[Any, Any]) -> bool:
        """Whether all its tables are streamed, and the indices cannot depend on any transfer."""
        own, chain, indices = self.sites.get(id(module), {}), self.comm.chain, arguments.get(0)
        arrays = (key for key, value in module.items() if isinstance(value, mx.array))
        if not all(own.get(key) in self._streamed for key in arrays) or len(arguments) != 1:
            return False
        # Only a step that takes gradients is sure to hand its state, and so its tokens, back.
        first = chain.untouched and self.backward if self.sync.compiling else not chain.pending
        return bool(first and not self._fetched and isinstance(indices, mx.array) and indices.size)

    def _look_up(self, own: dict[Place, Param], arguments: dict[Any, Any]) -> mx.array | None:
        """An embedding's lookup, if its backward may find a tied head's gradient waiting."""
        param, backward, given = own.get(("", "weight")), self.backward, list(arguments.values())
        if not backward or param not in self._deferred or list(map(type, given)) != [mx.array]:
            return None
        if param.unit in self._open or self._edited(own):
            return None  # The head's gradient must go straight to a gate.
        return look_up(self.read(param), given[0], lambda: backward.take(param))

    def _edited(self, own: dict[Place, Param]) -> bool:
        backward = self.backward
        return bool(backward and any(backward.edits.of(p) is not None for p in own.values()))

    def _call_layer(
        self, method: Method, module: Module, arguments: dict[Any, Any], unit: str
    ) -> Any:
        """Run a layer so that its backward takes regathered weights, and not these."""
        own, number = self._layers[id(module)], self._open[unit].number
        replay, parts = Replay(method, module, arguments), members(module)
        # `x += y` changes the Python object, so the inputs are noted first.
        inputs = [copy(arguments[key]) for key in replay.argument_keys]
        effects = SideEffects(module, replay.surroundings)
        events, outer = self._events, (self._layer, self._views)
        # Copies until the method has proved replayable, or backward might keep a whole piece.
        self._layer, self._views = module, method in self._replayed
        try:
            out = call(method, module, arguments)
            pure = events == self._events and effects.none() and not self._edited(own)
            self._replayed[method] = pure and is_float(out)
            if not self._replayed[method]:
                return out  # Running it again might give another result.
            weights = [parts[name][key] for name, key in replay.places]
        finally:
            self._layer, self._views = outer
        count = len(replay.argument_keys)

        def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
            weights = primals[count:]
            # If no gather has happened since this forward call, its weights are still in memory.
            if number != self._gathers:
                wholes = self._regather(unit, number, cotangents[0])
                weights = [
                    wholes[own[k]] if k in own else w for k, w in zip(replay.places, weights)
                ]
            return replay.vjp(primals[:count], weights, cotangents[0])

        return with_vjp([*inputs, *weights], [out], vjp)[0]

    def _wholes(self, unit: str, after: mx.array | None) -> dict[Tensor, mx.array]:
        hand_over = self.backward.hand_over if self.backward else self.comm.hand_over
        return fetch_unit(self.units[unit], self.store, self.sync, after, hand_over)

    def _gather(self, unit: str, through: Arrays = ()) -> tuple[Gathered, Arrays]:
        for other in [other for other in self._open if not self._in_call_of(other)]:
            del self._open[other]
        self._gathers, self._fetched = self._gathers + 1, True
        kept = all(bucket.kept for bucket in self.units[unit])
        transient = tracing() and not kept and unit != self._rerun
        gathered = Gathered(self._gathers, self._wholes(unit, self._input), transient)
        self._open[unit] = gathered
        if self.backward:
            in_root = bool(self._stack) and self._stack[0] is self.model
            self.backward.outside |= not (in_root or self.backward.begun)
            through = self._gate(unit, gathered, through, self.backward)
        return gathered, through

    def _gate(
        self, unit: str, gathered: Gathered, through: Arrays, backward: BackwardPass
    ) -> Arrays:
        """Tie whole weights to their placeholders. Backward reduce-scatters their gradients."""
        buckets = [bucket for bucket in self.units[unit] if bucket.rule]
        params = [param for bucket in buckets for param in bucket.params]
        if not params:
            return through
        backward.expect(buckets)
        used, number = gathered.used, gathered.number

        def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
            # A gradient that arrives before the root's output was reached has not been scaled.
            backward.outside |= not backward.begun
            self._regathered.pop(number, None)
            backward.add(buckets, {p: c for p, c in zip(params, cotangents) if p in used})
            uses = [mx.full(t.shape, float(p in used)) for p, t in zip(params, primals)]
            # Earlier units wait for the reduce-scatter, so whole gradients do not pile up.
            passed = cotangents[len(params) :]
            passed = depends(passed, [self.comm.turn]) if passed else []
            return [*uses, *passed]

        placeholders, wholes = [p.read() for p in params], [gathered.wholes[p] for p in params]
        outputs = with_vjp([*placeholders, *through], [*wholes, *through], vjp)
        gathered.wholes.update(zip(params, outputs))
        return outputs[len(params) :]

    def _regather(self, unit: str, number: int, cotangent: mx.array) -> dict[Tensor, mx.array]:
        if number not in self._regathered:
            if not self.backward:  # No end of a pass will free the earlier ones.
                self._regathered = {}
            self._regathered[number] = self._wholes(unit, cotangent)
        return self._regathered[number]

    def _read_outside(self, param: Param) -> mx.array:
        self.settle()
        # The reader usually wants only a shape, and perhaps on one rank only.
        with self.comm.chain.aside():
            return self._wholes(param.unit, None)[param]

    def _begin_pass(self) -> None:
        """Put one gate around all trainable parameters. Its backward is the last to run."""
        self.reset()
        if self.sync.compiling and any(bucket.on_disk for bucket in self.store.plan.buckets):
            raise RuntimeError(
                "offload='all' writes files during a step, so it turns mx.compile off. Do not call "
                "mx.enable_compile() until unshard()."
            )
        self.backward = backward = BackwardPass(self.store, self.code, self.sync)
        plan = self.store.plan
        placeholders: Sequence[Param] = plan.placeholders
        params = [*placeholders, *(p for b in plan.trainable if not b.proxied for p in b.params)]

        def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
            self._put_back()
            self.reset()
            if backward.status.scales_loss and not backward.scaled:
                warn(_UNSCALED)
            return backward.finish(cotangents[: len(placeholders)], cotangents[len(placeholders) :])

        values = [param.read() for param in params]
        for param, value in zip(params, gate_all(values, vjp)):
            param.write(value)
