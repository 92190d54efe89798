"""What each set-up of one job would hold, move and compute."""

import contextlib
import copy
import gc
import json
import math
import warnings
from collections.abc import Collection, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx_lm.tuner import trainer

from sharded_lm.compat.dry_run import as_trained, compiled_step
from sharded_lm.compat.reuse import varied
from sharded_lm.head.loss import Batch, losses
from sharded_lm.head.split import why_not_together
from sharded_lm.inputs.checks import rows_by_rank
from sharded_lm.inputs.options import optimizer_keywords
from sharded_lm.planning.outline import Outline
from sharded_optim.integration import (
    Costs,
    Estimate,
    Peak,
    Plan,
    Traced,
    costs,
    moves_in_each_pass,
    proofs_assumed,
)
from sharded_optim.testing import rehearse

# These change neither the model nor its plain optimizer. `tokens` and `fold` are no options of
# the user's: they are a row's length in the place of the data's, and the micro-batches in a fold.
_NOT_BUILT = (
    "shares",
    "offload",
    "tile_tokens",
    "tokens",
    "fold",
    "lean_state",
    "master_dtype",
    "ranks",
    "row_shares",
    "batch_size",
    "grad_checkpoint",
    "grad_accumulation_steps",
)
# A longer fold differs only in the hidden states that it holds.
_MOST_TRACED = 2


class _Unfoldable(Exception):
    """Says why the model's micro-batches cannot go through its units together."""


