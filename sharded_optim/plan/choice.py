"""Choosing a set-up that fits: the one chooser, for Python's `stage="auto"` and for the commands.

They differ only in what they know. A trainer's planner has the batch, and so a `Forecast` of the
whole peak. When an optimizer is wrapped in Python there is no batch, so the margin is wider.
"""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add, sub
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from ..errors import DoesNotFit
from ..layout.partition import Partition
from ..layout.units import Param
from .buckets import Plan, make_plan
from .memory import Costs, costs, footprint, keep_units, size_text
from .options import Options

# Shares that we choose are whole numbers with about this sum.
_SLOTS = 64
# A piece's temporaries follow the shares too, so a first guess may need correcting.
_GUESSES_AT_SHARES = 3


@dataclass(frozen=True)
class Placement:
    """Where the training state lies."""

    stage: int
    offload: str
    shares: Sequence[float] | None


@dataclass(frozen=True)
class Fitted:
    """A placement's plan with as many units kept as there is room for, and its peaks."""

    plan: Plan
    peaks: list[int]


class Forecast(abc.ABC):
    """What each set-up of one job would take."""

    # A peak fits if this many times as much would.
    margin: float

    @abc.abstractmethod
    def plan(self, placement: Placement) -> Plan:
        """A new one, with no unit kept for speed."""

    @abc.abstractmethod
    def costs(self, placement: Placement, rank: int) -> Costs: ...

    @abc.abstractmethod
    def peaks(self, placement: Placement) -> list[int]:
        """By rank."""

    def peaks_with_all_kept(self, placement: Placement) -> list[int] | None:
        """If they are known. No unit is then in flight, but more work may be queued."""
        return None


def shared_out(
    forecast: Forecast, placement: Placement, budgets: Sequence[int], may_share: bool = False
) -> Placement | None:
    """With the shares given, or else with shares that follow each rank's room. None if none fit."""
    limits = [budget / forecast.margin for budget in budgets]
    # Before any peak is worked out, which is slow.
    at_rest = [limit - _least_peak(forecast, placement, rank) for rank, limit in enumerate(limits)]
    if (sum(at_rest) if may_share else min(at_rest)) < 0:
        return None
    for _ in range(_GUESSES_AT_SHARES):
        spares = list(map(sub, limits, forecast.peaks(placement)))
        if min(spares) >= 0:
            return placement
        rooms = [own + forecast.costs(placement, rank).shards for rank, own in enumerate(spares)]
        if not may_share or sum(spares) < 0 or min(rooms) <= 0:
            break
        placement = replace(placement, shares=[max(1, int(_SLOTS * r / sum(rooms))) for r in rooms])
    return None


def _least_peak(forecast: Forecast, placement: Placement, rank: int) -> int:
    held = forecast.costs(placement, rank).held
    # Below stage 2, MLX may apply one gradient before it has made the next.
    return held.resting + (held.gradients if placement.stage > 1 else 0)


def filled(
    forecast: Forecast, placement: Placement, budgets: Sequence[int], extra: Sequence[int] = ()
) -> Fitted:
    """For a placement that fits, with `extra` more bytes on each rank than are forecast."""
    extra = extra or [0] * len(budgets)
    peaks = list(map(add, forecast.peaks(placement), extra))
    spares = [budget / forecast.margin - peak for budget, peak in zip(budgets, peaks)]
    plan = forecast.plan(placement)
    taken = keep_units(plan, spares)
    all_kept = forecast.peaks_with_all_kept(placement) if any(taken) else None
    if all_kept is None:
        return Fitted(plan, list(map(add, peaks, taken)))
    all_kept = list(map(add, all_kept, extra))
    if not any(bucket.transient for bucket in plan.buckets) and all(
        kept - peak <= spare for kept, peak, spare in zip(all_kept, peaks, spares)
    ):
        return Fitted(plan, all_kept)
    # The host waits for no kept unit, and so may queue more work ahead than it does with none.
    weights = keep_units(forecast.plan(placement), [math.inf] * len(peaks))
    queued = [max(0, kept - size - peak) for kept, size, peak in zip(all_kept, weights, peaks)]
    plan = forecast.plan(placement)
    taken = keep_units(plan, list(map(sub, spares, queued)))
    if any(taken):
        peaks = [sum(parts) for parts in zip(peaks, taken, queued)]
    return Fitted(plan, peaks)


