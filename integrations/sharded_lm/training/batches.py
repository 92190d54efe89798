"""The feed for a caller's own loss or `iterate_batches`: each batch is a pass, as in mlx-lm."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tuner.trainer import default_loss

from sharded_lm.head.loss import loss as chunked_loss
from sharded_lm.rows.sizes import PAD
from sharded_lm.training.batcher import Scores, means_over
from sharded_lm.training.feed import Pass
from sharded_lm.training.position import Position
from sharded_lm.training.schedule import Schedule
from sharded_optim.integration import Handle

USUAL_LOSSES = (default_loss, chunked_loss)


class BatchFeed:
    """`stock` holds the trainer's keywords.

    Only of the usual losses is it known which tokens they count, and under `row_shares` the caller
    promises the same. Then each batch gets a weight, which is 0 if it has no target.
    """

    def __init__(
        self,
        handle: Handle,
        stock: Mapping[str, Any],
        row_shares: Sequence[float] | None,
        schedule: Schedule,
        position: Position,
    ) -> None:
        self._handle, self._stock, self._args = handle, stock, stock["args"]
        self._schedule, self._position, self._row_shares = schedule, position, row_shares
        self._weighs = bool(row_shares) or stock["loss"] in USUAL_LOSSES
        if row_shares:
            position.check_same_draws()
        self._batches = self._from_here()
        # Of the present update's batches, those that had no target.
        self._empty = 0

    def loss(self, model: Any, *batch: Any) -> tuple[mx.array, mx.array]:
        *inputs, weight = batch if self._weighs else (*batch, None)
        value, count = self._stock["loss"](model, *inputs)
        return (value, count) if weight is None else (value * weight, count * (weight > 0))

    def passes(self, iteration: int) -> list[Pass] | None:
        if (drawn := next(self._batches, None)) is None:
            return None
        batch, counts = self._weighed(drawn)
        accumulation = self._args.grad_accumulation_steps
        if self._schedule.updates_at(iteration - 1):
            self._empty = 0
        if self._schedule.updates_at(iteration):
            self._position.take_rows(self._args.batch_size * accumulation)
        self._empty += not counts
        self._handle.count_only(1 - self._empty / accumulation)
        return [Pass(lambda: (batch, True), accumulation, counts=counts)]

    def is_ready(self, iteration: int) -> bool:
        return True

    def validate(self) -> Scores:
        model = self._stock["model"]
        batches = (self._weighed(batch, in_mean=False)[0] for batch in self._validation())
        means = (self.loss(model, *batch) for batch in batches)
        sums = (({"loss": mean.astype(mx.float32) * count}, count) for mean, count in means)
        return means_over(model, self._handle.cluster, sums)

    def _draw(self, dataset: Any, **more: Any) -> Iterator[Any]:
        # Under row shares every rank draws the whole batch, and so knows its tokens.
        group = None if self._row_shares else mx.distributed.init()
        sizes = {"batch_size": self._args.batch_size, "max_seq_length": self._args.max_seq_length}
        draw = self._stock["iterate_batches"]
        batches: Iterator[Any] = iter(draw(dataset=dataset, comm_group=group, **sizes, **more))
        return batches

    def _validation(self) -> Iterator[Any]:
        count = self._args.val_batches
        return islice(
            self._draw(self._stock["val_dataset"]), None if count == -1 else max(0, count)
        )

    def _from_here(self) -> Iterator[Any]:
        """A caller's generator cannot be saved, so a resumed run draws from it again."""
        self._position.rewind_numpy()
        batches = self._draw(self._stock["train_dataset"], loop=True)
        for iteration, _ in zip(range(1, self._schedule.done + 1), batches):
            if self._schedule.validates_before(iteration):  # It shuffles by the same generator.
                deque(self._validation(), maxlen=0)
        self._position.restore_key()
        return batches

    def _weighed(self, batch: Any, in_mean: bool = True) -> tuple[Any, bool]:
        """This rank's batch, and whether the drawn one has a target."""
        if not self._weighs:
            return batch, True
        if len(batch) != 2 or np.shape(batch[1]) != (len(batch[0]), 2):
            raise ValueError(
                "Each batch must be tokens and an (offset, length) for each row, as mlx-lm's own "
                "iterate_batches gives them. Change yours, or leave row_shares unset."
            )
        tokens, lengths = batch[0], np.array(batch[1])
        # mlx-lm's loss, and any that stands for it, also counts the padding after a row.
        ends = lengths[:, 1] + (self._stock["loss"] is not chunked_loss)
        targets = np.maximum(0, np.minimum(ends, tokens.shape[1]) - np.maximum(lengths[:, 0], 1))
        mine, ranks = slice(None), 1
        if self._row_shares:
            mine, ranks = self._own_rows(len(lengths)), len(self._row_shares)
            longest = int(lengths[mine, 1].max())
            tokens, lengths = tokens[mine, : 1 + PAD * math.ceil(longest / PAD)], lengths[mine]
        weight = float(targets[mine].any())
        if not weight:  # A mean over no targets is NaN, whatever its weight, so one is made up.
            lengths = np.ones_like(lengths)
        elif in_mean:  # The ranks' gradients are averaged, and this makes that a mean over targets.
            weight = float(ranks * targets[mine].sum() / targets.sum())
        return (tokens, mx.array(lengths), mx.array(weight)), bool(targets.any())

    def _own_rows(self, rows: int) -> slice:
        """One row for each rank, and the rest as near to its share as can be."""
        shares, rank = np.array(self._row_shares), self._handle.cluster.rank
        if rows < len(shares):
            raise ValueError(f"A batch of {rows} leaves some of {len(shares)} ranks no row.")
        counts = np.ones(len(shares), int)
        while counts.sum() < rows:
            counts[np.argmax(rows * shares / shares.sum() - counts)] += 1
        return slice(int(counts[:rank].sum()), int(counts[: rank + 1].sum()))