class Traces:
    """Works out the figures for variations of one job's `args`, and remembers each answer.

    It builds the model without values, and each trace uses up a copy of that.
    It rehearses, so `mx.distributed` must be of no other use to this process meanwhile.
    """

    def __init__(self, args: SimpleNamespace) -> None:
        self.outline = Outline(args)
        with rehearse(args.ranks):  # mlx-lm asks for its rank, which would join a launcher's ring.
            self.rows = self.outline.measure_rows(args)
        # What the traces have warned of, such as a block that cannot be tiled.
        self.remarks: dict[str, None] = {}
        self._estimates: dict[str, Estimate] = {}
        self._traces: dict[str, Traced] = {}
        self._costs: dict[tuple[int, ...], Costs] = {}
        self._built: dict[str, dict[str, Any]] = {}
        self._unfoldable: set[str] = set()

    def batch(self, args: SimpleNamespace, rank: int = 0) -> Any:
        """A rank's largest micro-batch, padded as the trainer pads it."""
        count = rows_by_rank(args.batch_size, args.ranks, args.row_shares)[rank]
        if tokens := getattr(args, "tokens", None):
            limit = tokens
        else:
            limit = args.max_seq_length
            tokens = min(self.rows.longest or limit, limit)
        return next(trainer.iterate_batches([([0] * tokens, 0)] * count, count, limit))

    def estimate(self, args: SimpleNamespace, stage: int) -> Estimate:
        """It is shared, and so not to be traced."""
        ignored = ("tokens", "fold", "tile_tokens", "batch_size", "grad_checkpoint", "row_shares")
        key = _key(args, stage, without=(*ignored, "grad_accumulation_steps"))
        if key not in self._estimates:
            plain = varied(args, tile_tokens=None)
            self._estimates[key] = _estimate(self._build(args), plain, stage, passes=1)
        return self._estimates[key]

    def plan(self, args: SimpleNamespace, stage: int) -> Plan:
        """It is shared, so copy it before you change it."""
        return self.estimate(args, stage).plan

    def fold(self, args: SimpleNamespace, stage: int) -> int:
        """The micro-batches that go through a unit together, as a run would decide."""
        if stage < 2 or not args.tile_tokens or self._unfoldable:
            return 1
        asked: int = getattr(args, "fold", None) or args.grad_accumulation_steps
        return asked if asked > 1 and moves_in_each_pass(self.plan(args, stage)) else 1

    def passes(self, args: SimpleNamespace, stage: int) -> int:
        return math.ceil(int(args.grad_accumulation_steps) / self.fold(args, stage))

    def costs(self, args: SimpleNamespace, stage: int, rank: int = 0) -> Costs:
        plan, passes = self.plan(args, stage), self.passes(args, stage)
        rank = 0 if plan.partition.even else rank
        if (key := (id(plan), passes, rank)) not in self._costs:
            self._costs[key] = costs(plan, passes, stage > 0, rank)
        return self._costs[key]

    def peak(
        self,
        args: SimpleNamespace,
        stage: int,
        skip_blocks: bool = True,
        rank: int = 0,
        all_kept: bool = False,
    ) -> Peak:
        traced, count = self.trace(args, stage, skip_blocks, rank, all_kept)
        return traced.peaks.with_more(self.fold(args, stage) - count)

    def peaks(self, args: SimpleNamespace, stage: int, all_kept: bool = False) -> list[int]:
        ranks = range(args.ranks)
        return [self.peak(args, stage, rank=rank, all_kept=all_kept).total for rank in ranks]

    def trace(
        self,
        args: SimpleNamespace,
        stage: int,
        skip_blocks: bool = True,
        rank: int = 0,
        all_kept: bool = False,
    ) -> tuple[Traced, int]:
        """Also the micro-batches that were traced."""
        # An estimate is of rank 0, so the ring is turned until this rank is there.
        shares = args.shares[rank:] + args.shares[:rank] if args.shares and stage else None
        batch, count = self.batch(args, rank), min(self.fold(args, stage), _MOST_TRACED)
        passes = min(self.passes(args, stage), 2)  # Any more hold no more.
        own = varied(args, shares=shares, offload=args.offload if stage else "none")
        own.tile_tokens = args.tile_tokens or None if stage > 1 else None
        how = (stage, skip_blocks, all_kept, batch[0].shape, count, passes)
        ignored = ("tokens", "fold", "batch_size", "row_shares", "grad_accumulation_steps")
        key = _key(own, how, without=ignored)
        if key not in self._traces:
            keywords = _copied(self._build(own), own)
            estimate = _estimate(keywords, own, stage, passes)
            if all_kept:
                estimate.keep_all()
            try:
                self._traces[key] = self._trace(
                    estimate, keywords, stage, batch, count, skip_blocks
                )
            except _Unfoldable as why:
                self._unfoldable.add(str(why))
                self.remarks[f"each micro-batch moves the weights again, because {why}"] = None
                return self.trace(args, stage, skip_blocks, rank, all_kept)
        return self._traces[key], count

    def _trace(
        self,
        estimate: Estimate,
        keywords: dict[str, Any],
        stage: int,
        batch: Any,
        count: int,
        skip_blocks: bool,
    ) -> Traced:
        if stage:
            keywords = keywords | {"loss": partial(_loss, count)}

        def step(optimizer: Any) -> tuple[Any, ...]:
            if count > 1 and (why := why_not_together(keywords["model"])):
                raise _Unfoldable(why)
            return compiled_step(keywords, optimizer)

        # A proof needs values, so the plan assumes that it will hold.
        with (
            _collector_paused(),
            proofs_assumed(),
            as_trained(keywords, sharded=stage > 0),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", RuntimeWarning)
            traced = estimate.trace(step, batch, count, skip_blocks)
        self.remarks |= dict.fromkeys(
            str(w.message) for w in caught if w.category is RuntimeWarning
        )
        return traced

    def _build(self, args: SimpleNamespace) -> dict[str, Any]:
        key = _key(args, without=_NOT_BUILT)
        if key not in self._built:
            with rehearse(args.ranks):
                self._built[key] = self.outline.build(args)
        return self._built[key]


def _estimate(keywords: dict[str, Any], args: SimpleNamespace, stage: int, passes: int) -> Estimate:
    tile_tokens = args.tile_tokens if stage > 1 else None
    options = optimizer_keywords(varied(args, zero_stage=stage, tile_tokens=tile_tokens))
    return Estimate(keywords["model"], keywords["optimizer"], args.ranks, options, passes)


def _copied(keywords: dict[str, Any], args: SimpleNamespace) -> dict[str, Any]:
    """The trainer's keywords for these `args`, with a model and an optimizer of their own."""
    own = copy.copy(keywords["args"])
    for name in ("batch_size", "grad_checkpoint", "grad_accumulation_steps"):
        setattr(own, name, getattr(args, name))
    return (
        keywords | copy.deepcopy({k: keywords[k] for k in ("model", "optimizer")}) | {"args": own}
    )


def _loss(count: int, model: Module, *batch: mx.array) -> tuple[mx.array, mx.array]:
    batches = [Batch(*batch) for _ in range(count)]
    return losses(model, batches)[0], batches[0].count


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
