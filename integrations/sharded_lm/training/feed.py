"""What the trainer steps on. With the usual loss and batches, an update is a set of rows.

Its loss is the mean over all their targets, however they are laid out.
"""

import math
import zlib
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.loss import loss_of_pass
from sharded_lm.rows.sequence import Sequence
from sharded_lm.rows.split import Rows
from sharded_lm.training import order
from sharded_lm.training.layout import Layout
from sharded_lm.training.position import Position
from sharded_lm.training.schedule import Schedule
from sharded_optim.integration import Cluster

_READING = "reading rows"


@dataclass(frozen=True)
class Pass:
    """One step of the trainer: a forward and a backward pass."""

    # The loss's arguments, after the model.
    batch: Items[Any]
    # How many passes its update has.
    of: int
    # What its loss counts for in a report, and whether this rank's part of it does at all.
    weight: float = 1.0
    counts: bool = True


class Feed(Protocol):
    """For all ranks."""

    loss: Callable[..., Any]

    def passes(self, iteration: int) -> list[Pass] | None:
        """Those to take now. None if there is no more data."""

    def is_ready(self, iteration: int) -> bool:
        """After its passes: whether the losses up to this iteration are known."""

    def validate(self) -> float: ...


class RowFeed:
    """Takes all of an update's passes at its last iteration. `fold` micro-batches make a pass."""

    def __init__(
        self,
        model: Module,
        cluster: Cluster,
        splits: tuple[Rows, Rows],
        args: Any,
        layout: Layout,
        fold: int,
        schedule: Schedule,
        position: Position,
    ) -> None:
        self.loss: Callable[..., Any] = loss_of_pass
        self._model, self._cluster, self._args = model, cluster, args
        self._train, self._valid = splits
        self._layout, self._fold, self._schedule, self._position = layout, fold, schedule, position
        self._order = order.Order(position.seed, len(self._train))

    def passes(self, iteration: int) -> list[Pass]:
        if not self._schedule.updates_at(iteration):
            return []
        size = self._args.batch_size * self._args.grad_accumulation_steps
        rows = self._order.rows(*self._position.take_rows(size))
        sequences = _sequences(self._cluster, self._train, rows)
        dealt = self._layout.deal(sequences, len(rows))
        if not dealt:
            return []
        batches = [self._layout.batch(by_rank[self._cluster.rank]) for by_rank in dealt]
        folds = [batches[at : at + self._fold] for at in range(0, len(batches), self._fold)]
        targets = sum(sequence.targets for sequence in sequences)
        # The trainer takes the mean over passes and ranks, and this makes it one over targets.
        share = mx.array(len(folds) * self._cluster.size / targets)
        return [Pass((own, share), len(folds), weight=targets / len(folds)) for own in folds]

    def is_ready(self, iteration: int) -> bool:
        return self._schedule.updates_at(iteration) or iteration == self._schedule.last

    def validate(self) -> float:
        rows = order.sample(len(self._valid), self._args.val_batches, self._args.batch_size)
        return mean_loss(self._model, self._cluster, self._valid, rows, self._layout)


def _sequences(cluster: Cluster, split: Rows, rows: list[int]) -> list[Sequence]:
    """All ranks: each lays out all of them and takes its own part, so they must be the same."""
    with cluster.together(_READING):
        sequences = [sequence for row in rows for sequence in split[row].sequences]
    sizes = [(len(sequence), sequence.targets) for sequence in sequences]
    checksum = f"{zlib.crc32(repr(sizes).encode()):08x}"
    cluster.agree(_READING, {"the hash of their rows, from the data and its tokenizer": checksum})
    return sequences


def mean_loss(
    model: Module, cluster: Cluster, split: Rows, rows: list[int], layout: Layout
) -> float:
    """All ranks: over all the targets of those rows."""
    sequences = _sequences(cluster, split, rows)
    batches = (layout.batch(by_rank[cluster.rank]) for by_rank in layout.deal(sequences, len(rows)))

    def mean_of(batch: Any) -> tuple[mx.array, mx.array]:
        total, count = loss_of_pass(model, [batch], mx.array(1.0))
        return total / mx.maximum(count, 1), count

    return mean_over(model, cluster, map(mean_of, batches))


def mean_over(
    model: Module, cluster: Cluster, losses: Iterable[tuple[mx.array, mx.array]]
) -> float:
    """All ranks. `losses` gives each batch's mean and its count, once it is asked for.

    The ranks add theirs up on the host, so no GPU waits for a slower rank.
    """
    model.eval()
    total = count = 0.0
    for mean, own in losses:
        with cluster.naming_faults():
            mx.eval(mean, own)
        total += float(mean) * float(own)
        count += float(own)
        mx.clear_cache()
    model.train()
    total, count = map(sum, zip(*cluster.share("the end of validation", [total, count])))
    return total / count if count else math.nan
