"""The fastest set-up that fits."""

import math
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Self

from sharded_lm.compat.vocabulary import table_shape
from sharded_lm.planning.figures import Figures
from sharded_lm.planning.pace import GIGABIT, USUAL_MAC
from sharded_lm.planning.set_up import Choice, SetUp
from sharded_lm.rows.sizes import PAD
from sharded_optim.integration import (
    Costs,
    Fitted,
    Forecast,
    Placement,
    Plan,
    Speeds,
    costs,
    filled,
    moves_in_each_pass,
    shared_out,
)

# A peak fits if this much more would: the plan's error is below that.
MARGIN = 1.1
# A GPU is no faster on more tokens at once, and a smaller tile than the least would slow it.
_USUAL_TILE, _LEAST_TILE = 2048, 256
# More to a row would save little, since attention takes all of it at once.
_TILES_A_ROW, _TILES_A_LONG_ROW = 4, 8
# A set-up with more parts, such as tiles, is taken only if it saves more than the plan may be off.
_WORTH_IT = 0.95
# The host's memory for one block's part of a graph. A fold has a graph for each micro-batch.
_GRAPH_BYTES_A_BLOCK = 450_000
# A micro-batch that is this much heavier than the plan's heaviest is still within the margin.
_HEAVIER = 1.05


