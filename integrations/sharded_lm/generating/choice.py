"""Choosing the layers that stay in memory, so that a token reads the least."""

from collections.abc import Sequence
from typing import NamedTuple


class Cost(NamedTuple):
    """A layer's bytes: in all, held during a call if it is not kept, and read for each token."""

    whole: int
    held: int
    read: int


def least_room(costs: Sequence[Cost]) -> int:
    """The room that is needed if as much as possible is read from the disk."""
    return min(window + _bytes(costs, _wider(costs, window)) for window in _windows(costs))


def choose(costs: Sequence[Cost], room: int) -> set[int]:
    """The indices of the layers to keep, in `room` bytes, which is at least `least_room`.

    A part of the room is a window, through which the other layers pass. Keeping the largest
    layers makes that smaller, so each size of window is tried.
    """
    # A dense layer saves all its bytes for each token, experts a part, and an embedding a row.
    order = sorted(
        range(len(costs)), key=lambda i: (-costs[i].read / costs[i].whole, -costs[i].whole)
    )
    choices = []
    for window in _windows(costs):
        kept = _wider(costs, window)
        left = room - window - _bytes(costs, kept)
        if left < 0:
            continue
        for index in order:
            if index not in kept and costs[index].whole <= left:
                kept.add(index)
                left -= costs[index].whole
        choices.append(kept)
    return max(choices, key=lambda kept: (sum(costs[i].read for i in kept), _bytes(costs, kept)))


def _windows(costs: Sequence[Cost]) -> list[int]:
    return sorted({0, *(cost.held for cost in costs)})


def _wider(costs: Sequence[Cost], window: int) -> set[int]:
    return {index for index, cost in enumerate(costs) if cost.held > window}


def _bytes(costs: Sequence[Cost], indices: set[int]) -> int:
    return sum(costs[index].whole for index in indices)
