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
import numpy as np
from mlx.nn import Module

from sharded_lm.compat.dry_run import as_trained, compiled_step
from sharded_lm.compat.recomputation import recomputing
from sharded_lm.compat.reuse import varied
from sharded_lm.head.loss import loss_of_pass
from sharded_lm.head.split import why_not_together
from sharded_lm.inputs.options import optimizer_keywords
from sharded_lm.planning.micro_batches import MicroBatches, padded
from sharded_lm.planning.outline import Outline
from sharded_optim.integration import (
    Costs,
    Estimate,
    Peak,
    Plan,
    Traced,
    costs,
    moves_in_each_pass,
    trials_assumed,
)
from sharded_optim.testing import rehearse

# These change neither the model nor its plain optimizer. Three are no options of the user's:
# `tokens` is a row's length in the place of the data's, `micro_batch` the most rows at once, and
# `fold` the micro-batches in a fold.
_NOT_BUILT = (
    "shares",
    "offload",
    "tile_tokens",
    "tokens",
    "micro_batch",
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
        # Any `tile_tokens` that only a variation has is the planner's own choice.
        self._user_set_tiles = bool(args.tile_tokens)
        with rehearse(args.ranks):  # mlx-lm asks for its rank, which would join a launcher's ring.
            self.rows = self.outline.measure_rows(args)
        # What the traces have warned of, such as a block that cannot be tiled.
        self.remarks: dict[str, None] = {}
        self._estimates: dict[str, Estimate] = {}
        self._traces: dict[str, Traced] = {}
        self._costs: dict[tuple[int, ...], Costs] = {}
        self._built: dict[str, dict[str, Any]] = {}
        self._unfoldable: set[str] = set()

    def sizes(self, args: SimpleNamespace) -> MicroBatches:
        most = getattr(args, "micro_batch", None)
        return MicroBatches.of(args.batch_size, args.ranks, args.row_shares, most)

    def micro_batches(self, args: SimpleNamespace) -> int:
        """Of an update, on each rank."""
        rows = args.batch_size * args.grad_accumulation_steps
        return self.sizes(args).count(math.ceil(rows * self.rows.sequences))

    def shape(self, args: SimpleNamespace, rank: int = 0) -> tuple[int, int]:
        """The rows and the padded tokens of a rank's largest micro-batch."""
        limit = getattr(args, "tokens", None) or args.max_seq_length
        longest = getattr(args, "tokens", None) or self.rows.longest or limit
        return self.sizes(args).rows[rank], padded(longest, limit)

    def estimate(self, args: SimpleNamespace, stage: int) -> Estimate:
        """It is shared, and so not to be traced."""
        ignored = ("tokens", "fold", "tile_tokens", "batch_size", "grad_checkpoint", "row_shares")
        key = _key(args, stage, without=(*ignored, "grad_accumulation_steps", "micro_batch"))
        if key not in self._estimates:
            plain = varied(args, tile_tokens=None)
            self._estimates[key] = self._estimate(self._build(args), plain, stage, passes=1)
        return self._estimates[key]

    def plan(self, args: SimpleNamespace, stage: int) -> Plan:
        """It is shared, so copy it before you change it."""
        return self.estimate(args, stage).plan

    def fold(self, args: SimpleNamespace, stage: int) -> int:
        """The micro-batches that go through a unit together, as a run would decide."""
        if stage < 2 or not args.tile_tokens or self._unfoldable:
            return 1
        asked: int = getattr(args, "fold", None) or self.micro_batches(args)
        return asked if asked > 1 and moves_in_each_pass(self.plan(args, stage)) else 1

    def passes(self, args: SimpleNamespace, stage: int) -> int:
        return math.ceil(self.micro_batches(args) / self.fold(args, stage))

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
        shape, count = self.shape(args, rank), min(self.fold(args, stage), _MOST_TRACED)
        passes = min(self.passes(args, stage), 2)  # Any more hold no more.
        own = varied(args, shares=shares, offload=args.offload if stage else "none")
        if stage < 2 or not args.tile_tokens:
            own.tile_tokens = None
        how = (stage, skip_blocks, all_kept, shape, count, passes)
        ignored = ("tokens", "fold", "batch_size", "row_shares", "grad_accumulation_steps")
        key = _key(own, how, without=(*ignored, "micro_batch"))
        if key not in self._traces:
            keywords = _copied(self._build(own), own, passes)
            estimate = self._estimate(keywords, own, stage, passes)
            if all_kept:
                estimate.keep_all()
            try:
                self._traces[key] = self._trace(
                    estimate, keywords, stage, shape, count, skip_blocks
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
        shape: tuple[int, int],
        count: int,
        skip_blocks: bool,
    ) -> Traced:
        tokens = mx.array(np.zeros(shape, np.int32))
        batch = [tokens, mx.array([[0, shape[1]]] * shape[0])]
        recomputes = bool(stage) and keywords["args"].grad_checkpoint
        if stage:
            batch = [tokens, mx.array(np.ones(shape, bool)), mx.array(1.0)]
            keywords = keywords | {"loss": partial(_loss, count)}
            keywords["args"].grad_checkpoint = False
        held = contextlib.ExitStack()

        def step(optimizer: Any) -> tuple[Any, ...]:
            if count > 1 and (why := why_not_together(keywords["model"])):
                raise _Unfoldable(why)
            if recomputes:
                held.enter_context(recomputing(keywords["model"]))
            return compiled_step(keywords, optimizer)

        # The trial of a user's own block needs values, so the plan takes the user's word.
        with (
            held,
            _collector_paused(),
            trials_assumed(),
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

    def _estimate(
        self, keywords: dict[str, Any], args: SimpleNamespace, stage: int, passes: int
    ) -> Estimate:
        tile_tokens = args.tile_tokens if stage > 1 else None
        options = optimizer_keywords(varied(args, zero_stage=stage, tile_tokens=tile_tokens))
        model, optimizer = keywords["model"], keywords["optimizer"]
        return Estimate(model, optimizer, args.ranks, options, passes, self._user_set_tiles)


def _copied(keywords: dict[str, Any], args: SimpleNamespace, passes: int) -> dict[str, Any]:
    """The trainer's keywords for these `args`, with a model and an optimizer of their own."""
    own = copy.copy(keywords["args"])
    own.grad_checkpoint, own.grad_accumulation_steps = args.grad_checkpoint, passes
    return (
        keywords | copy.deepcopy({k: keywords[k] for k in ("model", "optimizer")}) | {"args": own}
    )


def _loss(
    count: int, model: Module, tokens: mx.array, is_target: mx.array, share: mx.array
) -> tuple[mx.array, mx.array]:
    return loss_of_pass(model, [(tokens, is_target)] * count, share)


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
