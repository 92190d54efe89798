"""The memory and the time of each set-up of one job, on some machines.

Memory is that of the heaviest pass that the run will take. Time is that of one usual pass, scaled
by arithmetic to the real layout of some usual updates.
"""

import copy
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Self

from sharded_lm.compat.recurrence import has_delta_rule
from sharded_lm.compat.reuse import varied
from sharded_lm.objectives.choose import objective_of
from sharded_lm.planning.pace import GIGABIT, USUAL_MAC, shares_by_speed
from sharded_lm.planning.set_up import SetUp
from sharded_lm.planning.traces import Step, Traces
from sharded_lm.planning.workload import Workload
from sharded_lm.rows import sequence
from sharded_lm.rows.layout import Dealt, Layout, Part, rows_by_rank
from sharded_lm.rows.sizes import padded
from sharded_optim.integration import (
    Costs,
    Passes,
    Peak,
    Plan,
    Speeds,
    Times,
    rounded_up,
    update_times,
)
from sharded_optim.testing import rehearse

# A recurrent layer's graph grows with the row, and its time for each token hardly changes.
_LONGEST_TIMED_RECURRENCE = 513
# With this many shapes or fewer, the run compiles its steps.
_FEW_SHAPES = 3
# Passes with equal loads differ in their memory, so only this share of a forecast is certain.
_SURELY = 0.8
# Computed again, a block's last product is not needed.
_RECOMPUTED_SHARE = 0.8


