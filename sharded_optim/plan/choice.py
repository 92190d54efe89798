"""Choosing a set-up that fits: the one chooser, for Python's `stage="auto"` and for the commands.

They differ only in what they know. A trainer's planner has the batch, and so a `Forecast` of the
whole peak. When an optimizer is wrapped in Python there is no batch, so the margin is wider.
"""

import abc
import math
from collections.abc import Iterable, Sequence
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
class SetUp:
    stage: int
    offload: str
    shares: Sequence[float] | None


@dataclass(frozen=True)
class Fitted:
    """A set-up that fits, its plan with as many units kept as there is room for, and its peaks."""

    set_up: SetUp
    plan: Plan
    peaks: list[int]


class Forecast(abc.ABC):
    """What each set-up of one job would take."""

    # A peak fits if this many times as much would.
    margin: float

    @abc.abstractmethod
    def plan(self, set_up: SetUp) -> Plan:
        """A new one, with no unit kept for speed."""

    @abc.abstractmethod
    def costs(self, set_up: SetUp, rank: int) -> Costs: ...

    @abc.abstractmethod
    def peaks(self, set_up: SetUp) -> list[int]:
        """By rank."""

    def least_activations(self) -> int:
        """What every rank is known to hold beside its state, in any of the set-ups."""
        return 0

    def peaks_with_all_kept(self, set_up: SetUp) -> list[int] | None:
        """If they are known. No unit is then in flight, but more work may be queued."""
        return None


def first_that_fits(
    forecast: Forecast, set_ups: Iterable[SetUp], budgets: Sequence[int], may_share: bool = False
) -> Fitted | None:
    """`set_ups` are in the order of preference. With `may_share`, their shares may be changed."""
    for set_up in set_ups:
        if fitted := _shared_out(forecast, set_up, budgets, may_share):
            return fitted
    return None


def _shared_out(
    forecast: Forecast, set_up: SetUp, budgets: Sequence[int], may_share: bool
) -> Fitted | None:
    """With the shares given, or else with shares that follow the room on each rank."""
    limits = [budget / forecast.margin for budget in budgets]
    # Before any peak is worked out, which is slow.
    at_rest = [limit - _least_peak(forecast, set_up, rank) for rank, limit in enumerate(limits)]
    if (sum(at_rest) if may_share else min(at_rest)) < 0:
        return None
    for _ in range(_GUESSES_AT_SHARES):
        peaks = forecast.peaks(set_up)
        spares = [limit - peak for limit, peak in zip(limits, peaks)]
        if min(spares) >= 0:
            return _filled(forecast, set_up, peaks, spares)
        rooms = [spare + forecast.costs(set_up, rank).shards for rank, spare in enumerate(spares)]
        if not may_share or sum(spares) < 0 or min(rooms) <= 0:
            break
        set_up = replace(set_up, shares=[max(1, int(_SLOTS * r / sum(rooms))) for r in rooms])
    return None


def _least_peak(forecast: Forecast, set_up: SetUp, rank: int) -> int:
    held = forecast.costs(set_up, rank).held
    # Below stage 2, MLX may apply one gradient before it has made the next.
    gradients = held.gradients if set_up.stage > 1 else 0
    return held.resting + max(gradients, forecast.least_activations())


def _filled(forecast: Forecast, set_up: SetUp, peaks: list[int], spares: list[float]) -> Fitted:
    plan = forecast.plan(set_up)
    taken = keep_units(plan, spares)
    all_kept = forecast.peaks_with_all_kept(set_up) if any(taken) else None
    if all_kept is None:
        return Fitted(set_up, plan, list(map(add, peaks, taken)))
    if not any(bucket.transient for bucket in plan.buckets) and all(
        kept - peak <= spare for kept, peak, spare in zip(all_kept, peaks, spares)
    ):
        return Fitted(set_up, plan, all_kept)
    # The host waits for no kept unit, and so may queue more work ahead than it does with none.
    weights = keep_units(forecast.plan(set_up), [math.inf] * len(peaks))
    queued = [max(0, kept - size - peak) for kept, size, peak in zip(all_kept, weights, peaks)]
    plan = forecast.plan(set_up)
    taken = keep_units(plan, list(map(sub, spares, queued)))
    if any(taken):
        peaks = [sum(parts) for parts in zip(peaks, taken, queued)]
    return Fitted(set_up, plan, peaks)


class _WithoutBatch(Forecast):
    """Knows the state alone, and leaves a third of the budget for activations."""

    margin = 3 / 2

    def __init__(
        self, params: list[Param], optimizer: Optimizer, partition: Partition, options: Options
    ) -> None:
        self._params, self._optimizer = params, optimizer
        self._partition, self._options = partition, options
        self._costs: dict[int, list[Costs]] = {}

    def plan(self, set_up: SetUp) -> Plan:
        return make_plan(
            self._params, self._optimizer, set_up.stage, self._partition, self._options
        )

    def costs(self, set_up: SetUp, rank: int) -> Costs:
        if set_up.stage not in self._costs:
            plan = self.plan(set_up)
            self._costs[set_up.stage] = [costs(plan, 1, rank=r) for r in self._partition.distinct()]
        return self._costs[set_up.stage][0 if self._partition.even else rank]

    def peaks(self, set_up: SetUp) -> list[int]:
        return [self.costs(set_up, rank).held.total for rank in range(self._partition.ranks)]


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
    set_ups = [SetUp(stage, options["offload"], options["shares"]) for stage in stages]
    plan = None
    if given != "auto" and not options["memory_budget"]:
        # Nothing is left to choose, so refuse only what exceeds a machine before any activations.
        named = forecast.plan(set_ups[0])
        limits = [min(budgets)] if partition.even else budgets
        if all(footprint(named, rank=rank).total <= limit for rank, limit in enumerate(limits)):
            plan = named
    elif fitted := first_that_fits(forecast, set_ups, budgets):
        plan = fitted.plan
    if plan is None:
        raise _does_not_fit(forecast, set_ups[-1], budgets, partition)
    plan.budgets = budgets
    return plan


def _does_not_fit(
    forecast: Forecast, set_up: SetUp, budgets: Sequence[int], partition: Partition
) -> DoesNotFit:
    needs = forecast.peaks(set_up)
    tightest = max(range(partition.ranks), key=lambda rank: needs[rank] / max(1, budgets[rank]))
    where = f"each of {partition.ranks} ranks" if partition.even else f"rank {tightest}"
    sizes = (
        f"needs {size_text(needs[tightest])} on {where} at stage {set_up.stage}, and "
        f"{size_text(needs[tightest] * forecast.margin)} with room for activations, but the budget "
        f"is {size_text(budgets[tightest])}"
    )
    if not forecast.plan(set_up).trainable:
        return DoesNotFit(f"Running it {sizes}. Raise the budget, add machines, or set offload.")
    return DoesNotFit(
        f"Training {sizes}. Add machines, train fewer parameters, or set lean_state, offload, "
        "shares or master_dtype='model'."
    )
