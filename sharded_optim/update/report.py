"""What each rank tells the others in an update's one collective."""

from typing import NamedTuple

import mlx.core as mx

from ..distributed.collectives import Collectives


class Report(NamedTuple):
    """One rank's, or, from `exchange`, all ranks' with a row for each."""

    # The squared norm of its shards of the resident weights' gradients.
    resident_square: mx.array
    # Whether the loop did more to the placeholders' gradients than scale them.
    mistreated: mx.array
    # A number that depends on this rank's own gradients.
    fingerprint: mx.array
    # The share of its micro-batches that count.
    counted: mx.array
    # For each placeholder, the factor that the loop applied.
    factors: mx.array
    # Values of gradients that the loop has averaged, which must be the same on every rank.
    samples: mx.array

    def exchange(self, comm: Collectives) -> "Report":
        flat = mx.concatenate([field.astype(mx.float32).reshape(-1) for field in self])
        table = comm.table(flat, "update")
        fields = []
        start = 0
        for field in self:
            fields.append(table[:, start : start + field.size].reshape(comm.size, *field.shape))
            start += field.size
        return Report(*fields)
