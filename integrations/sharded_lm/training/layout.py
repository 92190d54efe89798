"""Laying an update's sequences out over the ranks and their micro-batches.

No layout changes the result. This one puts sequences of like lengths together, so that little is
padded, and gives each micro-batch its rank's share of the tokens, so that no rank waits for long.
Every rank works out the same layout, and takes its own part.
"""

import bisect
import math
from collections.abc import Sequence as Items
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from sharded_lm.planning.micro_batches import MicroBatches, padded
from sharded_lm.rows.sequence import Sequence

# Padded tokens, and for each whether it is a target.
MicroBatch = tuple[mx.array, mx.array]


@dataclass(frozen=True)
class Layout:
    """`limit` is the most tokens in a padded row."""

    sizes: MicroBatches
    limit: int

    def deal(self, sequences: Items[Sequence], rows: int) -> list[list[list[Sequence]]]:
        """By micro-batch and then by rank, the sequences that `rows` rows of the data have.

        All ranks take as many micro-batches, so where there are too few sequences some are empty.
        """
        if not sequences:
            return []
        ordered = sorted(sequences, key=len, reverse=True)
        lengths = [padded(len(sequence), self.limit) for sequence in ordered]
        ranks = len(self.sizes.rows)
        count = min(self.sizes.count(rows), math.ceil(len(ordered) / ranks))
        while not self._cuts(lengths, count, math.inf):  # A row may have several sequences.
            count += 1
        # The lowest level at which they all find a place.
        levels = range(math.ceil(lengths[0] * len(lengths) / min(self.sizes.shares)) + 1)
        level = bisect.bisect(
            levels, False, key=lambda level: bool(self._cuts(lengths, count, level))
        )
        cuts = self._cuts(lengths, count, level) or self._cuts(lengths, count, math.inf)
        return [[ordered[cut] for cut in by_rank] for by_rank in cuts]

    def batch(self, sequences: Items[Sequence]) -> MicroBatch:
        """With no sequence, a short row with no target: a rank must still serve its shards."""
        length = padded(max(map(len, sequences), default=1), self.limit)
        tokens = np.zeros((max(1, len(sequences)), length), np.int32)
        is_target = np.zeros(tokens.shape, bool)
        for row, sequence in enumerate(sequences):
            tokens[row, : len(sequence)] = sequence.tokens
            is_target[row, : len(sequence)] = sequence.is_target
        return mx.array(tokens), mx.array(is_target)

    def _cuts(self, lengths: list[int], count: int, level: float) -> list[list[slice]]:
        """Fill each micro-batch to its rank's share of `level` tokens. Empty if some are left."""
        shares, ranks = self.sizes.shares, len(self.sizes.shares)
        fastest_first = sorted(range(ranks), key=lambda rank: -shares[rank])
        cuts = [[slice(0)] * ranks for _ in range(count)]
        start, unfilled = 0, count * ranks
        for by_rank in cuts:
            for rank in fastest_first:
                unfilled -= 1
                if start == len(lengths):
                    break
                room = min(level * shares[rank], self.sizes.rows[rank] * lengths[0])
                spare = len(lengths) - start - unfilled
                taken = max(1, min(int(room // lengths[start]), spare))
                by_rank[rank] = slice(start, start + taken)
                start += taken
        return cuts if start == len(lengths) else []
