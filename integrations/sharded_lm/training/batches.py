"""What each micro-batch counts for: nothing with no target, and its tokens under row shares."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tuner.trainer import default_loss

from sharded_lm.head.loss import loss as chunked_loss
from sharded_lm.training.position import Batches

# As mlx-lm pads.
_PAD = 32


def _targets(tokens: mx.array, lengths: np.ndarray) -> np.ndarray:
    """For each row, the tokens that `default_loss` counts."""
    last = np.minimum(lengths[:, 1], tokens.shape[1] - 1)
    counts: np.ndarray = np.maximum(0, last - np.maximum(lengths[:, 0], 1) + 1)
    return counts


def _weighted(loss: Callable[..., Any], model: Any, *batch: mx.array) -> tuple[mx.array, mx.array]:
    value, count = loss(model, *batch[:-1])
    return value * batch[-1], count * (batch[-1] > 0)


class Weighing:
    """Adds a weight to each batch, for `loss` to apply. `rows` are those of row shares."""

    def __init__(
        self, loss: Callable[..., Any], inner: Batches, rank: int, rows: Sequence[int] | None
    ) -> None:
        self._rank, self._rows = rank, rows
        # Another loss may count other tokens, so its batches are left alone unless we must.
        self._active = bool(rows) or loss in (default_loss, chunked_loss)
        self.loss = partial(_weighted, loss) if self._active else loss
        # With row shares every rank draws the whole batch, and so knows its tokens.
        self.draw: Batches = (lambda **k: inner(**k | {"comm_group": None})) if rows else inner
        # For each training batch since the last report, whether it counted.
        self.counted: list[bool] = []
        # This rank's training rows that had no target, in one pass over the data.
        self.empty_rows = 0

    def evaluation(self, **options: Any) -> Iterator[Any]:
        """The trainer weights these losses by their tokens itself."""
        for batch in self.draw(**options):
            yield self._weigh(batch, training=False) if self._active else batch

    def training(
        self,
        batches: Iterator[Any],
        accumulation: int,
        count_only: Callable[[float], None],
        one_pass: float,
    ) -> Iterator[Any]:
        missing = 0
        for index, batch in enumerate(batches):
            self.counted.append(True)
            before = self.empty_rows
            batch = self._weigh(batch, training=True) if self._active else batch
            self.empty_rows = self.empty_rows if index < one_pass else before
            missing = (missing if index % accumulation else 0) + (not self.counted[-1])
            count_only(1 - missing / accumulation)
            yield batch

    def _weigh(self, batch: Any, training: bool) -> tuple[mx.array, ...]:
        if len(batch) != 2 or np.shape(batch[1]) != (len(batch[0]), 2):
            raise ValueError(
                "Each batch must be tokens and an (offset, length) for each row, as mlx-lm's own "
                "iterate_batches gives them. Change yours, or leave row_shares unset."
            )
        tokens, lengths = batch[0], np.array(batch[1])
        total = _targets(tokens, lengths).sum()
        if self._rows:
            start = sum(self._rows[: self._rank])
            mine = slice(start, start + self._rows[self._rank])
            lengths = lengths[mine]
            tokens = tokens[mine, : 1 + _PAD * -(-int(lengths[:, 1].max()) // _PAD)]
        own = _targets(tokens, lengths)
        weight = float(own.any())
        if training:
            self.counted[-1] = bool(total)
            self.empty_rows += int((own == 0).sum())
            weight *= len(self._rows) * own.sum() / max(total, 1) if self._rows else 1
        # A mean over no targets is NaN, whatever its weight, so one is made up.
        return (
            tokens,
            mx.array(lengths if weight else np.ones_like(lengths)),
            mx.array(float(weight)),
        )
