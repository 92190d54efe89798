"""What one pass of a set-up would hold and compute, from a few blocks of each kind."""

import contextlib
import copy
import gc
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from sharded_lm.compat.dry_run import as_trained, compiled_step
from sharded_lm.compat.lower_blocks import count_skippable, count_unreached
from sharded_lm.compat.recomputation import recomputing
from sharded_lm.compat.reuse import varied
from sharded_lm.head.batch import shapes_in
from sharded_lm.head.chunks import sketched
from sharded_lm.head.split import why_not_together
from sharded_lm.inputs.options import optimizer_keywords
from sharded_lm.objectives.choose import objective_of
from sharded_lm.planning.outline import Outline
from sharded_lm.planning.set_up import SetUp
from sharded_lm.rows.batch import micro_batch
from sharded_lm.rows.sequence import Bundle
from sharded_lm.rows.sizes import Prices, padded
from sharded_optim.integration import (
    Costs,
    Estimate,
    Plan,
    Traced,
    costs,
    sparing_repeats,
    trials_assumed,
)
from sharded_optim.testing import rehearse

# A longer fold differs only in the hidden states that it holds.
_MOST_TRACED = 2
# Loops over shorter rows are traced in full.
_SKETCHED_FROM = 1024


class _Unfoldable(Exception):
    """Says why the model's micro-batches cannot go through its units together."""


@dataclass(frozen=True)
class Step:
    """A pass to trace: so many `copies` of one micro-batch, in an update of so many `passes`."""

    bundles: list[Bundle]
    copies: int = 1
    passes: int = 1
    compiled: bool = True
    # Whether only its memory is wanted, so that most turns of a long loop may be left out.
    for_memory: bool = True
    all_kept: bool = False


