"""Gather on access, release after use, regather for backward.

The model always holds placeholders. A gather is derived from those that are there when it is
made, so it stays right under any transform that rebinds them, `mx.checkpoint` included.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..compat.transforms import Arrays, from_compile, in_backward, tracing
from ..layout.units import Param
from ..state.guards import guard
from ..state.placeholders import NormCode
from ..state.store import Store
from ..state.sync import StepListener, StepSync
from .backward import BackwardPass
from .calls import Calls
from .folding import Fold
from .functional.call import Method, call
from .layers import Layers
from .lookup import Lookups
from .modules import ModuleMap
from .opening import OpenUnits
from .passes import Passes
from .rebinding import refusal
from .scaling import scaled_call
from .tiles.blocks import NOT_TILED, Tiles


class Engine(StepListener):
    """Answers the proxies: each `call` of a module, and each `read` or `assign` of a weight.

    It holds no state itself. Its parts track the `calls`, the gradient `passes` and the open
    `units`, and make the special calls of `tiles`, `layers` and `lookups`.
    """

    def __init__(self, model: Module, store: Store, code: NormCode, sync: StepSync) -> None:
        self.model, self.store = model, store
        self.modules = modules = ModuleMap(model, store.plan)
        self.calls = calls = Calls(modules)
        self.passes = passes = Passes(store, code, sync)
        self.fold = fold = Fold(calls)
        self.units = units = OpenUnits(modules, calls, passes, fold, store)
        plan = store.plan
        self.tiles = Tiles(plan, modules, passes, units, fold) if plan.tile_tokens else None
        self.layers = Layers(modules, calls, passes, units)
        self.lookups = Lookups(modules, passes, units, self.layers, store, self.read)
        self._read_only = guard(lambda: sync.refuse(refusal("This weight")), has_values=True)
        sync.listeners["engine"] = self

    @property
    def sync(self) -> StepSync:
        return self.passes.sync

    @property
    def backward(self) -> BackwardPass | None:
        """That of the open gradient pass, if there is one. It is there during forward too."""
        return self.passes.backward

    def reset(self) -> None:
        """Forget every array of the last pass."""
        self.passes.backward = None
        self.layers.reset()
        self._release()

    def settle(self) -> None:
        """Outside any transform, a pass that is still open was cut short by an exception."""
        if not tracing():
            self.sync.cluster.drain()
            if self.backward:
                self.reset()
            self.passes.put_back()

    def arrays_replaced(self) -> None:
        self.passes.forget_placeholders()
        self.reset()

    def rebound(self, root_changed: bool, before: Mapping[Param, mx.array]) -> None:
        """The model has new placeholders. At the root, under a transform, a pass begins."""
        self.units.close_all()
        self.calls.events += 1
        units = {param.unit for param in before}
        is_rerun = len(units) == 1 and in_backward()
        self.units.being_rerun = units.pop() if is_rerun else None
        if self.backward:
            self.backward.edits.forget_reads()
        elif root_changed and tracing() and self.store.plan.trainable:
            self.reset()
            self.passes.begin(before, on_end=self.reset)

    def call(
        self,
        method: Method,
        module: Module,
        arguments: dict[Any, Any],
        unless_tiled: Callable[[], Any] | None = None,
    ) -> Any:
        """`unless_tiled` makes the call of a block that cannot be tiled, in our place."""
        if module is self.layers.recording:
            return call(method, module, arguments)
        arrays = [value for value in arguments.values() if isinstance(value, mx.array)]
        outermost = not self.calls.under_way
        if outermost:
            self._enter(arrays)
        try:
            with self.calls.calling(module, arrays):
                out = self.tiles.call(method, module, arguments) if self.tiles else NOT_TILED
                if out is NOT_TILED:
                    out = (unless_tiled or partial(self._dispatch, method, module, arguments))()
        except BaseException:
            if outermost:
                self.reset()
            raise
        finally:
            # In a fold the unit stays open for the other micro-batches, until another opens.
            if (unit := self.modules.unit_of(module)) is not None and not self.fold.active:
                self.units.close_unless_in_call(unit)
        # Of a block that `mx.checkpoint` runs again, the result is not needed.
        if outermost and (joined := self._pass_joined()) and not in_backward():
            joined.call_returned(out, self.units.bytes_released)
        if outermost and self.backward is None:
            self._release()
            self._leave()
            if module is self.model and not tracing():
                self.sync.note_forward(out)
        return out

    def read(self, param: Param) -> mx.array:
        """The whole weight, with its gradient, for whoever asks."""
        if not self.calls.under_way:
            self._join()
            if not tracing():
                return self._read_only(self._read_outside(param))
        opened = self.units.get(param.unit) or self.units.open(param.unit)[0]
        opened.used.add(param)
        is_own = self.layers.owns(param)
        if not is_own:
            self.calls.events += 1
        if param in opened.assigned:
            return opened.assigned[param]
        weight = opened.wholes[param]
        if opened.transient and not (is_own and self.layers.takes_views):
            # Backward will keep this weight. A copy lets the rest of its piece be released.
            weight = opened.copies.setdefault(param, mx.contiguous(weight))
        if self.backward:
            return self.backward.edits.track(param, weight)
        return weight if self.calls.under_way else self._read_only(weight)

    def assign(self, param: Param, value: Any) -> None:
        """Forward may put a cast or a copy in a weight's place, until the unit is released."""
        fits = isinstance(value, mx.array) and value.shape == param.shape
        if not (fits and self.calls.under_way):
            self.sync.refuse(refusal(param.name))
            return
        self.read(param)
        opened = self.units.get(param.unit)
        assert opened is not None
        if self.backward:
            self.backward.edits.note_assignment(param, value)
        self.calls.events += 1
        opened.assigned[param] = value

    def _dispatch(self, method: Method, module: Module, arguments: dict[Any, Any]) -> Any:
        is_root = module is self.model and len(self.calls.stack) == 1
        if is_root and self.backward and self.sync.status.scales_loss:
            # No gate may serve both a scaled and an unscaled use.
            self.units.close_all()
            out = scaled_call(method, module, arguments, self.backward)
            self.units.close_all()
            return out
        if self.fold.in_strand and self.lookups.is_one(method, module, arguments):
            (indices,) = arguments.values()
            together = partial(self._look_up_all, method, module)
            return self.fold.join(("lookup", id(module)), indices, together)
        if (found := self.lookups.call(method, module, arguments)) is not None:
            return found
        return self.layers.call(method, module, arguments)

    def _look_up_all(
        self, method: Method, module: Module, indices: Sequence[mx.array]
    ) -> list[mx.array]:
        """One lookup for all micro-batches, so that the table gets one gradient and not each's."""
        flat = mx.concatenate([own.reshape(-1) for own in indices])
        ends = list(accumulate(own.size for own in indices))
        parts = mx.split(self._dispatch(method, module, {0: flat}), ends[:-1])
        return [part.reshape(*own.shape, -1) for part, own in zip(parts, indices)]

    def _release(self) -> None:
        self.units.release_all()
        self.calls.latest_input = None

    def _join(self) -> None:
        """Before any use from outside the model. A guest picks the chain that it will use."""

    def _pass_joined(self) -> BackwardPass | None:
        """The gradient pass that the present use is part of."""
        return self.backward

    def _enter(self, arrays: Arrays) -> None:
        self._join()
        self.settle()
        if (joined := self._pass_joined()) and not in_backward():
            joined.call_begins()
        if not self.sync.compiling and tracing() and from_compile(arrays):
            raise RuntimeError(
                "A sharded model was called under mx.vmap, or under mx.compile without its "
                "state, which would freeze today's weights into the function. Compile with "
                "inputs=model.state (and outputs=model.state, if it takes gradients)."
            )

    def _leave(self) -> None:
        """After an outermost call that takes no gradients."""
        if tracing():
            return
        comm = self.store.comm
        if comm.chain.pending:
            self.sync.announce("a forward pass")
        elif comm.size == 1 and (fault := self.sync.cluster.fault()):
            raise fault  # With no other rank there is no meeting to raise it.

    def _read_outside(self, param: Param) -> mx.array:
        self.settle()
        # The reader usually wants only a shape, and perhaps on one rank only.
        with self.store.comm.chain.aside():
            return self.units.fetch(param.unit, after=None)[param]
