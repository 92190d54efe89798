"""Folding: an update's micro-batches go through each unit together, so its weights move once.

The trainer still takes one step for each micro-batch. The first step of a *fold* computes them all,
and gives the gradient of their sum. The others use no weight, and only report their own loss. The
steps are not compiled, since each mix of lengths would need a trace of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx_lm.tuner.trainer import default_loss

from sharded_lm.head.loss import Batch, losses
from sharded_lm.head.loss import loss as chunked_loss
from sharded_lm.head.split import why_not_together
from sharded_lm.training.batches import Weighed
from sharded_lm.training.position import Batches
from sharded_optim.integration import with_vjp

# With an index, it stands for a batch. Even uncompiled, a step takes only arrays and constants.
_IN_THE_FOLD = "in the fold"


def why_not_folded(model: Module, loss: Callable[..., Any]) -> str:
    """Empty if it is exact, and needs no more memory than the units' inputs."""
    if loss not in (default_loss, chunked_loss):
        return "the loss is not mlx-lm's own or sharded_lm.loss"
    return why_not_together(model)


@dataclass
class Fold:
    """Weighed micro-batches. Their `losses` are known once the first has been stepped."""

    batches: Sequence[Sequence[mx.array]]
    losses: list[mx.array] = field(default_factory=list)
    counts: list[mx.array] = field(default_factory=list)

    def loss(self, model: Module, index: int) -> tuple[mx.array, mx.array]:
        if index:
            return self.losses[index], self.counts[index]
        batches = [Batch(*batch) for batch in self.batches]
        total, each = losses(model, batches)
        self.counts = [own.count * (weight > 0) for own, (*_, weight) in zip(batches, self.batches)]
        # The trainer evaluates only the first. A later one would keep all its inputs until then.
        first, *rest = with_vjp([total], list(map(mx.stop_gradient, each)), _of_first)
        self.losses = list(map(mx.stop_gradient, [first, *rest]))
        return first, self.counts[0]


def _of_first(_: Sequence[mx.array], cotangents: Sequence[mx.array]) -> Sequence[mx.array]:
    return cotangents[:1]


class Folding:
    """Stands between the trainer and its batches and loss, for one call of it.

    The trainer draws training and validation batches from one random generator. To leave its order
    as it is, a validation that falls inside a fold has its batches drawn ahead too.
    """

    def __init__(
        self,
        args: Any,
        most: int,
        unfolded_loss: Callable[..., Any],
        draw_validation: Batches,
        valid_set: Any,
    ) -> None:
        """`args` are the trainer's, and a fold has at `most` so many micro-batches."""
        self._args, self._most, self._unfolded_loss = args, most, unfolded_loss
        self._draw_validation, self._valid_set = draw_validation, valid_set
        self._validations: dict[int, list[Any]] = {}
        self._fold = Fold([])
        self._step = 0
        # The steps whose micro-batches have been computed, or are in the fold that is under way.
        self.computed = 0

    def loss(self, model: Module, *batch: Any) -> Any:
        if batch[0] is _IN_THE_FOLD:
            return self._fold.loss(model, batch[1])
        return self._unfolded_loss(model, *batch)

    def training(self, weighed: Iterator[Weighed], options: dict[str, Any]) -> Iterator[Weighed]:
        """`options` are those with which the trainer asked for its batches."""
        args = self._args
        while True:
            to_update = args.grad_accumulation_steps - self._step % args.grad_accumulation_steps
            drawn = []
            for one in islice(weighed, min(self._most, to_update, args.iters - self._step)):
                drawn.append(one)
                self._draw_any_validation(self._step + len(drawn), options)
            if not drawn:
                return
            self.computed += len(drawn)
            self._fold = Fold([one.batch for one in drawn])
            for index, one in enumerate(drawn):
                self._step += 1
                yield Weighed((_IN_THE_FOLD, index), one.counts)

    def validation(self, **options: Any) -> Iterator[Any]:
        if self._step in self._validations:
            return iter(self._validations.pop(self._step))
        return self._draw_validation(**options)

    def _draw_any_validation(self, step: int, options: dict[str, Any]) -> None:
        args = self._args
        if self._valid_set and (step in (1, args.iters) or step % args.steps_per_eval == 0):
            own = {name: value for name, value in options.items() if name != "loop"}
            drawn = self._draw_validation(**own | {"dataset": self._valid_set})
            self._validations[step] = list(drawn)
