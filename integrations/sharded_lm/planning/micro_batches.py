"""How large a micro-batch may be on each rank. A run keeps to this, and a plan counts on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# As in mlx-lm, a batch is padded to one more than a multiple of this, so that shapes recur.
PAD = 32


def padded(length: int, limit: int) -> int:
    return min(limit, 1 + PAD * math.ceil(length / PAD))


@dataclass(frozen=True)
class MicroBatches:
    # By rank: its share of the work, and how many of the longest rows it takes at once.
    shares: tuple[float, ...]
    rows: tuple[int, ...]

    @classmethod
    def of(
        cls,
        batch_size: int,
        ranks: int,
        row_shares: Sequence[float] | None,
        most_rows: int | None = None,
    ) -> "MicroBatches":
        """Each rank's part of a batch, rounded up, unless only `most_rows` fit."""
        weights = row_shares or [1] * ranks
        shares = tuple(weight / sum(weights) for weight in weights)
        parts = (max(1, math.ceil(round(batch_size * share, 6))) for share in shares)
        return cls(shares, tuple(min(part, most_rows or part) for part in parts))

    def count(self, rows: int) -> int:
        """How many each rank takes for so many rows in all."""
        return math.ceil(rows / sum(self.rows))
