"""What the run needs of an objective."""

import abc
from collections.abc import Sequence as Items

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.batch import MicroBatch
from sharded_lm.rows.sequence import Bundle, Row

# Sums over some bundles, by name. "loss" is one of them, and the others are only reported.
Sums = dict[str, mx.array]


class Objective(abc.ABC):
    """An update's loss is the sum over its bundles, over the sum of their counts."""

    # Those on which its loss depends.
    settings: tuple[float, ...] = ()
    # Whether it needs each bundle's targets apart, and reports more than the loss. Those figures
    # leave the step as Python objects, so it is then never compiled.
    compares = False

    @abc.abstractmethod
    def bundles(self, row: Row) -> list[Bundle]: ...

    @abc.abstractmethod
    def count(self, bundle: Bundle) -> int: ...

    def constants(self, bundles: Items[Bundle]) -> mx.array | None:
        """What `sums` needs to know of one micro-batch's bundles, beyond their tokens."""
        return None

    @abc.abstractmethod
    def sums(
        self,
        model: Module,
        batches: Items[MicroBatch],
        constants: Items[mx.array | None],
        share: mx.array,
    ) -> Sums:
        """Each times `share`."""

    def of_pass(
        self,
        model: Module,
        batches: Items[MicroBatch],
        constants: Items[mx.array | None],
        share: mx.array,
    ) -> tuple[mx.array, mx.array]:
        """As the trainer's `loss`."""
        return self.sums(model, batches, constants, share)["loss"], targets_in(batches)


def targets_in(batches: Items[MicroBatch]) -> mx.array:
    return mx.stack([mx.abs(batch.weights).sum() for batch in batches]).sum().astype(mx.int32)
