"""What each micro-batch counts for: nothing with no target, and its tokens under row shares."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.tuner.trainer import default_loss

from sharded_lm.head.loss import loss as chunked_loss
from sharded_lm.training.position import Batches

# mlx-lm pads a batch to one more than a multiple of this.
_PAD = 32


class Weighed(NamedTuple):
    batch: Any
    counts: bool  # Whether it has a target.


def _targets(tokens: mx.array, lengths: np.ndarray) -> np.ndarray:
    """For each row, the tokens that `default_loss` counts."""
    last = np.minimum(lengths[:, 1], tokens.shape[1] - 1)
    counts: np.ndarray = np.maximum(0, last - np.maximum(lengths[:, 0], 1) + 1)
    return counts


def _weighted(loss: Callable[..., Any], model: Any, *batch: mx.array) -> tuple[mx.array, mx.array]:
    *inputs, weight = batch
    value, count = loss(model, *inputs)
    return value * weight, count * (weight > 0)


def _draw_whole(inner: Batches, **options: Any) -> Iterator[Any]:
    """The batches of all ranks together: with no group, mlx-lm does not split them."""
    return inner(**options | {"comm_group": None})


class Weighing:
    """Adds a weight to each batch, for `loss` to apply. Under row shares, `rows` has each rank's.

    As training batches pass, it fills `counted` and raises `empty_rows`. Reports read both, and
    empty the first.
    """

    def __init__(
        self, loss: Callable[..., Any], inner: Batches, rank: int, rows: Sequence[int] | None
    ) -> None:
        self._rank = rank
        self._rows = rows
        # Another loss may count other tokens, so its batches are left alone unless we must.
        self._active = bool(rows) or loss in (default_loss, chunked_loss)
        self.loss = partial(_weighted, loss) if self._active else loss
        # With row shares every rank draws the whole batch, and so knows its tokens.
        self.draw: Batches = partial(_draw_whole, inner) if rows else inner
        # For each training batch since the last report, whether it counted.
        self.counted: list[bool] = []
        # This rank's training rows that had no target, in one pass over the data.
        self.empty_rows = 0

    def evaluation(self, **options: Any) -> Iterator[Any]:
        """The trainer weights these losses by their tokens itself."""
        for batch in self.draw(**options):
            if not self._active:
                yield batch
                continue
            tokens, lengths = self._own_rows(*_unpacked(batch))
            yield _with_weight(tokens, lengths, float(_targets(tokens, lengths).any()))

    def weighed(self, batches: Iterator[Any], one_pass: float) -> Iterator[Weighed]:
        """The training batches. The first `one_pass` of them make one pass over the data."""
        for index, batch in enumerate(batches):
            counts = True
            if self._active:
                batch, counts, empty_rows = self._weigh(batch)
                if index < one_pass:
                    self.empty_rows += empty_rows
            yield Weighed(batch, counts)

    def for_steps(
        self, weighed: Iterator[Weighed], accumulation: int, count_only: Callable[[float], None]
    ) -> Iterator[Any]:
        """`count_only` is told which share of the current update's micro-batches have a target."""
        missing = 0
        for index, (batch, counts) in enumerate(weighed):
            self.counted.append(counts)
            if index % accumulation == 0:
                missing = 0
            if not counts:
                missing += 1
            count_only(1 - missing / accumulation)
            yield batch

    def _weigh(self, batch: Any) -> tuple[tuple[mx.array, ...], bool, int]:
        """This rank's weighted batch, whether the drawn one has a target, and our empty rows."""
        tokens, lengths = _unpacked(batch)
        total = _targets(tokens, lengths).sum()
        tokens, lengths = self._own_rows(tokens, lengths)
        own = _targets(tokens, lengths)
        if not own.any():
            weight = 0.0
        elif self._rows:
            # The ranks' gradients are averaged, and this makes that the mean over all targets.
            weight = float(len(self._rows) * own.sum() / total)
        else:
            weight = 1.0
        return _with_weight(tokens, lengths, weight), bool(total), int((own == 0).sum())

    def _own_rows(self, tokens: mx.array, lengths: np.ndarray) -> tuple[mx.array, np.ndarray]:
        """Under row shares, this rank's rows of a whole batch, padded only as far as they need."""
        if not self._rows:
            return tokens, lengths
        start = sum(self._rows[: self._rank])
        mine = slice(start, start + self._rows[self._rank])
        longest = int(lengths[mine, 1].max())
        return tokens[mine, : 1 + _PAD * math.ceil(longest / _PAD)], lengths[mine]


def _unpacked(batch: Any) -> tuple[mx.array, np.ndarray]:
    if len(batch) != 2 or np.shape(batch[1]) != (len(batch[0]), 2):
        raise ValueError(
            "Each batch must be tokens and an (offset, length) for each row, as mlx-lm's own "
            "iterate_batches gives them. Change yours, or leave row_shares unset."
        )
    return batch[0], np.array(batch[1])


def _with_weight(tokens: mx.array, lengths: np.ndarray, weight: float) -> tuple[mx.array, ...]:
    if not weight:
        # A mean over no targets is NaN, whatever its weight, so one is made up.
        lengths = np.ones_like(lengths)
    return tokens, mx.array(lengths), mx.array(weight)
