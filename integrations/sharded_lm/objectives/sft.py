"""Supervised fine-tuning: the mean cross-entropy of the targets."""

from collections.abc import Sequence as Items

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.batch import MicroBatch
from sharded_lm.head.loss import total_loss
from sharded_lm.objectives.base import Objective, Sums
from sharded_lm.rows.sequence import Bundle, Row


class Sft(Objective):
    def bundles(self, row: Row) -> list[Bundle]:
        return [(sequence,) for sequence in row.sequences]

    def count(self, bundle: Bundle) -> int:
        return sum(sequence.targets for sequence in bundle)

    def sums(
        self,
        model: Module,
        batches: Items[MicroBatch],
        constants: Items[mx.array | None],
        share: mx.array,
    ) -> Sums:
        return {"loss": total_loss(model, batches, share)}
