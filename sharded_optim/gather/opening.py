"""Opening a unit: its whole weights, tied to their placeholders, until it is released."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from ..compat.scheduling import depends
from ..compat.transforms import Arrays, tracing, with_vjp
from ..layout.pieces import Tensor
from ..state.sources import Wholes
from ..state.store import Store
from .backward import BackwardPass
from .calls import Calls
from .fetching import fetch_unit
from .folding import Fold
from .modules import ModuleMap
from .passes import Passes


@dataclass(eq=False)
class OpenUnit:
    """A unit's whole weights, from one gather."""

    unit: str
    number: int  # Counts the gathers.
    wholes: Wholes
    # Whether they are meant to be freed before backward, which will then gather them again.
    transient: bool
    # Those that were read, and so get a gradient.
    used: set[Tensor] = field(default_factory=set)
    # Copies of those that backward will keep, since a view would keep its whole piece.
    copies: Wholes = field(default_factory=dict)
    # What forward has put in a weight's place.
    assigned: Wholes = field(default_factory=dict)


class OpenUnits:
    """The units whose weights are at hand.

    A unit opens at its first use, and closes when its call returns or, if it is not in a call,
    when another opens. Backward may then regather it, once for each time that it was open.
    """

    def __init__(
        self, modules: ModuleMap, calls: Calls, passes: Passes, fold: Fold, store: Store
    ) -> None:
        self._fold = fold
        self._modules, self._calls, self._passes, self._store = modules, calls, passes, store
        self._gathers = 0
        # Those of the unit that was opened last, unless it is kept.
        self.bytes_released = 0
        self._open: dict[str, OpenUnit] = {}
        self._regathered: dict[int, Wholes] = {}
        # Whether any unit has been opened since `release_all`.
        self.any_opened = False
        # The unit that `mx.checkpoint` is running again. Its backward is next, so it can stay.
        self.being_rerun: str | None = None

    def get(self, unit: str) -> OpenUnit | None:
        return self._open.get(unit)

    def open(self, unit: str, through: Arrays = ()) -> tuple[OpenUnit, Arrays]:
        """Gather the unit. Use the second result in the place of `through`, its inputs."""

        def open_for_all(inputs: Sequence[Arrays]) -> list[tuple[OpenUnit, Arrays]]:
            opened, gated = self._gather(unit, [array for own in inputs for array in own])
            remaining = iter(gated)
            return [(opened, [next(remaining) for _ in own]) for own in inputs]

        return self._fold.join(("unit", unit), through, open_for_all)

    def _gather(self, unit: str, through: Arrays) -> tuple[OpenUnit, Arrays]:
        for other in list(self._open):
            self.close_unless_in_call(other)
        self._gathers += 1
        self.any_opened = True
        kept = all(bucket.kept for bucket in self._modules.buckets[unit])
        self.bytes_released = sum(
            bucket.gathered_bytes for bucket in self._modules.buckets[unit] if bucket.transient
        )
        transient = tracing() and not kept and unit != self.being_rerun
        wholes = self.fetch(unit, after=self._calls.latest_input)
        self._open[unit] = opened = OpenUnit(unit, self._gathers, wholes, transient)
        if backward := self._passes.backward:
            if not self._calls.in_root and not backward.begun:
                backward.outside = True
            through = self._gate(opened, through, backward)
        return opened, through

    def close_unless_in_call(self, unit: str) -> None:
        if not self._calls.in_unit(unit):
            self._open.pop(unit, None)

    def close_all(self) -> None:
        self._open.clear()

    def release_all(self) -> None:
        """Let go of every array, those for backward too."""
        self._open, self._regathered = {}, {}
        self.any_opened, self.being_rerun = False, None

    def is_latest(self, number: int) -> bool:
        """Whether no gather has followed that one, so that its weights are still in memory."""
        return number == self._gathers

    def regather(self, unit: str, number: int, cotangent: mx.array) -> Wholes:
        """In backward: the weights of the gather of that number, once `cotangent` is near."""
        if number not in self._regathered:
            if not self._passes.backward:  # No end of a pass will free the earlier ones.
                self._regathered = {}
            self._regathered[number] = self.fetch(unit, after=cotangent)
        return self._regathered[number]

    def fetch(self, unit: str, after: mx.array | None) -> Wholes:
        """The unit's weights alone: it is not opened, and they get no gradient."""
        store, backward = self._store, self._passes.backward
        sources = [store.sources[bucket] for bucket in self._modules.buckets[unit]]
        hand_over = backward.hand_over if backward else store.comm.hand_over
        return fetch_unit(sources, store.comm, self._passes.sync, after, hand_over)

    def _gate(self, opened: OpenUnit, through: Arrays, backward: BackwardPass) -> Arrays:
        """Tie whole weights to their placeholders. Backward reduce-scatters their gradients."""
        buckets = [bucket for bucket in self._modules.buckets[opened.unit] if bucket.rule]
        params = [param for bucket in buckets for param in bucket.params]
        if not params:
            return through
        begins_again = backward.expect(buckets)
        # The graph keeps `vjp`, which must not keep the weights through `opened`.
        used, number = opened.used, opened.number

        def vjp(primals: Arrays, cotangents: Arrays) -> Arrays:
            # A gradient that arrives before the root's output was reached has not been scaled.
            if not backward.begun:
                backward.outside = True
            self._regathered.pop(number, None)
            backward.add(buckets, {p: c for p, c in zip(params, cotangents) if p in used})
            if begins_again:
                backward.catch_up()
            uses = [mx.full(t.shape, float(p in used)) for p, t in zip(params, primals)]
            passed = cotangents[len(params) :]
            if passed:
                # Earlier units wait for the reduce-scatter, so whole gradients do not pile up.
                passed = depends(passed, [self._store.comm.turn])
            return [*uses, *passed]

        placeholders = [param.read() for param in params]
        wholes = [opened.wholes[param] for param in params]
        outputs = with_vjp([*placeholders, *through], [*wholes, *through], vjp)
        opened.wholes.update(zip(params, outputs))
        return outputs[len(params) :]
