"""Putting together all that serves one plan."""

from typing import Any

from mlx.nn import Module
from mlx.optimizers import Optimizer

from ..checkpoint.checkpoints import Checkpoints
from ..gather import guests
from ..gather.engine import Engine
from ..gather.proxies import Proxies
from ..layout.structure import Structure, changes_since
from ..plan.buckets import Plan
from ..plan.options import Options
from ..state.loading import absorb, restore
from ..state.partial_update import PartialUpdateDetector
from ..state.placeholders import NormCode, placeholder_shape
from ..state.storage import Storage
from ..state.store import Store
from ..state.sync import StepListener, StepSync
from ..update.gradients import Update
from ..update.moments import Moments
from ..update.plain_state import PlainState


class Parts(StepListener):
    """Building them evaluates nothing, and leaves the model as it is.

    `shard` and `restore` then move the weights out of the model and back, until `retire`. A cast
    of the model needs a new plan, and so new parts.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Module,
        plan: Plan,
        options: Options,
        storage: Storage,
        sync: StepSync,
        state: dict[str, Any],
    ) -> None:
        """`state` is the optimizer's, which the model gets to hold too."""
        self.plan, self._model = plan, model
        cluster = sync.cluster
        self.store = store = Store(plan, cluster, storage)
        store.serve(sync)
        shapes = [placeholder_shape(param, cluster.size) for param in plan.placeholders]
        self._code = code = NormCode(cluster.rank, cluster.size, shapes)
        self.moments = Moments(optimizer, store)
        self.plain_states = [PlainState(inner, store, sync) for inner in self.moments.sharded]
        self.update = Update(store, self.moments, code, sync, options["max_grad_norm"])
        self.checkpoints = Checkpoints(store, self.moments, sync.status)
        sync.listeners["partial update"] = self.partial_update = PartialUpdateDetector(plan)
        self._structure = Structure(model, [])
        self.proxies: Proxies | None = None
        if plan.stage > 1:
            kind = Engine if plan.trainable else guests.Guest
            engine = kind(model, store, code, sync)
            guests.register(engine)
            self.proxies = Proxies(engine, state, self.check_model)
            sync.listeners["parts"] = self

    def captured(self) -> dict[str, Any]:
        """Their arrays, for `mx.compile`."""
        return {
            "moments": self.store.state(moments=True),
            "store": self.store.state(moments=False),
            "norms": self._code.state,
            "partial update": self.partial_update.state,
        }

    def check_model(self) -> None:
        """Refuse a model whose parameters are no longer those that were wrapped."""
        if changes := changes_since(self._model, self.plan.params, set(self.plan.placeholders)):
            raise ValueError(
                f"{min(changes)} after the optimizer was wrapped. Freeze parameters, tie modules "
                "and add LoRA layers first; cast inside `with optimizer.gathered():`; or call "
                "unshard(), and wrap a new optimizer."
            )

    def call_returned(self) -> None:
        # A compiled step would not notice modules that changed places after it was traced.
        if self._structure.moved():
            self.check_model()

    def make_moments(self, load: bool) -> None:
        for plain in self.plain_states:
            plain.hide()
        self.moments.initialize(load)
        for plain in self.plain_states:
            plain.show()

    def shard(self, load: bool = True) -> None:
        absorb(self.store, load)
        if self.proxies:
            self.proxies.install()

    def restore(self, for_good: bool = False) -> None:
        restore(self.store, for_good)
        if self.proxies:
            self.proxies.remove()

    def retire(self) -> None:
        if self.proxies:
            guests.unregister(self.proxies.engine)
