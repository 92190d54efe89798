"""What each stage would cost, which is cheapest, and which settings would make one fit."""

import contextlib
import gc
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from mlx_lm.tuner import trainer

from sharded_lm.compat.dry_run import compiled_step
from sharded_lm.compat.reuse import varied
from sharded_lm.head.loss import loss_by
from sharded_lm.inputs.options import optimizer_keywords
from sharded_lm.planning.outline import Outline
from sharded_optim.integration import Costs, Estimate, Peak
from sharded_optim.testing import rehearse

# A peak fits if this much more would: the plan's error is below that.
MARGIN = 1.1
_MOST_RANKS = 1024


@dataclass(frozen=True)
class Choice:
    stage: int
    peak_bytes: int
    bytes_sent: int
    kept_units: int = 0
    # What to tell `ShardedOptimizer` for it to keep those units.
    memory_budget: int | None = None


class Planner:
    """It rehearses, so `mx.distributed` must be of no other use to this process meanwhile."""

    def __init__(self, args: SimpleNamespace, budget: int) -> None:
        self.budget, self.outline = budget, Outline(args)
        self.longest_row = self.outline.longest_row(args)
        self._costs: dict[tuple[Any, ...], Costs] = {}
        self._peaks: dict[str, Peak] = {}
        self._built: tuple[str, dict[str, Any]] | None = None

    def batch(self, args: SimpleNamespace) -> Any:
        """One rank's largest micro-batch, padded as the trainer pads it."""
        tokens = min(self.longest_row or args.max_seq_length, args.max_seq_length)
        rows = [([0] * tokens, 0)] * (args.batch_size // args.ranks)
        return next(trainer.iterate_batches(rows, len(rows), args.max_seq_length))

    def estimate(self, args: SimpleNamespace, stage: int) -> Estimate:
        built, options = self._build(args), optimizer_keywords(varied(args, zero_stage=stage))
        steps = args.grad_accumulation_steps
        return Estimate(built["model"], built["optimizer"], args.ranks, options, steps)

    def costs(self, args: SimpleNamespace, stage: int) -> Costs:
        key = (args.ranks, args.master_dtype, args.lean_state, args.grad_accumulation_steps, stage)
        if key not in self._costs:
            self._costs[key] = self.estimate(args, stage).costs()
        return self._costs[key]

    def peak(self, args: SimpleNamespace, stage: int, skip_blocks: bool = True) -> Peak:
        key = json.dumps([vars(args), stage, skip_blocks], sort_keys=True)
        if key not in self._peaks:
            # The proof that a head can run in chunks needs values, so the plan assumes it.
            ours = {"loss": partial(loss_by, lambda _: "")} if stage else {}
            estimate, step = (
                self.estimate(args, stage),
                partial(compiled_step, self._build(args) | ours),
            )
            self._built = None  # Tracing uses the model up.
            with _collector_paused():
                self._peaks[key] = estimate.peak(step, self.batch(args), skip_blocks)
        return self._peaks[key]

    def fits(self, peak: int) -> bool:
        return peak * MARGIN <= self.budget

    def stages(self, args: SimpleNamespace) -> list[int]:
        """Those among which `auto` chooses."""
        return self.estimate(args, 3).exact_stages

    def choose(self, args: SimpleNamespace, stages: Sequence[int]) -> Choice | None:
        """Of the `stages` that fit, the one that sends least. Stage 3 keeps what it can."""
        for stage in sorted(stages, key=lambda stage: self.costs(args, stage).bytes_sent):
            costs = self.costs(args, stage)
            if self.fits(costs.held.resting) and self.fits(peak := self.peak(args, stage).total):
                if stage < 3:
                    return Choice(stage, peak, costs.bytes_sent)
                estimate = self.estimate(args, stage)
                kept, budget = estimate.keep(int(self.budget - peak * MARGIN))
                costs = estimate.costs()
                return Choice(stage, peak + kept, costs.bytes_sent, costs.kept_units, budget)
        return None

    def advise(self, args: SimpleNamespace) -> tuple[SimpleNamespace, Choice] | None:
        """The options nearest to `args` under which a stage fits."""
        stages = self.stages(args)
        if choice := self.choose(args, stages):
            return args, choice
        # Lean state comes first, because it loses less than having no masters does.
        coarser: list[dict[str, Any]] = [{"lean_state": True}, {"master_dtype": "model"}]
        for change in [{}, *([] if args.lean_state or args.master_dtype == "model" else coarser)]:
            ladder = list(_leaner(varied(args, **change)))
            if self.choose(ladder[-1], [3]):
                return next((rung, c) for rung in ladder if (c := self.choose(rung, stages)))
        return self._more_ranks(args, stages)

    def _more_ranks(
        self, args: SimpleNamespace, stages: list[int]
    ) -> tuple[SimpleNamespace, Choice] | None:
        rows = args.batch_size * args.grad_accumulation_steps
        ranks, room = args.ranks, self.budget / MARGIN

        def shards(options: SimpleNamespace) -> int:
            held = self.costs(options, 3).held
            return held.total - held.gathered

        while ranks <= _MOST_RANKS:
            lean = varied(args, ranks=ranks, batch_size=ranks, grad_checkpoint=True)
            lean.grad_accumulation_steps = max(1, round(rows / ranks))
            if choice := self.choose(lean, stages):
                return lean, choice
            # The shards fall as 1/ranks, and the rest of the peak stays.
            rest = self.peak(lean, 3).total - shards(lean)
            if rest >= room:
                break
            ranks = max(ranks + 1, math.ceil(shards(lean) * ranks / (room - rest)))
        return None

    def _build(self, args: SimpleNamespace) -> dict[str, Any]:
        key = json.dumps(vars(args), sort_keys=True)
        if self._built is None or self._built[0] != key:
            with rehearse(args.ranks):
                self._built = key, self.outline.build(args)
        return self._built[1]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many small objects, which the collector would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _leaner(args: SimpleNamespace) -> Iterator[SimpleNamespace]:
    """`args`, then with checkpointing, then with ever smaller micro-batches for one update."""
    yield args
    micro = args.batch_size // args.ranks
    for parts in (parts for parts in range(1, micro + 1) if micro % parts == 0):
        accumulation = args.grad_accumulation_steps * parts
        changes = {"batch_size": args.batch_size // parts, "grad_accumulation_steps": accumulation}
        yield varied(args, grad_checkpoint=True, **changes)
