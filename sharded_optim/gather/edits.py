"""Weights that forward changes: by assignment, or in place, which no proxy hears of."""

from copy import copy
from typing import NamedTuple

import mlx.core as mx

from ..compat.arrays import identity
from ..layout.pieces import Tensor

# What adding noise and taking it off again may leave in float32, relative to the largest entry.
_ROUNDING = 2.0**-21


class _Read(NamedTuple):
    weight: mx.array
    original: mx.array
    identity: bytes

    @property
    def edited(self) -> bool:
        return identity(self.weight) != self.identity

    def differs(self) -> mx.array:
        now, before = mx.stop_gradient(self.weight), mx.stop_gradient(self.original)
        if before.dtype != mx.float32:
            return mx.any(now != before)
        return mx.any(mx.abs(now - before) > _ROUNDING * mx.abs(before).max())


class Edits:
    """Tracks the arrays that readers got, since each gather makes new ones for a weight.

    It lasts for one gradient pass. `close` then says whether any weight was changed for good.
    """

    def __init__(self) -> None:
        self._reads: dict[Tensor, dict[int, _Read]] = {}
        self._changes: list[mx.array] = []

    def of(self, param: Tensor) -> mx.array | None:
        """The object that was changed, if any. It is the weight from then on."""
        reads = self._reads.get(param, {}).values()
        return next((read.weight for read in reads if read.edited), None)

    def track(self, param: Tensor, weight: mx.array) -> mx.array:
        """The object to give to a reader."""
        if (edited := self.of(param)) is not None:
            return edited
        reads = self._reads.setdefault(param, {})
        if id(weight) not in reads:
            reads[id(weight)] = _Read(weight, copy(weight), identity(weight))
        return weight

    def note_assignment(self, param: Tensor, value: mx.array) -> None:
        """`value` takes the place of a weight that was read."""
        *_, latest = self._reads[param].values()
        self._changes.append(mx.any(mx.stop_gradient(value != latest.original)))

    def forget_reads(self) -> None:
        """Forget the objects, noting for each that was changed whether its values still differ."""
        reads = [read for held in self._reads.values() for read in held.values()]
        self._changes += [read.differs() for read in reads if read.edited]
        self._reads = {}

    def close(self) -> list[mx.array]:
        """Forget everything. For each assignment and edit, whether it changed the weight."""
        self.forget_reads()
        changes, self._changes = self._changes, []
        return changes
