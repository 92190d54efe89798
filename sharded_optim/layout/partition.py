"""Which elements of a piece each rank holds. Nothing else knows how they are shared out."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

# Tensors and shards start at multiples of this, because GPU kernels read aligned vectors.
ALIGNMENT = 16
# The most that one rank's share may be of another's.
WIDEST_SHARES = 1000
_SHARE_ERROR = 0.01


@dataclass(frozen=True)
class Partition:
    """How every piece is shared out. Each rank holds one run of it, in the ranks' order."""

    ranks: int
    alignment: int = ALIGNMENT
    # A piece is cut into equal slots, and each rank holds this many. Empty for one each.
    slots: tuple[int, ...] = ()

    @classmethod
    def of(cls, ranks: int, shares: Sequence[float] | None) -> "Partition":
        """With the fewest slots that are in proportion to `shares`, since each adds padding."""
        if shares is None:
            return cls(ranks)
        if len(shares) != ranks:
            raise ValueError(
                f"shares has {len(shares)} numbers, and there are {ranks} ranks. Give one for each."
            )
        ratios = [share / min(shares) for share in shares]
        if max(ratios) > WIDEST_SHARES:
            raise ValueError(
                f"No share may be over {WIDEST_SHARES} times another. Raise the least."
            )
        for least in itertools.count(1):  # The slots of the smallest share.
            exact = [ratio * least for ratio in ratios]
            if all(abs(round(count) / count - 1) <= _SHARE_ERROR for count in exact):
                break
        slots = tuple(map(round, exact))
        return cls(ranks, slots=slots if len(set(slots)) > 1 else ())

    @property
    def even(self) -> bool:
        return not self.slots

    def distinct(self) -> range:
        """The ranks that stand for all, in what they hold."""
        return range(1 if self.even else self.ranks)

    def padded(self, elements: int) -> int:
        """The size of the smallest piece that holds `elements` and gives aligned shards."""
        step = self._before(self.ranks) * self.alignment
        return max(1, -(-elements // step)) * step

    def span(self, size: int, rank: int) -> range:
        """The elements that `rank` holds of a piece of `size`."""
        slots = self._before(self.ranks)
        return range(self._before(rank) * size // slots, self._before(rank + 1) * size // slots)

    def piece_size(self, shard_size: int, rank: int) -> int:
        return shard_size * self._before(self.ranks) // (self.slots[rank] if self.slots else 1)

    def shard(self, flat: mx.array, rank: int) -> mx.array:
        """A view of `rank`'s elements of a whole piece."""
        span = self.span(flat.size, rank)
        return flat[span.start : span.stop]

    def _before(self, rank: int) -> int:
        return sum(self.slots[:rank]) if self.slots else rank