class Figures:
    """`speeds` has one entry for all ranks, or each rank's. Copies share their traces."""

    def __init__(
        self,
        args: SimpleNamespace,
        link_rate: float = GIGABIT,
        speeds: Sequence[Speeds] = (USUAL_MAC,),
    ) -> None:
        self.args, self.link_rate, self._speeds = args, link_rate, speeds
        self.traces = Traces(args)
        with rehearse(args.ranks):
            self.workload = Workload.of(args, self.traces.outline)
        # For each way of computing a pass: the least bytes that a unit of load has taken.
        self._rates: dict[tuple[bool, int | None], float] = {}
        self._keeps_all = False
        self._dealt: dict[tuple[Workload, str, bool], list[Dealt]] = {}

    def changed(self, **options: object) -> Self:
        """For other `ranks`, `shares` or `row_shares`, or another way to hold the state."""
        other = copy.copy(self)
        other.args = varied(self.args, **options)
        return other

    def with_all_kept(self) -> Self:
        """Where nothing moves, the run splits an update further if that spares padding."""
        other = copy.copy(self)
        other._keeps_all = True
        return other

    def for_rows_of(self, tokens: int) -> Self:
        other = self.changed(max_seq_length=tokens)
        other.workload, other._rates = Workload.of_length(self.args, tokens), {}
        return other

    @property
    def speeds(self) -> list[Speeds]:
        """Any machines that are added are like the slowest."""
        slowest = min(self._speeds, key=lambda speeds: speeds.tflops)
        return [*self._speeds, *[slowest] * (self.args.ranks - len(self._speeds))]

    @property
    def longest(self) -> int:
        """The padded tokens of the longest row."""
        return padded(self.workload.longest, self.args.max_seq_length)

    def given(self, stage: int) -> SetUp:
        """The user's options alone. With tiles, a run that has no plan folds all that it can."""
        set_up = SetUp.given(self.args, stage)
        return replace(set_up, fold=self.micro_batches(set_up)) if set_up.tile_tokens else set_up

    def plan(self, set_up: SetUp) -> Plan:
        """It is shared, so copy it before you change it."""
        return self.traces.estimate(self.args, set_up).plan

    def layout(self, set_up: SetUp) -> Layout:
        args, plan = self.args, self.plan(set_up)
        by_speed = shares_by_speed([own.tflops for own in self.speeds])
        shares = args.row_shares or by_speed
        rows = rows_by_rank(args.batch_size, shares, set_up.micro_batch)
        moves = self.costs(set_up, passes=1).moves_in_each_pass and not self._keeps_all
        is_still = not (plan.placeholders or moves)
        prices, limit = self.traces.prices, args.max_seq_length
        return Layout(prices, limit, shares, rows, self.longest - 1, may_split=is_still)

    def dealt(self, set_up: SetUp, heavy: bool = False) -> list[Dealt]:
        layout = self.layout(set_up)
        if (key := (self.workload, repr(layout), heavy)) not in self._dealt:
            updates = self.workload.heavy if heavy else self.workload.usual
            self._dealt[key] = list(map(layout.deal, updates))
        return self._dealt[key]

    def micro_batches(self, set_up: SetUp) -> int:
        """The most that an update has, on each rank."""
        if set_up.stage == 0:
            return int(self.args.grad_accumulation_steps)
        return max(map(len, self.dealt(set_up, heavy=True)))

    def fold(self, set_up: SetUp) -> int:
        """The micro-batches that go through a unit together, as a run would decide."""
        folds = set_up.tile_tokens and self.traces.may_fold and set_up.fold > 1
        moves = self.costs(set_up, passes=1).moves_in_each_pass
        return min(set_up.fold, self.micro_batches(set_up)) if folds and moves else 1

    def most_passes(self, set_up: SetUp) -> int:
        return math.ceil(self.micro_batches(set_up) / self.fold(set_up))

    def usual_passes(self, set_up: SetUp) -> float:
        fold = self.fold(set_up)
        return statistics.mean(math.ceil(len(dealt) / fold) for dealt in self.dealt(set_up))

    def costs(self, set_up: SetUp, rank: int = 0, passes: int | None = None) -> Costs:
        passes = passes or self.most_passes(set_up)
        return self.traces.costs(self.plan(set_up), passes, set_up.stage > 0, rank)

    def heaviest(self, set_up: SetUp, rank: int = 0) -> Part:
        """As speeds change, a rank may get what another with as many rows has here."""
        layout, prices = self.layout(set_up), self.traces.prices
        by_rank = [parts for dealt in self.dealt(set_up, heavy=True) for parts in dealt]
        found = [
            part
            for parts in by_rank
            for rows, part in zip(layout.rows, parts)
            if rows <= layout.rows[rank] or len(part.bundles) == 1
        ]
        return max(found, key=lambda part: part.size.places + prices.work(part.size))

    def peak(self, set_up: SetUp, rank: int = 0, all_kept: bool = False) -> Peak:
        if set_up.stage:
            bundles = self.heaviest(set_up, rank).bundles
        else:  # mlx-lm pads every row of a batch to the longest.
            longest = (sequence.Sequence.after([0] * self.workload.longest, 0),)
            bundles = [longest] * math.ceil(self.args.batch_size / self.args.ranks)
        compiled = not set_up.stage or self._compiles(set_up)
        step = Step(
            bundles, self.fold(set_up), self.most_passes(set_up), compiled, all_kept=all_kept
        )
        traced, copies = self.traces.trace(self.args, set_up, step, rank)
        if set_up.stage > 1 and copies == 1 and not all_kept:
            beside = traced.peaks.traced.total - self.costs(set_up, rank).held.total
            way, rate = (set_up.recomputes, set_up.tile_tokens), beside / self.load(set_up, rank)
            self._rates[way] = min(rate, self._rates.get(way, math.inf))
        return traced.peaks.with_more(self.fold(set_up) - copies)

    def least_peak(self, set_up: SetUp, rank: int) -> int:
        """With no trace, by arithmetic from earlier ones. The true peak is hardly lower."""
        # Tiles take much the same whatever the load.
        rate = 0 if set_up.tile_tokens else max(0, self._rates.get((set_up.recomputes, None), 0))
        return int(self.costs(set_up, rank).held.resting + _SURELY * rate * self.load(set_up, rank))

    def load(self, set_up: SetUp, rank: int = 0) -> int:
        return self.traces.prices.load(self.heaviest(set_up, rank).size)

    def peaks(self, set_up: SetUp, all_kept: bool = False) -> list[int]:
        return [self.peak(set_up, rank, all_kept).total for rank in range(self.args.ranks)]

    def times(
        self, set_up: SetUp, plan: Plan | None = None, kept_load: float = 0, skipped: float = 0
    ) -> Times:
        """Of the slowest rank. `plan` has the units that are kept, and `kept_load` is a choice's.

        Of the blocks' forward passes, the share `skipped` is not made.
        """
        plan, again = plan or self.plan(set_up), 0.0
        if set_up.recomputes:
            graded = self.traces.graded_blocks / len(self.traces.model.layers)
            again = _RECOMPUTED_SHARE * graded * self._recomputed_share(set_up, kept_load)
        prices, dealt, speeds = self.traces.prices, self.dealt(set_up), self.speeds
        usual = self._usual_part(set_up)
        fold = min(self.fold(set_up), max(map(len, dealt)))
        step = Step(
            usual.bundles, fold, self.most_passes(set_up), self._compiles(set_up), for_memory=False
        )
        (_, work, _), copies = self.traces.trace(
            self.args, replace(set_up, shares=None, recomputes=False), step, rank=0
        )
        # At each micro-batch the ranks wait for the slowest, so all take as long as that one.
        each = [
            max(prices.work(part.size) / own.tflops for part, own in zip(parts, speeds))
            for update in dealt
            for parts in update
        ]
        found = []
        for rank, own in enumerate(speeds):
            if rank == 0 or not plan.partition.even or own != speeds[0]:
                repeats = sum(each) * own.tflops / prices.work(usual.size) / len(dealt) / copies
                graphs = len(each) / len(dealt) / copies
                passes = Passes(
                    self.usual_passes(set_up), repeats, graphs, step.compiled, skipped, again
                )
                found.append(update_times(plan, work, passes, own, self.link_rate, rank))
        return max(found, key=lambda times: times.total)

    def _usual_part(self, set_up: SetUp) -> Part:
        """Half of all the work is in lighter ones."""
        work = self.traces.prices.work
        parts = [part for dealt in self.dealt(set_up) for parts in dealt for part in parts]
        parts.sort(key=lambda part: work(part.size))
        left = sum(work(part.size) for part in parts) / 2
        usual = next(part for part in parts if (left := left - work(part.size)) < 0)
        if not has_delta_rule(self.traces.model):
            return usual
        short = [tuple(s.first(_LONGEST_TIMED_RECURRENCE) for s in b) for b in usual.bundles]
        return self.layout(set_up).part_of(short)

    def _recomputed_share(self, set_up: SetUp, kept_load: float) -> float:
        """Of the work in the blocks that backward reaches."""
        prices, graded = self.traces.prices, self.traces.graded_blocks
        passes = [parts for dealt in self.dealt(set_up) for parts in dealt]
        loads = [max(prices.load(part.size) for part in parts) for parts in passes]
        shares = [1 - min(graded, kept_load // load) / graded for load in loads]
        return statistics.fmean(shares, loads)

    def _compiles(self, set_up: SetUp) -> bool:
        parts = [
            part for dealt in self.dealt(set_up, heavy=True) for parts in dealt for part in parts
        ]
        shapes = {(p.size.rows, p.size.length, rounded_up(p.size.distinct)) for p in parts}
        is_padded = any(self.traces.prices.is_worth_a_shape(part.size) for part in parts)
        may = (
            self.fold(set_up) == 1
            and set_up.offload == "none"
            and not objective_of(self.args).compares
        )
        recur = len(shapes) <= _FEW_SHAPES or (not is_padded and self.most_passes(set_up) == 1)
        return may and recur and not (set_up.tile_tokens and is_padded)
