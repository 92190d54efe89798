"""What a set-up would cost each rank, and the fastest that fits."""

import contextlib
import gc
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from mlx_lm.tuner import trainer

from sharded_lm.compat.dry_run import compiled_step
from sharded_lm.compat.reuse import varied
from sharded_lm.head.loss import loss
from sharded_lm.inputs.checks import rows_by_rank
from sharded_lm.inputs.options import optimizer_keywords
from sharded_lm.planning.outline import Outline
from sharded_optim.integration import (
    Costs,
    Estimate,
    Forecast,
    Peak,
    Plan,
    SetUp,
    costs,
    first_that_fits,
    proofs_assumed,
)
from sharded_optim.testing import rehearse

# A peak fits if this much more would: the plan's error is below that.
MARGIN = 1.1
# Bytes a second: the slowest Mac's disk, and 10 Gbit Ethernet where the link is not known.
_DISK_RATE = 1.5e9
LINK_RATE = 10e9 / 8
# These change neither the model nor the trainer's arguments.
_NOT_BUILT = ("shares", "offload", "tokens")


@dataclass(frozen=True)
class Choice:
    """A set-up that fits, and what one update of it costs."""

    stage: int
    offload: str
    shares: list[float] | None
    peaks: list[int]  # By rank.
    bytes_sent: int  # By the rank that sends most.
    bytes_read: int = 0
    kept_units: int = 0
    # The labels of their buckets, for the optimizer to keep just those.
    kept: list[str] = field(default_factory=list)
    # By rank: the bytes that it was fitted into.
    budgets: list[int] = field(default_factory=list)

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks)


