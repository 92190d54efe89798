"""Laying an update out over the ranks and their micro-batches.

No layout changes the result. This one puts sequences together that have like lengths, or that start
alike, and gives each rank its share of the work, so that none waits for long. Every rank works out
the same layout, and takes its own part.
"""

import bisect
import math
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from sharded_lm.rows.sequence import Bundle
from sharded_lm.rows.sizes import Prices, Size, padded, shared_inputs

_LEVELS = 512


class Part(NamedTuple):
    """One rank's micro-batch."""

    bundles: list[Bundle]
    size: Size


# By micro-batch and then by rank. All ranks take as many, so some parts may be empty.
Dealt = list[list[Part]]


class _Item(NamedTuple):
    bundle: Bundle
    size: Size
    # The inputs that it has in common with the item before it.
    shared: int


def rows_by_rank(
    batch_size: int, shares: Items[float], most_rows: int | None = None
) -> tuple[int, ...]:
    """Each rank's part of a batch, rounded up, unless only `most_rows` fit."""
    parts = (max(1, math.ceil(round(batch_size * share / sum(shares), 6))) for share in shares)
    return tuple(min(part, most_rows or part) for part in parts)


@dataclass(frozen=True)
class Layout:
    """A rank's micro-batch has at most the places of its `rows` of the longest sequence."""

    prices: Prices
    # The most tokens in a padded row.
    limit: int
    # By rank.
    shares: Items[float]
    rows: Items[int]
    # If a plan has made room for the data's longest row: its padded inputs. Otherwise each
    # update's longest counts, as in mlx-lm.
    longest: int = 0
    # By rank, if a plan has found that no heavier micro-batch would fit.
    most_loads: Items[float] = ()
    # Whether more micro-batches than memory needs are worth taking, to spare padding.
    may_split: bool = False

    def deal(self, bundles: Items[Bundle]) -> Dealt:
        if not bundles:
            return []
        by_length = self._items(sorted(bundles, key=lambda b: max(map(len, b)), reverse=True))
        longest = max(self.longest, by_length[0].size.length)
        best = self._quickest(by_length, longest)
        if self.prices.spares and len(best) * len(self.rows) > 1:
            by_start = self._items(sorted(bundles, key=lambda b: b[0].tokens.tobytes()))
            if sum(i.shared for i in by_start) > sum(i.shared for i in by_length):
                best = min(best, self._quickest(by_start, longest), key=self.time_of)
        return best

    def part_of(self, bundles: list[Bundle]) -> Part:
        size = Size()
        for item in self._items(bundles):
            size = size.plus(item.size, item.shared)
        return Part(bundles, size)

    def time_of(self, dealt: Dealt) -> float:
        """In the prices' unit. At each micro-batch the ranks wait for the slowest."""
        return sum(
            max(map(self._time, range(len(parts)), (p.size for p in parts))) for parts in dealt
        )

    def _time(self, rank: int, size: Size) -> float:
        return (self.prices.work(size) + self.prices.start) * max(self.shares) / self.shares[rank]

    def _items(self, bundles: list[Bundle]) -> list[_Item]:
        items: list[_Item] = []
        for bundle in bundles:
            size = Size()
            shared = [0, *(shared_inputs(*pair) for pair in pairwise(bundle))]
            for sequence, own in zip(bundle, shared):
                length = padded(len(sequence), self.limit) - 1
                size = size.plus(Size(1, length, len(sequence) - 1, sequence.targets), own)
            before = shared_inputs(items[-1].bundle[0], bundle[0]) if items else 0
            items.append(_Item(bundle, size, before))
        return items

    def _quickest(self, items: list[_Item], longest: int) -> Dealt:
        ranks = len(self.rows)
        count = math.ceil(len(list(self._parts(items, longest, math.inf, 0))) / ranks)
        best = self._evenly(items, longest, count)
        while self.may_split and count * ranks < len(items):
            count += max(1, count // 4)
            more = self._evenly(items, longest, count)
            if self.time_of(more) >= self.time_of(best):
                break
            best = more
        return best

    def _evenly(self, items: list[_Item], longest: int, count: int) -> Dealt:
        """In `count` micro-batches, filled to the lowest level of time at which all fit."""
        ranks = len(self.rows)
        wanted = count * ranks
        parts = list(self._parts(items, longest, math.inf, wanted))
        highest = max(self._time(rank, part.size) for rank, part in parts)

        def at(step: int) -> list[tuple[int, Part]]:
            return list(self._parts(items, longest, highest * step / _LEVELS, wanted))

        if wanted > 1:
            lowest = bisect.bisect(range(_LEVELS), False, key=lambda step: len(at(step)) <= wanted)
            parts = at(lowest) if lowest < _LEVELS else parts
        dealt = [[Part([], Size())] * ranks for _ in range(math.ceil(len(parts) / ranks))]
        for index, (rank, part) in enumerate(parts):
            dealt[index // ranks][rank] = part
        return dealt

    def _parts(
        self, items: list[_Item], longest: int, level: float, wanted: int
    ) -> Iterator[tuple[int, Part]]:
        """Each with its rank. Until there are as many as `wanted`, an item is left for each."""
        fastest_first = sorted(range(len(self.rows)), key=lambda rank: -self.shares[rank])
        start = made = 0
        while start < len(items):
            rank = fastest_first[made % len(fastest_first)]
            made += 1
            size, stop = items[start].size, start + 1
            while stop < len(items) - max(0, wanted - made):
                more = size.plus(items[stop].size, items[stop].shared)
                fits = more.places <= self.rows[rank] * longest
                fits &= not self.most_loads or self.prices.load(more) <= self.most_loads[rank]
                if not fits or self._time(rank, more) > level:
                    break
                size, stop = more, stop + 1
            yield rank, Part([item.bundle for item in items[start:stop]], size)
            start = stop
