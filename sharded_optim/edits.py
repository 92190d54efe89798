"""Weights that forward changes: by assignment, or in place, which no proxy hears of."""

from copy import copy
from typing import NamedTuple

import mlx.core as mx

from .layout import Tensor
from .workarounds import identity

# What adding noise and taking it off again may leave in float32, relative to the largest entry.
_ROUNDING = 2.0**-21


class _Loan(NamedTuple):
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
    """A plain model has one object for a weight. We have one for each gather, and copies."""

    def __init__(self) -> None:
        self._loans: dict[Tensor, dict[int, _Loan]] = {}
        self._changes: list[mx.array] = []

    def of(self, param: Tensor) -> mx.array | None:
        """The object that was changed, if any. It is the weight from then on."""
        loans = self._loans.get(param, {}).values()
        return next((loan.weight for loan in loans if loan.edited), None)

    def lend(self, param: Tensor, weight: mx.array) -> mx.array:
        """The object to give to a reader."""
        if (edited := self.of(param)) is not None:
            return edited
        loans = self._loans.setdefault(param, {})
        if id(weight) not in loans:
            loans[id(weight)] = _Loan(weight, copy(weight), identity(weight))
        return weight

    def note_assignment(self, param: Tensor, value: mx.array) -> None:
        """`value` takes the place of a weight that was lent."""
        *_, latest = self._loans[param].values()
        self._changes.append(mx.any(mx.stop_gradient(value != latest.original)))

    def end_loans(self) -> None:
        """Forget the objects, noting for each that was changed whether its values still differ."""
        loans = [loan for held in self._loans.values() for loan in held.values()]
        self._changes += [loan.differs() for loan in loans if loan.edited]
        self._loans = {}

    def close(self) -> list[mx.array]:
        """Forget everything. For each assignment and edit, whether it changed the weight."""
        self.end_loans()
        changes, self._changes = self._changes, []
        return changes