class Traces:
    """Works out the figures of one model under variations of its `args`, and remembers each.

    It builds the model without values, and each trace uses up a copy of that.
    It rehearses, so `mx.distributed` must be of no other use to this process meanwhile.
    """

    def __init__(self, args: SimpleNamespace) -> None:
        self.outline = Outline(args)
        # Any `tile_tokens` that only a set-up has is the planner's own choice.
        self._user_set_tiles = bool(args.tile_tokens)
        with rehearse(args.ranks):  # mlx-lm asks for its rank, which would join a launcher's ring.
            self._keywords = self.outline.build(args)
            self.model = self._keywords["model"]
            self.prices = Prices.of(self.model)
        self._objective = objective_of(args)
        # What the traces have warned of, such as a block that cannot be tiled.
        self.remarks: dict[str, None] = {}
        self.may_fold = True
        # Of all the graphs so far, which is a measure of the time that they took.
        self.nodes = 0
        # For a test of the shortcut itself.
        self.skips_blocks = True
        self._estimates: dict[Hashable, Estimate] = {}
        self._traces: dict[Hashable, Traced] = {}
        self._costs: dict[Hashable, Costs] = {}

    @cached_property
    def graded_blocks(self) -> int:
        """Those that backward reaches."""
        return len(self.model.layers) - count_unreached(self.model)

    @cached_property
    def skippable_blocks(self) -> int:
        with rehearse(1):
            return count_skippable(self.model) if self.prices.spares else 0

    def estimate(self, args: SimpleNamespace, set_up: SetUp) -> Estimate:
        """It is shared, and so not to be traced."""
        plain = SetUp(set_up.stage, set_up.offload, set_up.shares)
        if (key := (_state_of(args), plain)) not in self._estimates:
            self._estimates[key] = self._estimate(self._keywords, args, plain, passes=1)
        return self._estimates[key]

    def costs(self, plan: Plan, passes: int, sharded: bool, rank: int) -> Costs:
        """`plan` is that of an `estimate`."""
        rank = 0 if plan.partition.even else rank
        if (key := (id(plan), passes, rank)) not in self._costs:
            self._costs[key] = costs(plan, passes, sharded, rank)
        return self._costs[key]

    def trace(
        self, args: SimpleNamespace, set_up: SetUp, step: Step, rank: int
    ) -> tuple[Traced, int]:
        """Also the micro-batches that were traced."""
        # An estimate is of rank 0, so the ring is turned until this rank is there.
        shares = set_up.shares and set_up.shares[rank:] + set_up.shares[:rank]
        own = replace(set_up, shares=shares, micro_batch=None, fold=1)
        if own.stage == 1 and not self.estimate(args, replace(set_up, stage=2)).plan.placeholders:
            own = replace(own, stage=2)  # With only small adapters trained, they are the same.
        longest = max(len(sequence) for bundle in step.bundles for sequence in bundle)
        step = replace(
            step,
            copies=min(step.copies, _MOST_TRACED) if self.may_fold else 1,
            passes=min(step.passes, 2),  # Any more hold no more.
            for_memory=step.for_memory and longest > _SKETCHED_FROM,
        )
        batch = self._batch(step.bundles, longest, args.max_seq_length, own.stage)
        shapes = shapes_in(batch)
        key = _state_of(args), own, shapes, repr(replace(step, bundles=[]))
        if key not in self._traces:
            try:
                self._traces[key] = self._trace(args, own, step, batch)
            except _Unfoldable as why:
                self.may_fold = False
                self.remarks[f"each micro-batch moves the weights again, because {why}"] = None
                return self.trace(args, set_up, step, rank)
        return self._traces[key], step.copies

    def _batch(self, bundles: list[Bundle], longest: int, limit: int, stage: int) -> list[Any]:
        limit = max(limit, longest)
        if stage:
            return [micro_batch(bundles, limit, self.prices, self._objective.compares)]
        tokens = np.zeros((len(bundles), padded(longest, limit)), np.int32)
        return [mx.array(tokens), mx.array([[0, tokens.shape[1]]] * len(tokens))]

    def _trace(self, args: SimpleNamespace, set_up: SetUp, step: Step, batch: list[Any]) -> Traced:
        sharded = set_up.stage > 0
        keywords = self._keywords | copy.deepcopy(
            {k: self._keywords[k] for k in ("model", "optimizer")}
        )
        model, stock = keywords["model"], set_up.recomputes and not sharded
        keywords["args"] = replace(
            keywords["args"], grad_checkpoint=stock, grad_accumulation_steps=step.passes
        )
        estimate = self._estimate(keywords, args, set_up, step.passes)
        if step.all_kept:
            estimate.keep_all()
        inputs = batch[0].inputs if sharded else batch[0]
        if sharded:
            constants = mx.zeros(len(step.bundles)) if self._objective.compares else None
            batch = [batch * step.copies, [constants] * step.copies, mx.array(1.0)]
            keywords["loss"] = self._objective.of_pass
        held = contextlib.ExitStack()

        def compile_step(optimizer: Any) -> tuple[Any, ...]:
            if step.copies > 1 and (why := why_not_together(model)):
                raise _Unfoldable(why)
            if sharded and self.prices.spares:
                held.enter_context(sparing_repeats(model.layers))
            if sharded and set_up.recomputes:
                held.enter_context(recomputing(model))
            return compiled_step(keywords, optimizer)

        # The trial of a user's own block needs values, so the plan takes the user's word.
        with (
            held,
            _collector_paused(),
            trials_assumed(),
            sketched() if step.for_memory else contextlib.nullcontext(),
            as_trained(keywords, sharded, sketch=step.for_memory),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", RuntimeWarning)
            shape = inputs.shape if sharded else (len(inputs), inputs.shape[1] - 1)
            traced = estimate.trace(
                compile_step,
                batch,
                inputs,
                shape,
                step.copies,
                step.compiled or not sharded,
                self.skips_blocks,
                with_work=not step.for_memory,
            )
        self.remarks |= dict.fromkeys(
            str(w.message) for w in caught if w.category is RuntimeWarning
        )
        self.nodes += traced.nodes
        return traced

    def _estimate(
        self, keywords: dict[str, Any], args: SimpleNamespace, set_up: SetUp, passes: int
    ) -> Estimate:
        how = {
            "offload": set_up.offload,
            "shares": set_up.shares,
            "tile_tokens": set_up.tile_tokens,
        }
        options = optimizer_keywords(varied(args, zero_stage=set_up.stage, **how))
        model, optimizer = keywords["model"], keywords["optimizer"]
        return Estimate(model, optimizer, args.ranks, options, passes, self._user_set_tiles)


def _state_of(args: SimpleNamespace) -> Hashable:
    """The options that advice may vary, and on which the training state depends."""
    return args.ranks, args.lean_state, args.master_dtype


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many small objects, which the collector would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
