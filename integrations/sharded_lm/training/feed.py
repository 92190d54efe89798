"""What the trainer steps on. With the usual loss and batches, an update is a set of rows.

Its loss is the objective's mean over them all, however they are laid out.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Any, Protocol

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.batch import MicroBatch, shapes_in
from sharded_lm.objectives.base import Sums, targets_in
from sharded_lm.rows import order
from sharded_lm.rows.layout import Dealt
from sharded_lm.rows.split import Rows
from sharded_lm.training.batcher import Batcher, Scores
from sharded_lm.training.position import Position
from sharded_lm.training.schedule import Schedule
from sharded_lm.training.steering import Steering

# Tracing a step costs about two uncompiled ones more. So a run's first few shapes are compiled, as
# they may be its only ones, and later ones once they keep coming back.
_FIRST_SHAPES, _SIGHTINGS = 3, 3


@dataclass(frozen=True)
class Pass:
    """One step of the trainer: a forward and a backward pass."""

    # Makes the loss's arguments, after the model, and says whether the step may be compiled.
    batch: Callable[[], tuple[Items[Any], bool]]
    # How many passes its update has.
    of: int
    # What its loss counts for in a report, and whether this rank's part of it does at all.
    weight: float = 1.0
    counts: bool = True
    # Over all ranks: the rows' own tokens, and those that repeat others and are not computed.
    tokens: int = 0
    spared: int = 0
    # Passes that differ in this cannot share a compiled step.
    era: int = 0
    # Once it has been taken: this rank's sums beside the loss.
    sums: Sums = field(default_factory=dict)


class Feed(Protocol):
    """For all ranks."""

    def loss(self, model: Module, *batch: Any) -> tuple[mx.array, mx.array]: ...

    def passes(self, iteration: int) -> list[Pass] | None:
        """Those to take now. None if there is no more data."""

    def is_ready(self, iteration: int) -> bool:
        """After its passes: whether the losses up to this iteration are known."""

    def validate(self) -> Scores: ...


class RowFeed:
    """Takes all of an update's passes at its last iteration.

    `kept` is the set that `recomputing` reads. `tiled` is whether the blocks take tiles.
    """

    def __init__(
        self,
        batcher: Batcher,
        steering: Steering,
        splits: tuple[Rows, Rows],
        args: Any,
        schedule: Schedule,
        position: Position,
        kept: set[int],
        tiled: bool,
    ) -> None:
        self._batcher, self._steering, self._args = batcher, steering, args
        self._train, self._valid = splits
        self._schedule, self._position, self._kept, self._tiled = schedule, position, kept, tiled
        self._order = order.Order(position.seed, len(self._train))
        self._blocks = [id(block) for block in getattr(batcher.model, "layers", ())]
        self._shapes, self._trainer = Counter[tuple[tuple[int, int], Hashable]](), (0, 0)
        self._sums: Sums = {}

    def loss(self, model: Module, *batch: Any) -> tuple[mx.array, mx.array]:
        batches, constants, share, kept_blocks = batch
        self._kept.clear()
        self._kept.update(self._blocks[len(self._blocks) - kept_blocks :])
        sums = self._batcher.objective.sums(model, batches, constants, share)
        loss = sums.pop("loss")
        self._sums |= sums
        return loss, targets_in(batches)

    def passes(self, iteration: int) -> list[Pass]:
        if not self._schedule.updates_at(iteration):
            return []
        if iteration - self._schedule.done > self._schedule.accumulation:
            self._steering.steer()
        batcher, size = self._batcher, self._args.batch_size * self._args.grad_accumulation_steps
        bundles = batcher.bundles(self._train, self._order.rows(*self._position.take_rows(size)))
        dealt = batcher.layout.deal(bundles)
        if not dealt:
            return []
        count = max(1, math.ceil(len(dealt) / self._steering.fold))
        folds = [
            dealt[len(dealt) * n // count : len(dealt) * (n + 1) // count] for n in range(count)
        ]
        weight = sum(map(batcher.objective.count, bundles)) / count
        return [self._pass(fold, number, count, weight) for number, fold in enumerate(folds)]

    def is_ready(self, iteration: int) -> bool:
        return self._schedule.updates_at(iteration) or iteration == self._schedule.last

    def validate(self) -> Scores:
        rows = order.sample(len(self._valid), self._args.val_batches, self._args.batch_size)
        self._kept.update(self._blocks)
        return self._batcher.scores(self._valid, rows)

    def _pass(self, fold: Dealt, number: int, count: int, weight: float) -> Pass:
        batcher, era, sums = self._batcher, self._steering.steps_down, Sums()
        prices, parts = batcher.layout.prices, [part for by_rank in fold for part in by_rank]
        # All ranks must recompute the same blocks, or their transfers would differ.
        room = self._steering.kept_load / max(prices.load(part.size) for part in parts)
        kept_blocks = int(min(room, len(self._blocks)))

        def batch() -> tuple[Items[Any], bool]:
            self._sums = sums
            self._kept.update(self._blocks)
            own = [by_rank[batcher.cluster.rank].bundles for by_rank in fold]
            batches = batcher.batches(own)
            constants = list(map(batcher.objective.constants, own))
            # The trainer takes the mean over passes and ranks, and this makes it the objective's.
            share = mx.array(batcher.cluster.size / weight)
            place = number == 0, number == count - 1, kept_blocks
            wanted = self._compiles(batches, place, trainer=(count, era))
            # A compiled step meets the other ranks at other points than one that is not.
            compiles = all(batcher.cluster.share("starting a step", wanted))
            return (batches, constants, share, kept_blocks), compiles

        tokens = sum(len(s) for part in parts for bundle in part.bundles for s in bundle)
        sparing = [p for p in parts if prices.spares and prices.is_worth_a_shape(p.size)]
        inputs = sum(len(s) - 1 for part in sparing for bundle in part.bundles for s in bundle)
        spared = inputs - sum(part.size.distinct for part in sparing)
        return Pass(batch, count, weight, True, tokens, spared, era, sums)

    def _compiles(
        self, batches: list[MicroBatch], place: Hashable, trainer: tuple[int, int]
    ) -> bool:
        cuts_distinct = self._tiled and any(batch.distinct for batch in batches)
        if len(batches) > 1 or cuts_distinct or self._batcher.objective.compares:
            return False
        shape = place, shapes_in(batches)
        self._shapes[trainer, shape] += 1
        if trainer != self._trainer:  # A new call of the trainer has none of the earlier traces.
            self._trainer, self._shapes = trainer, Counter(dict.fromkeys(self._shapes, 1))
        # mlx-lm's own shapes are few. They come back, unless the number of passes changes.
        if batches[0].places is None and all(passes == 1 for (passes, _), _ in self._shapes):
            return True
        return len(self._shapes) <= _FIRST_SHAPES or self._shapes[trainer, shape] >= _SIGHTINGS
