"""A unit's whole weights, from the sources of its buckets."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from ..compat.scheduling import depends
from ..compat.transforms import Arrays
from ..distributed.collectives import Collectives
from ..state.sources import Source, Wholes
from ..state.sync import StepSync


def fetch_unit(
    sources: Sequence[Source],
    comm: Collectives,
    sync: StepSync,
    after: mx.array | None,
    hand_over: Callable[[Arrays, Arrays], list[mx.array]],
) -> Wholes:
    """`after` is the unit's input. Where transfers overlap compute, they do not wait for it."""
    wholes: Wholes = {}
    for source in sources:
        if not source.moves:
            wholes |= source.finish([])
    moving = [source for source in sources if source.moves]
    if not moving:
        return wholes

    inputs = [] if after is None else [after]
    if inputs and not comm.overlaps:
        comm.chain.follow(inputs)
    started = [source.start(sync) for source in moving]
    arrays = [array for own in started for array in own]
    if len(arrays) > 1 and not comm.overlaps:
        # All pieces must travel, also where this rank's graph uses only some.
        arrays = depends(arrays, [comm.chain.tail])
    arrived = iter(hand_over(arrays, inputs))
    for source, own in zip(moving, started):
        wholes |= source.finish([next(arrived) for _ in own])
    return wholes