class Planner:
    """Works out peaks and costs for variations of one job, and remembers each answer.

    It holds at most one model without values, which is built on demand and used up by a trace.
    It rehearses, so `mx.distributed` must be of no other use to this process meanwhile.

    `budget` is one for all ranks, or each rank's. `free` names which of "shares" and "offload" the
    planner may set.
    """

    def __init__(
        self,
        args: SimpleNamespace,
        budget: float | Sequence[int],
        free: Collection[str] = (),
        link_rate: float = LINK_RATE,
    ) -> None:
        self.budget = budget
        self.free = free
        self.link_rate = link_rate
        self.outline = Outline(args)
        with rehearse(args.ranks):  # mlx-lm asks for its rank, which would join a launcher's ring.
            self.longest_row, self.train_rows = self.outline.measure_rows(args)
        self._costs: dict[str, list[Costs]] = {}
        self._peaks: dict[str, Peak] = {}
        self._built: tuple[str, dict[str, Any]] | None = None

    def budgets(self, args: SimpleNamespace) -> list[int]:
        """Any machines that are added are like the smallest."""
        given = list(self.budget) if isinstance(self.budget, Sequence) else [int(self.budget)]
        return given + [min(given)] * (args.ranks - len(given))

    def batch(self, args: SimpleNamespace, rank: int = 0) -> Any:
        """A rank's largest micro-batch, padded as the trainer pads it."""
        count = rows_by_rank(args.batch_size, args.ranks, args.row_shares)[rank]
        # The search for the longest row sets `tokens`, which is no option of the user's.
        if tokens := getattr(args, "tokens", None):
            limit = tokens
        else:
            limit = args.max_seq_length
            tokens = min(self.longest_row or limit, limit)
        return next(trainer.iterate_batches([([0] * tokens, 0)] * count, count, limit))

    def estimate(self, args: SimpleNamespace, stage: int) -> Estimate:
        built = self._build(args)
        options = optimizer_keywords(varied(args, zero_stage=stage))
        steps = args.grad_accumulation_steps
        return Estimate(built["model"], built["optimizer"], args.ranks, options, steps)

    def costs(self, args: SimpleNamespace, stage: int, rank: int = 0) -> Costs:
        key = _key(args, stage, without=("tokens", "batch_size", "grad_checkpoint"))
        if key not in self._costs:
            self._costs[key] = _costs(self.estimate(args, stage), args)
        return self._costs[key][rank % len(self._costs[key])]

    def peak(
        self,
        args: SimpleNamespace,
        stage: int,
        skip_blocks: bool = True,
        rank: int = 0,
        all_kept: bool = False,
    ) -> Peak:
        # An estimate is of rank 0, so the ring is turned until this rank is there.
        shares = args.shares[rank:] + args.shares[:rank] if args.shares and stage else None
        batch = self.batch(args, rank)
        args = varied(args, shares=shares, offload=args.offload if stage else "none")
        key = _key(args, stage, skip_blocks, all_kept, batch[0].shape, without=("tokens",))
        if key not in self._peaks:
            ours = {"loss": loss} if stage else {}
            estimate = self.estimate(args, stage)
            if all_kept:
                estimate.keep_all()
            step = partial(compiled_step, self._build(args) | ours)
            self._built = None  # Tracing uses the model up.
            with _collector_paused(), proofs_assumed():
                self._peaks[key] = estimate.peak(step, batch, skip_blocks)
        return self._peaks[key]

    def peaks(self, args: SimpleNamespace, stage: int, all_kept: bool = False) -> list[int]:
        ranks = range(args.ranks)
        return [self.peak(args, stage, rank=rank, all_kept=all_kept).total for rank in ranks]

    def spares(self, args: SimpleNamespace, peaks: Sequence[int]) -> list[int]:
        return [int(budget - peak * MARGIN) for budget, peak in zip(self.budgets(args), peaks)]

    def stages(self, args: SimpleNamespace) -> list[int]:
        """Those among which `auto` chooses."""
        return self.estimate(args, 3).exact_stages

    def leanest(self, args: SimpleNamespace) -> SimpleNamespace:
        """`args`, with frozen weights on disk if that is left to us and they are worth it."""
        on_disk = varied(args, offload="frozen")
        left_to_us = "offload" in self.free and args.offload == "none"
        if left_to_us and self.costs(on_disk, 3).disk.read:
            return on_disk
        return args

    def may_share(self, args: SimpleNamespace) -> bool:
        """Whether the planner may give the ranks unequal shares, and would gain by it."""
        unlike = len(set(self.budgets(args))) > 1 or args.row_shares
        return bool("shares" in self.free and unlike and args.ranks > 1)

    def choose(self, args: SimpleNamespace, stages: Sequence[int]) -> Choice | None:
        """The fastest set-up that fits: the one that moves least over the link and the disk."""
        # Stage 3 never sends less than stage 2, and stage 2 updates faster than stage 1.
        lower = [stage for stage in stages if stage < 3]
        lower.sort(key=lambda stage: (self.costs(args, stage).bytes_sent, -stage))
        choice = self._first_that_fits(args, lower)
        if choice or 3 not in stages:
            return choice
        choices = [self._first_that_fits(args, [3])]
        on_disk = self.leanest(args)
        if on_disk is not args and (not choices[0] or args.ranks > 1):
            choices.append(self._first_that_fits(on_disk, [3]))
        return min(filter(None, choices), key=self._seconds, default=None)

    def _seconds(self, choice: Choice) -> float:
        return choice.bytes_sent / self.link_rate + choice.bytes_read / _DISK_RATE

    def _first_that_fits(self, args: SimpleNamespace, stages: Sequence[int]) -> Choice | None:
        set_ups = [SetUp(stage, args.offload, args.shares) for stage in stages]
        budgets = self.budgets(args)
        fitted = first_that_fits(_Traced(self, args), set_ups, budgets, self.may_share(args))
        if fitted is None:
            return None
        set_up = fitted.set_up
        plan = fitted.plan
        steps = args.grad_accumulation_steps
        by_rank = [costs(plan, steps, rank=rank) for rank in plan.partition.distinct()]
        return Choice(
            set_up.stage,
            set_up.offload,
            list(set_up.shares) if set_up.shares else None,
            fitted.peaks,
            bytes_sent=max(own.bytes_sent for own in by_rank),
            bytes_read=max(own.disk.read for own in by_rank),
            kept_units=by_rank[0].kept_units,
            kept=[bucket.label for bucket in plan.buckets if bucket.kept],
            budgets=budgets,
        )

    def _build(self, args: SimpleNamespace) -> dict[str, Any]:
        key = _key(args, without=_NOT_BUILT)
        if self._built is None or self._built[0] != key:
            with rehearse(args.ranks):
                self._built = key, self.outline.build(args)
        return self._built[1]


class _Traced(Forecast):
    """The planner's figures for one job, as the core's chooser asks for them."""

    margin = MARGIN

    def __init__(self, planner: Planner, args: SimpleNamespace) -> None:
        self._planner = planner
        self._args = args

    def plan(self, set_up: SetUp) -> Plan:
        return self._planner.estimate(self._with(set_up), set_up.stage).plan

    def costs(self, set_up: SetUp, rank: int) -> Costs:
        return self._planner.costs(self._with(set_up), set_up.stage, rank)

    def peaks(self, set_up: SetUp) -> list[int]:
        return self._planner.peaks(self._with(set_up), set_up.stage)

    def peaks_with_all_kept(self, set_up: SetUp) -> list[int]:
        return self._planner.peaks(self._with(set_up), set_up.stage, all_kept=True)

    def _with(self, set_up: SetUp) -> SimpleNamespace:
        return varied(self._args, offload=set_up.offload, shares=set_up.shares)


def _costs(estimate: Estimate, args: SimpleNamespace) -> list[Costs]:
    return [estimate.costs(rank) for rank in range(args.ranks if args.shares else 1)]


def _key(args: SimpleNamespace, *more: Any, without: Collection[str]) -> str:
    return json.dumps(
        [{k: v for k, v in vars(args).items() if k not in without}, more], sort_keys=True
    )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many small objects, which the collector would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
