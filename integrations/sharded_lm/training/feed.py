"""What the trainer is given to step on: its batches, and the loss that goes with them."""

import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from sharded_lm.compat.validation import ending_in_a_meeting, limited
from sharded_lm.training import display
from sharded_lm.training.batches import Weighing
from sharded_lm.training.folding import Folding, why_not_folded
from sharded_lm.training.position import Position
from sharded_optim.integration import Handle


class Finished(Exception):
    """Leaves the trainer before its final save, which would write placeholders."""


def fold_size(handle: Handle, stock: Mapping[str, Any], most: int | None) -> int:
    """All ranks: how many micro-batches go through a unit together. `stock` is for the trainer."""
    accumulation: int = stock["args"].grad_accumulation_steps
    most = min(most or accumulation, accumulation)
    # Where nothing moves, folding would only take memory.
    if most == 1 or not handle.tile_tokens or not handle.moves_in_each_pass():
        return 1
    own = why_not_folded(stock["model"], stock["loss"])
    if why := next(filter(None, handle.cluster.share("starting to train", own)), ""):
        display.say("note", f"each micro-batch moves the weights again, because {why}")
        return 1
    return most


class Feed:
    """For one call of the trainer, with these `args`."""

    def __init__(
        self, handle: Handle, args: Any, weighing: Weighing, position: Position, fold: int
    ) -> None:
        self.weighing, self.loss = weighing, weighing.loss
        self._handle, self.args, self._position = handle, args, position
        self._folding: Folding | None = None
        validation = limited(weighing.evaluation, args.val_batches)
        if fold > 1:
            self._folding = Folding(args, fold, weighing.loss, validation, position.valid_set)
            self.loss, validation = self._folding.loss, self._folding.validation
        self._validation = ending_in_a_meeting(validation, handle.cluster)

    @property
    def folds(self) -> bool:
        return self._folding is not None

    def computed(self, step: int) -> int:
        """After this step: how many steps' micro-batches have been computed."""
        return self._folding.computed if self._folding else step

    def batches(self, **options: Any) -> Iterator[Any]:
        return self._training(options) if options.get("loop") else self._validation(**options)

    def _training(self, options: dict[str, Any]) -> Iterator[Any]:
        rows, weighing = options["dataset"], self.weighing
        one_pass = len(rows) // self.args.batch_size if isinstance(rows, Sized) else math.inf
        weighed = weighing.weighed(self._position.batches(weighing.draw, **options), one_pass)
        if self._folding:
            weighed = self._folding.training(weighed, options)
        accumulation = self.args.grad_accumulation_steps
        yield from weighing.for_steps(weighed, accumulation, self._handle.count_only)
        raise Finished