class _WithoutBatch(Forecast):
    """Knows the state alone, and leaves a third of the budget for activations."""

    margin = 3 / 2

    def __init__(
        self, params: list[Param], optimizer: Optimizer, partition: Partition, options: Options
    ) -> None:
        self._params, self._optimizer = params, optimizer
        self._partition, self._options = partition, options
        self._costs: dict[int, list[Costs]] = {}

    def plan(self, placement: Placement) -> Plan:
        return make_plan(
            self._params, self._optimizer, placement.stage, self._partition, self._options
        )

    def costs(self, placement: Placement, rank: int) -> Costs:
        if placement.stage not in self._costs:
            plan = self.plan(placement)
            self._costs[placement.stage] = [
                costs(plan, 1, rank=r) for r in self._partition.distinct()
            ]
        return self._costs[placement.stage][0 if self._partition.even else rank]

    def peaks(self, placement: Placement) -> list[int]:
        return [self.costs(placement, rank).held.total for rank in range(self._partition.ranks)]


def same_arithmetic(params: list[Param], options: Options) -> list[int]:
    """The stages that give the same results: stage 1 has no dtypes to choose or loss scaling."""
    if options["offload"] != "none":
        return [3]
    chooses_dtypes = options["compute_dtype"] is not None or options["reduce_dtype"] is not None
    if (
        chooses_dtypes
        or options["tile_tokens"]
        or any(param.dtype == mx.float16 for param in params)
    ):
        return [2, 3]
    return [1, 2, 3]


def fit(
    params: list[Param],
    optimizer: Optimizer,
    partition: Partition,
    options: Options,
    budgets: Sequence[int],
) -> Plan:
    """The plan for a wrapped optimizer. Lower stages come first, since they allow a loop more."""
    forecast = _WithoutBatch(params, optimizer, partition, options)
    given: Any = options["stage"]
    stages = same_arithmetic(params, options) if given == "auto" else [int(given)]
    placements = [Placement(stage, options["offload"], options["shares"]) for stage in stages]
    plan = None
    if given != "auto" and not options["memory_budget"]:
        # Nothing is left to choose, so refuse only what exceeds a machine before any activations.
        named = forecast.plan(placements[0])
        limits = [min(budgets)] if partition.even else budgets
        if all(footprint(named, rank=rank).total <= limit for rank, limit in enumerate(limits)):
            plan = named
    elif fitting := next((p for p in placements if shared_out(forecast, p, budgets)), None):
        plan = filled(forecast, fitting, budgets).plan
    if plan is None:
        raise _does_not_fit(forecast, placements[-1], budgets, partition)
    plan.budgets = budgets
    return plan


def _does_not_fit(
    forecast: Forecast, placement: Placement, budgets: Sequence[int], partition: Partition
) -> DoesNotFit:
    needs = forecast.peaks(placement)
    tightest = max(range(partition.ranks), key=lambda rank: needs[rank] / max(1, budgets[rank]))
    where = f"each of {partition.ranks} ranks" if partition.even else f"rank {tightest}"
    sizes = (
        f"needs {size_text(needs[tightest])} on {where} at stage {placement.stage}, and "
        f"{size_text(needs[tightest] * forecast.margin)} with room for activations, but the budget "
        f"is {size_text(budgets[tightest])}"
    )
    if not forecast.plan(placement).trainable:
        return DoesNotFit(f"Running it {sizes}. Raise the budget, add machines, or set offload.")
    return DoesNotFit(
        f"Training {sizes}. Add machines, train fewer parameters, or set lean_state, offload, "
        "shares or master_dtype='model'."
    )
