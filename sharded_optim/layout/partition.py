"""Which elements of a piece each rank holds. Nothing else knows that the shares are equal."""

from dataclasses import dataclass

import mlx.core as mx

# Tensors and shards start at multiples of this, because GPU kernels read aligned vectors.
ALIGNMENT = 16


@dataclass(frozen=True)
class Partition:
    ranks: int
    alignment: int = ALIGNMENT

    def padded(self, elements: int) -> int:
        """The size of the smallest piece that holds `elements` and gives aligned shards."""
        step = self.ranks * self.alignment
        return max(1, -(-elements // step)) * step

    def span(self, size: int, rank: int) -> range:
        """The elements that `rank` holds of a piece of `size`."""
        return range(rank * size // self.ranks, (rank + 1) * size // self.ranks)

    def shard(self, flat: mx.array, rank: int) -> mx.array:
        """A view of `rank`'s elements of a whole piece."""
        span = self.span(flat.size, rank)
        return flat[span.start : span.stop]
