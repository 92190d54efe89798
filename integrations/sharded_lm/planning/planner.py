"""The fastest set-up that fits."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

from sharded_lm.compat.reuse import varied
from sharded_lm.planning.micro_batches import PAD
from sharded_lm.planning.pace import GIGABIT, USUAL_MAC
from sharded_lm.planning.traces import Traces
from sharded_optim.integration import (
    Costs,
    Forecast,
    Passes,
    Plan,
    SetUp,
    Speeds,
    Times,
    costs,
    first_that_fits,
    moves_in_each_pass,
    update_times,
)

# A peak fits if this much more would: the plan's error is below that.
MARGIN = 1.1
# A GPU is no faster on more tokens at once, and a smaller tile than the least would slow it.
_USUAL_TILE, _LEAST_TILE = 2048, 256
# More to a row would save little, since attention takes all of it at once.
_TILES_A_ROW, _TILES_A_LONG_ROW = 4, 8
# A set-up with more parts, such as tiles, is taken only if it saves more than the plan may be off.
_WORTH_IT = 0.95
# Rows this much shorter than the longest are traced again for their time.
_SHORTER = 0.95


@dataclass(frozen=True)
class Choice:
    """A set-up that fits, and what one update of it costs."""

    stage: int
    offload: str
    shares: list[float] | None
    peaks: list[int]  # By rank.
    times: Times  # Of the slowest rank.
    # By the rank that moves most.
    bytes_sent: int
    bytes_read: int = 0
    bytes_written: int = 0
    tile_tokens: int | None = None
    # The most rows in a micro-batch, if they are fewer than the batch would give a rank.
    micro_batch: int | None = None
    grad_checkpoint: bool = False
    fold: int = 1
    kept_units: int = 0
    # The labels of their buckets, for the optimizer to keep just those.
    kept: list[str] = field(default_factory=list)
    # By rank: the bytes that it was fitted into.
    budgets: list[int] = field(default_factory=list)

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks)

    @property
    def seconds(self) -> float:
        return self.times.total

    def set_in(self, args: SimpleNamespace) -> SimpleNamespace:
        how = {"offload": self.offload, "shares": self.shares, "tile_tokens": self.tile_tokens}
        passes = {"micro_batch": self.micro_batch, "grad_checkpoint": self.grad_checkpoint}
        return varied(args, **how, **passes, fold=self.fold)


class Planner(Traces):
    """Chooses among one job's set-ups, for some machines.

    `budget` and `speeds` have one entry for all ranks, or each rank's. `free` names which of
    "shares", "offload" and "tile_tokens" the planner may set. It may always take smaller
    micro-batches, or compute the blocks again, since neither changes the result.
    """

    def __init__(
        self,
        args: SimpleNamespace,
        budget: float | Sequence[int],
        free: Collection[str] = (),
        link_rate: float = GIGABIT,
        speeds: Sequence[Speeds] = (USUAL_MAC,),
    ) -> None:
        super().__init__(args)
        self.budget, self.free = budget, free
        self.link_rate, self._speeds = link_rate, speeds

    def on(self, machines: Sequence[int], args: SimpleNamespace) -> "Planner":
        """For some of the machines that `args` has. It shares this one's traces."""
        other = copy.copy(self)
        other.budget = [self.budgets(args)[machine] for machine in machines]
        other._speeds = [self.speeds(args)[machine] for machine in machines]
        return other

    def budgets(self, args: SimpleNamespace) -> list[int]:
        """Any machines that are added are like the smallest."""
        given = list(self.budget) if isinstance(self.budget, Sequence) else [int(self.budget)]
        return given + [min(given)] * (args.ranks - len(given))

    def speeds(self, args: SimpleNamespace) -> list[Speeds]:
        """Any machines that are added are like the slowest."""
        slowest = min(self._speeds, key=lambda speeds: speeds.tflops)
        return [*self._speeds, *[slowest] * (args.ranks - len(self._speeds))]

    def spares(self, args: SimpleNamespace, peaks: Sequence[int]) -> list[int]:
        return [int(budget - peak * MARGIN) for budget, peak in zip(self.budgets(args), peaks)]

    def stages(self, args: SimpleNamespace) -> list[int]:
        """Those among which `auto` chooses."""
        exact = self.estimate(args, 3).exact_stages
        return [stage for stage in exact if stage > 1 or not args.tile_tokens]

    def leanest(self, args: SimpleNamespace) -> SimpleNamespace:
        """`args`, with all that is left to us set for the least memory at stage 3."""
        args = varied(self.on_disk(args), fold=1, grad_checkpoint=True)
        # More micro-batches hold fewer activations, but then a float32 sum of the gradients.
        tries = [varied(args, micro_batch=1)]
        if args.fine_tune_type == "full" and self.micro_batches(tries[0]) > 1:
            tries.append(varied(args, fold=self.micro_batches(args)))
        tries = [
            varied(own, tile_tokens=min(self._tiles(own), default=own.tile_tokens)) for own in tries
        ]
        return tries[0] if len(tries) == 1 else min(tries, key=lambda own: self.peak(own, 3).total)

    def may_share(self, args: SimpleNamespace) -> bool:
        """Whether the planner may give the ranks unequal shares, and would gain by it."""
        unlike = len(set(self.budgets(args))) > 1 or args.row_shares
        return bool("shares" in self.free and unlike and args.ranks > 1)

    def choose(self, args: SimpleNamespace, stages: Sequence[int]) -> Choice | None:
        """The fastest set-up that fits."""
        best = self._in_folds(args, stages) or self._in_leaner_passes(args, stages)
        # Tiles save no compute, except that they may spare a pass over the link or the disk.
        if best and _hardly_waits(best):
            return best
        stages = [stage for stage in stages if stage > 1]
        for tile in self._tiles(args) if stages else ():
            own = varied(args, tile_tokens=tile)
            tiled = self._in_folds(own, stages) if best or self._may_fit(own, stages) else None
            if not (best or tiled):
                tiled = self._in_smaller_passes(own, stages)
            if tiled and (not best or tiled.seconds < _WORTH_IT * best.seconds):
                best = tiled
            if tiled and (tiled.fold == self.micro_batches(args) or _hardly_waits(tiled)):
                break  # Smaller tiles would only make room for more units to be kept.
        return best

    def times(self, args: SimpleNamespace, plan: Plan) -> Times:
        """Of the slowest rank, on rows of the usual length. `plan` has the units that are kept."""
        usual = self.rows.usual(args.max_seq_length)
        if usual and not hasattr(args, "tokens") and usual < _SHORTER * self.shape(args)[1]:
            args = varied(args, tokens=usual, shares=None)
        found = []
        for rank, speeds in enumerate(self.speeds(args)):
            (_, work), traced = self.trace(args, plan.stage, rank=rank)
            compiled = traced == 1 and args.offload == "none"
            repeats = self.micro_batches(args) / traced
            passes = Passes(self.passes(args, plan.stage), repeats, traced, compiled)
            if rank == 0 or not plan.partition.even or args.row_shares or speeds != self._speeds[0]:
                found.append(update_times(plan, work, passes, speeds, self.link_rate, rank))
        return max(found, key=lambda times: times.total)

    def on_disk(self, args: SimpleNamespace) -> SimpleNamespace:
        """`args`, with frozen weights on disk if that is left to us and they are worth it."""
        on_disk = varied(args, offload="frozen")
        left_to_us = "offload" in self.free and args.offload == "none"
        return on_disk if left_to_us and self.plan(on_disk, 3).offloads else args

    def _tiles(self, args: SimpleNamespace) -> list[int]:
        """The sizes that are left to us and worth trying, largest first."""
        if "tile_tokens" not in self.free or args.tile_tokens:
            return []
        rows, row = max(self.shape(args, rank) for rank in range(args.ranks))
        row = PAD * math.ceil((row - 1) / PAD)
        whole_rows = min(rows * row, max(row, _USUAL_TILE))
        part_of_a_row = max(min(row // _TILES_A_ROW, 2 * _USUAL_TILE), row // _TILES_A_LONG_ROW)
        part_of_a_row = min(row, max(_LEAST_TILE, part_of_a_row))
        sizes = dict.fromkeys([whole_rows, row, part_of_a_row])
        # One tile for a whole batch, with nothing to fold, is only another way to checkpoint.
        same = args.grad_checkpoint and self.micro_batches(args) == 1
        return [size for size in sizes if size < rows * row or not same]

    def _may_fit(self, args: SimpleNamespace, stages: Sequence[int]) -> bool:
        """A trace or two, where finding that no set-up fits would take several."""
        if self.may_share(args) or 3 not in stages:
            return True
        tries = (varied(self.on_disk(args), fold=fold) for fold in self._leanest_folds(args))
        return any(min(self.spares(own, self.peaks(own, 3))) >= 0 for own in tries)

    def _leanest_folds(self, args: SimpleNamespace) -> list[int]:
        """Those that may take the least memory."""
        if args.fine_tune_type == "full" and (count := self.micro_batches(args)) > 1:
            # One fold for the whole update holds more inputs, but no float32 sum of the gradients.
            return [1, count]
        return [1]

    def _in_leaner_passes(self, args: SimpleNamespace, stages: Sequence[int]) -> Choice | None:
        """Smaller passes cost no arithmetic, and computing the blocks again costs no transfer."""
        smaller = self._in_smaller_passes(args, stages)
        if args.grad_checkpoint or args.tile_tokens or (smaller and _hardly_waits(smaller)):
            return smaller
        again = varied(args, grad_checkpoint=True)
        recomputed = self._in_folds(again, stages) if self._may_fit(again, stages) else None
        choices = [smaller, recomputed or self._in_smaller_passes(again, stages)]
        return min(filter(None, choices), key=lambda choice: choice.seconds, default=None)

    def _in_smaller_passes(self, args: SimpleNamespace, stages: Sequence[int]) -> Choice | None:
        """With half the rows in a micro-batch, or half of those, down to one."""
        rows = max(self.sizes(args).rows)
        if rows == 1 or not self._may_fit(varied(args, micro_batch=1), stages):
            return None
        while rows > 1:
            rows = math.ceil(rows / 2)
            own = varied(args, micro_batch=rows)
            if self._may_fit(own, stages) and (choice := self._in_folds(own, stages)):
                return choice
        return None

    def _in_folds(self, args: SimpleNamespace, stages: Sequence[int]) -> Choice | None:
        """With the longest folds that fit."""
        folds = _folds(self.micro_batches(args)) if args.tile_tokens else [1]
        row = self.shape(args)[1] - 1
        if "tile_tokens" in self.free and (args.tile_tokens or 0) < row:
            # We have had to cut rows, so only the leanest folds are worth a trace.
            folds = [fold for fold in folds if fold in self._leanest_folds(args)]
        for fold in folds:
            if choice := self._least_moving(varied(args, fold=fold), stages):
                return choice
        return None

    def _least_moving(self, args: SimpleNamespace, stages: Sequence[int]) -> Choice | None:
        # Stage 3 never sends less than stage 2, and stage 2 updates faster than stage 1.
        lower = [stage for stage in stages if stage < 3]
        lower.sort(key=lambda stage: (self.costs(args, stage).bytes_sent, -stage))
        forecast = _Traced(self, args)
        choice = self._first_that_fits(forecast, args, lower)
        if choice or 3 not in stages:
            return choice
        choices = [self._first_that_fits(forecast, args, [3])]
        on_disk = self.on_disk(args)
        if on_disk is not args and (not choices[0] or self._disk_may_beat_link(on_disk)):
            choices.append(self._first_that_fits(forecast, on_disk, [3]))
        return min(filter(None, choices), key=lambda choice: choice.seconds, default=None)

    def _disk_may_beat_link(self, on_disk: SimpleNamespace) -> bool:
        """Whether frozen weights are a good part of what would be sent."""
        in_shards = self.costs(varied(on_disk, offload="none"), 3).bytes_sent
        return self.costs(on_disk, 3).bytes_sent < 0.75 * in_shards

    def _first_that_fits(
        self, forecast: Forecast, args: SimpleNamespace, stages: Sequence[int]
    ) -> Choice | None:
        set_ups = [SetUp(stage, args.offload, args.shares) for stage in stages]
        budgets = self.budgets(args)
        fitted = first_that_fits(forecast, set_ups, budgets, self.may_share(args))
        if fitted is None:
            return None
        set_up, plan = fitted.set_up, fitted.plan
        shares = list(set_up.shares) if set_up.shares else None
        args = varied(args, shares=shares)
        if not moves_in_each_pass(plan) and self.fold(args, plan.stage) > 1:
            return None  # The run would not fold, since every unit is kept.
        passes = self.passes(args, plan.stage)
        by_rank = [costs(plan, passes, rank=rank) for rank in plan.partition.distinct()]
        return Choice(
            set_up.stage,
            set_up.offload,
            shares,
            fitted.peaks,
            self.times(args, plan),
            bytes_sent=max(own.bytes_sent for own in by_rank),
            bytes_read=max(own.disk.read for own in by_rank),
            bytes_written=max(own.disk.written for own in by_rank),
            tile_tokens=args.tile_tokens or None,
            micro_batch=getattr(args, "micro_batch", None),
            grad_checkpoint=args.grad_checkpoint,
            fold=self.fold(args, plan.stage),
            kept_units=by_rank[0].kept_units,
            kept=[bucket.label for bucket in plan.buckets if bucket.kept],
            budgets=budgets,
        )


def _hardly_waits(choice: Choice) -> bool:
    """For the link or the disk."""
    return choice.times.compute + choice.times.host >= _WORTH_IT * choice.seconds


def _folds(accumulation: int) -> list[int]:
    """Largest first: for each number of passes, the smallest fold that makes so few."""
    sizes = (math.ceil(accumulation / passes) for passes in range(1, accumulation + 1))
    return list(dict.fromkeys(sizes))


class _Traced(Forecast):
    """The planner's figures for one job, as the core's chooser asks for them."""

    margin = MARGIN

    def __init__(self, planner: Planner, args: SimpleNamespace) -> None:
        self._planner = planner
        self._args = args
        self._activations = 0

    def plan(self, set_up: SetUp) -> Plan:
        return self._planner.plan(self._with(set_up), set_up.stage).copy()

    def costs(self, set_up: SetUp, rank: int) -> Costs:
        return self._planner.costs(self._with(set_up), set_up.stage, rank)

    def least_activations(self) -> int:
        """Half of an earlier set-up's, which may include weights that it had gathered."""
        return self._activations // 2

    def peaks(self, set_up: SetUp) -> list[int]:
        args = self._with(set_up)
        found = [self._planner.peak(args, set_up.stage, rank=rank) for rank in range(args.ranks)]
        self._activations = min(peak.activations for peak in found)
        return [peak.total for peak in found]

    def peaks_with_all_kept(self, set_up: SetUp) -> list[int]:
        return self._planner.peaks(self._with(set_up), set_up.stage, all_kept=True)

    def _with(self, set_up: SetUp) -> SimpleNamespace:
        return varied(self._args, offload=set_up.offload, shares=set_up.shares)
