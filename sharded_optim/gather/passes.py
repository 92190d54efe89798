"""The beginning and the end of a gradient pass."""

import itertools
from collections.abc import Callable, Mapping

import mlx.core as mx

from ..compat.fanout import gate_all
from ..compat.transforms import Arrays
from ..errors import warn
from ..layout.units import Param
from ..state.placeholders import NormCode
from ..state.store import Store
from ..state.sync import StepSync
from .backward import BackwardPass

_UNSCALED = (
    "The loss calls parts of this float16 model but never the model itself, so it cannot be "
    "scaled, and small gradients will underflow. Call the model, or use bfloat16."
)
_events = itertools.count(1)


class Passes:
    """At most one pass is open, and `backward` is then its collector of gradients.

    A pass begins when `mx.grad` puts its own copies of the placeholders in the model. It ends in
    the last step of backward, or is abandoned if the loss raises. Either way the earlier
    placeholders are put back.
    """

    def __init__(self, store: Store, code: NormCode, sync: StepSync) -> None:
        self._store, self._code = store, code
        # A guest changes this, to join the steps of the model that is being trained.
        self.sync = sync
        self.backward: BackwardPass | None = None
        # Higher for the model whose pass or trace began later.
        self.recency = 0
        # The placeholders that the loop was last shown, and those to put back after the pass.
        self._shown: Mapping[Param, mx.array] = {}
        self._to_put_back: Mapping[Param, mx.array] = {}

    def note_shown(self) -> None:
        """A loop has asked for the parameters. These are the ones to put back after its pass."""
        if self.backward is None:
            self._shown = {param: param.read() for param in self._store.plan.placeholders}

    def begin(self, before: Mapping[Param, mx.array], on_end: Callable[[], None]) -> None:
        """Put one gate around all trainable parameters. Its backward is the last to run.

        `before` is what the model held until `mx.grad` changed it.
        """
        plan, self.recency = self._store.plan, next(_events)
        self._store.storage.check_step(self.sync.compiling)
        self.backward = backward = BackwardPass(self._store, self._code, self.sync)
        resident = [param for b in plan.trainable if not b.proxied for param in b.params]
        params, count = [*plan.placeholders, *resident], len(plan.placeholders)

        def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
            self.put_back()
            on_end()
            if backward.status.scales_loss and not backward.scaled:
                warn(_UNSCALED)
            return backward.finish(cotangents[:count], cotangents[count:])

        gated = gate_all([param.read() for param in params], vjp)
        for param, value in zip(params, gated):
            param.write(value)
        self._to_put_back = self._shown or {param: before[param] for param in plan.placeholders}
        self._shown = {}

    def put_back(self) -> None:
        earlier, self._to_put_back = self._to_put_back, {}
        for param, placeholder in earlier.items():
            param.write(placeholder)

    def forget_placeholders(self) -> None:
        """`mx.compile` has put its own arrays in the model, so no earlier one may go back."""
        self._shown, self._to_put_back = {}, {}
        self.recency = next(_events)