class Planner(Figures):
    """Chooses among one job's set-ups.

    `budget` has one entry for all ranks, or each rank's. `free` names which of "shares", "offload"
    and "tile_tokens" the planner may set. It may always change the passes and what they compute
    again, since that does not change the result.
    """

    def __init__(
        self,
        args: SimpleNamespace,
        budget: float | Sequence[int] = 0,
        free: Collection[str] = (),
        link_rate: float = GIGABIT,
        speeds: Sequence[Speeds] = (USUAL_MAC,),
    ) -> None:
        super().__init__(args, link_rate, speeds)
        self.budget, self.free = budget, free

    def on(self, machines: Sequence[int]) -> Self:
        """For some of its machines."""
        other = self.changed(ranks=len(machines), shares=None, row_shares=None)
        other.budget = [self.budgets[machine] for machine in machines]
        other._speeds = [self.speeds[machine] for machine in machines]
        return other

    @property
    def budgets(self) -> list[int]:
        """Any machines that are added are like the smallest."""
        given = list(self.budget) if isinstance(self.budget, Sequence) else [int(self.budget)]
        return given + [min(given)] * (self.args.ranks - len(given))

    def spares(self, peaks: Sequence[int]) -> list[int]:
        return [int(budget - peak * MARGIN) for budget, peak in zip(self.budgets, peaks)]

    def stages(self) -> list[int]:
        """Those among which `auto` chooses."""
        exact = self.traces.estimate(self.args, self.given(3)).exact_stages
        return [stage for stage in exact if stage > 1 or not self.args.tile_tokens]

    @property
    def may_share(self) -> bool:
        """Whether the planner may give the ranks unequal shares, and would gain by it."""
        unlike = len(set(self.budgets)) > 1 or len(set(self.layout(self.given(3)).rows)) > 1
        return "shares" in self.free and unlike and self.args.ranks > 1

    def on_disk(self, set_up: SetUp) -> SetUp:
        """With frozen weights on disk, if that is left to us and they are worth it."""
        on_disk = replace(set_up, offload="frozen")
        left_to_us = "offload" in self.free and set_up.offload == "none" and set_up.stage == 3
        return on_disk if left_to_us and self.plan(on_disk).offloads else set_up

    def leanest(self, stage: int = 3) -> SetUp:
        """With all that is left to us set for the least memory."""
        return self._leanest(self.on_disk(SetUp.given(self.args, stage)))

    def can_fit(self) -> bool:
        return _Traced(self, self.leanest()).placed() is not None

    def choose(self, stages: Sequence[int] | None = None) -> Choice | None:
        """The fastest set-up that fits."""
        stages = stages or self.stages()
        best = self._fastest(stages)
        if best and 1 in stages and self._has_idle_proxies(best.set_up):
            return replace(best, set_up=replace(best.set_up, stage=1))
        return best

    def _has_idle_proxies(self, set_up: SetUp) -> bool:
        """Stage 1 then holds and computes the same, and gives the host fewer nodes to queue."""
        if not self.traces.outline.headers:
            return False  # The config may not tell that the weights are float16.
        is_plain = self.args.ranks == 1 and set_up.offload == "none" and not set_up.tile_tokens
        return is_plain and not any(bucket.proxied for bucket in self.plan(set_up).buckets)

    def _fastest(self, stages: Sequence[int]) -> Choice | None:
        best = None
        for placed in self._placements(stages):
            for choice in self._choices(placed):
                if not best or choice.seconds < _WORTH_IT * best.seconds:
                    best = choice
                if self._cannot_be_beaten(best):
                    return best
        return best

    def _placements(self, stages: Sequence[int]) -> Iterator[SetUp]:
        """Those that move least come first. One that would hold no less is left out."""
        given = [SetUp.given(self.args, stage) for stage in stages]
        # Stage 3 never sends less than stage 2, and stage 2 updates faster than stage 1.
        found = sorted(given, key=lambda s: (s.stage == 3, self.costs(s).bytes_sent, -s.stage))
        found += {self.on_disk(found[-1])} - {found[-1]}
        least = math.inf
        for set_up in found:
            held = self.costs(set_up).held
            if (
                held.resting + held.gradients < _WORTH_IT * least
                or set_up.offload != self.args.offload
            ):
                least = held.resting + held.gradients
                yield set_up

    def _choices(self, placed: SetUp) -> Iterator[Choice]:
        """For one stage and offload, from the roomiest passes to the leanest."""
        latest = None
        for recomputes in (False, True) if not placed.tile_tokens else ():
            tries = (
                replace(placed, micro_batch=n, recomputes=recomputes) for n in self._rows(placed)
            )
            if fits := next(filter(None, (_Traced(self, own).placed() for own in tries)), None):
                latest = (
                    self._recomputing(fits)
                    if recomputes
                    else self._choice(_Traced(self, fits).filled(), fits)
                )
                yield latest
                # Computing blocks again would allow larger passes, which move less.
                if not fits.micro_batch:
                    break
        # Tiles save no compute, but they may spare a pass over the link or the disk.
        if latest and (_hardly_waits(latest) or latest.passes == 1):
            return
        if placed.stage > 1 and (latest or self._may_fit_in_tiles(placed)):
            yield from self._tiled(placed)

    def _may_fit_in_tiles(self, placed: SetUp) -> bool:
        """The state is looked at first, since finding the leanest set-up may take traces."""
        resting = [self.costs(placed, rank, 1).held.resting for rank in range(self.args.ranks)]
        return sum(self.spares(resting)) >= 0 and bool(
            _Traced(self, self._leanest(placed)).placed()
        )

    def _recomputing(self, fits: SetUp) -> Choice:
        """With as many blocks keeping their activations as there is room for."""
        forecast, graded = _Traced(self, fits), self.traces.graded_blocks
        least, most = (self.peaks(replace(fits, recomputes=own)) for own in (True, False))
        both = [self.peak(replace(fits, recomputes=own)).activations for own in (True, False)]
        # Each block that is computed again takes this much off the peak, down to the least.
        saved = max(1, (both[1] - both[0]) / graded)
        spare = min(self.spares(most)) / MARGIN
        kept = max(0.0, min(graded - 1, graded + spare / saved))
        peaks = [
            max(low, int(high - (graded - int(kept)) * saved)) for low, high in zip(least, most)
        ]
        extra = [peak - low for peak, low in zip(peaks, least)] if kept >= 1 else [0] * len(least)
        choice = self._choice(
            forecast.filled(extra), fits, kept * self.load(fits), int(kept * saved)
        )
        if _hardly_waits(choice) or kept < 1:
            return choice
        # The same memory may be worth more as weights that need not move.
        return min(choice, self._choice(forecast.filled(), fits), key=lambda own: own.seconds)

    def _tiled(self, placed: SetUp) -> Iterator[Choice]:
        """The largest tiles that fit, with the longest folds that do."""
        for tile in self._tiles(placed) or filter(None, [placed.tile_tokens]):
            for rows in self._rows(placed):
                own = replace(placed, tile_tokens=tile, micro_batch=rows, recomputes=False)
                for fold in _folds(self.micro_batches(own)):
                    if fits := _Traced(self, replace(own, fold=fold)).placed():
                        fitted = _Traced(self, fits).filled()
                        # With every unit kept, the run would not fold.
                        if moves_in_each_pass(fitted.plan) or self.fold(fits) == 1:
                            yield self._choice(fitted, fits)
                            return

    def _leanest(self, placed: SetUp) -> SetUp:
        tile = min(self._tiles(placed), default=placed.tile_tokens)
        tiled = replace(placed, tile_tokens=tile, recomputes=not tile)
        # More micro-batches hold fewer activations, but then a float32 sum of the gradients.
        tries = [replace(tiled, micro_batch=1)]
        if (
            self.plan(placed).placeholders
            and placed.offload != "all"
            and self.micro_batches(tries[0]) > 1
        ):
            tries.append(replace(tiled, fold=self.micro_batches(tiled)))
        return tries[0] if len(tries) == 1 else min(tries, key=lambda own: self.peak(own).total)

    def _rows(self, placed: SetUp) -> Iterator[int | None]:
        """The batch's own, half of that, and so on down to one."""
        yield None
        rows = max(self.layout(placed).rows)
        while rows > 1:
            yield (rows := math.ceil(rows / 2))

    def _tiles(self, placed: SetUp) -> list[int]:
        """The sizes that are left to us and worth trying, largest first."""
        if "tile_tokens" not in self.free or placed.tile_tokens or placed.stage < 2:
            return []
        row = PAD * math.ceil((self.longest - 1) / PAD)
        whole_rows = min(max(self.layout(placed).rows) * row, max(row, _USUAL_TILE))
        part_of_a_row = max(min(row // _TILES_A_ROW, 2 * _USUAL_TILE), row // _TILES_A_LONG_ROW)
        return list(dict.fromkeys([whole_rows, row, min(row, max(_LEAST_TILE, part_of_a_row))]))

    def _cannot_be_beaten(self, choice: Choice) -> bool:
        """Another placement could free memory for activations, but would move more."""
        plain = (
            self.times(replace(choice.set_up, recomputes=False))
            if choice.set_up.recomputes
            else choice.times
        )
        return (
            not choice.set_up.tile_tokens
            and plain.compute + plain.host >= _WORTH_IT * choice.seconds
        )

    def _choice(
        self, fitted: Fitted, set_up: SetUp, kept_load: float = 0, kept_bytes: int = 0
    ) -> Choice:
        still = self.with_all_kept()
        if not moves_in_each_pass(fitted.plan) and still.layout(set_up) != self.layout(set_up):
            before, after = (own.peaks(set_up, all_kept=True) for own in (self, still))
            peaks = [peak - old + new for peak, old, new in zip(fitted.peaks, before, after)]
            return still._choice(replace(fitted, peaks=peaks), set_up, kept_load, kept_bytes)
        plan, ranks, layout = fitted.plan, range(self.args.ranks), self.layout(set_up)
        passes = self.usual_passes(set_up)
        by_rank = [costs(plan, round(passes), rank=rank) for rank in ranks]
        loads = [self.load(set_up, rank) for rank in ranks]
        most_loads = [_HEAVIER * load for load in loads]
        if not set_up.recomputes:
            kept_load, kept_bytes = math.inf, self.peak(set_up).activations
            # As if all that a pass adds to the state grew with its load.
            rooms = zip(
                self.budgets, fitted.peaks, (own.held.resting for own in by_rank), most_loads
            )
            most_loads = [
                load * (b / MARGIN - rest) / max(1, p - rest) for b, p, rest, load in rooms
            ]
        lower_blocks, lower_bytes, skipped = self._lower_blocks(set_up)
        return Choice(
            replace(set_up, fold=self.fold(set_up)),
            self.budgets,
            fitted.peaks,
            self.times(set_up, plan, kept_load, skipped),
            longest=layout.longest,
            rows=list(layout.rows),
            row_shares=list(layout.shares),
            passes=round(passes),
            may_split=layout.may_split,
            loads=loads,
            most_loads=most_loads,
            may_shrink=not plan.placeholders
            or self.most_passes(set_up) > 1
            or set_up.offload == "all",
            kept_load=kept_load,
            kept_bytes=kept_bytes,
            graded_blocks=self.traces.graded_blocks,
            lower_blocks=lower_blocks,
            lower_bytes=lower_bytes,
            kept=[bucket.label for bucket in plan.buckets if bucket.kept],
            kept_units=by_rank[0].kept_units,
            bytes_sent=max(own.bytes_sent for own in by_rank),
            bytes_read=max(own.disk.read for own in by_rank),
            bytes_written=max(own.disk.written for own in by_rank),
        )

    def _lower_blocks(self, set_up: SetUp) -> tuple[int, int, float]:
        """Those whose output is worth keeping, its bytes, and the share of forward that it spares.

        With several ranks a row would seldom come back to the one that has its output.
        """
        load, model = self.workload, self.traces.model
        if self.args.ranks > 1 or load.drawn <= load.training or not self.traces.skippable_blocks:
            return 0, 0, 0.0
        blocks, speeds, (_, width) = (
            self.traces.skippable_blocks,
            self.speeds[0],
            table_shape(model) or (0, 0),
        )
        itemsize = min(b.compute_dtype.size for b in self.plan(set_up).buckets if b.dtype.size > 1)
        row_bytes = load.tokens_a_row * width * itemsize
        nbytes = int(row_bytes * (load.training + load.validation))
        skipped = blocks / len(model.layers) * (1 - load.training / load.drawn)
        usual, quicker = (
            self.times(replace(set_up, recomputes=False), skipped=s) for s in (0, skipped)
        )
        moving = (
            row_bytes
            * self.args.batch_size
            * self.args.grad_accumulation_steps
            / min(speeds.read, speeds.write)
        )
        folder = Path(self.args.offload_dir or tempfile.gettempdir()).expanduser()
        free = shutil.disk_usage(
            next(filter(Path.exists, [folder, *folder.absolute().parents]))
        ).free
        # The run's saves may need the same disk.
        if not width or nbytes > free / 2 or quicker.total + moving > _WORTH_IT * usual.total:
            return 0, 0, 0.0
        return blocks, nbytes, skipped


def _hardly_waits(choice: Choice) -> bool:
    return choice.waiting <= 1 - _WORTH_IT


def _folds(micro_batches: int) -> list[int]:
    """Largest first: for each number of passes, the smallest fold that makes so few."""
    sizes = (math.ceil(micro_batches / passes) for passes in range(1, micro_batches + 1))
    return list(dict.fromkeys(sizes))


class _Traced(Forecast):
    """The planner's figures for one set-up, as the core's chooser asks for them."""

    margin = MARGIN

    def __init__(self, planner: Planner, set_up: SetUp) -> None:
        self._planner, self._set_up = planner, set_up
        self._placement = Placement(set_up.stage, set_up.offload, set_up.shares)

    def placed(self) -> SetUp | None:
        """The set-up, with other shares if it needs them. None if it does not fit."""
        planner, ranks = self._planner, range(self._planner.args.ranks)
        spares = planner.spares([planner.least_peak(self._set_up, rank) for rank in ranks])
        if (sum(spares) if planner.may_share else min(spares)) < 0:
            return None
        found = shared_out(self, self._placement, self._budgets(), self._planner.may_share)
        return self._with(found) if found else None

    def filled(self, extra: Sequence[int] = ()) -> Fitted:
        """With units kept in the room that `extra` more bytes on each rank would leave."""
        return filled(self, self._placement, self._budgets(), extra)

    def plan(self, placement: Placement) -> Plan:
        return self._planner.plan(self._with(placement)).copy()

    def costs(self, placement: Placement, rank: int) -> Costs:
        return self._planner.costs(self._with(placement), rank)

    def peaks(self, placement: Placement) -> list[int]:
        return self._planner.peaks(self._with(placement))

    def peaks_with_all_kept(self, placement: Placement) -> list[int]:
        return self._planner.peaks(self._with(placement), all_kept=True)

    def _budgets(self) -> list[int]:
        """Less the graphs of a fold, which the host holds in the same memory."""
        planner = self._planner
        graphs = (planner.fold(self._set_up) - 1) * len(planner.traces.model.layers)
        return [budget - graphs * _GRAPH_BYTES_A_BLOCK for budget in planner.budgets]

    def _with(self, placement: Placement) -> SetUp:
        return replace(self._set_up, shares=tuple(placement.shares) if placement.shares else None)
