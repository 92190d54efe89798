"""Gather and reduce-scatter, built from what a transport has, and kept in order by the chain."""

import functools
from typing import Any

import mlx.core as mx

from ..compat.graph import nearest_behind
from ..compat.history import ALL_SUM
from ..compat.scheduling import awaited, depends
from ..compat.transforms import Arrays
from ..layout.partition import Partition
from .chain import Chain
from .transport import Transport

# NCCL has no type for these, so they travel as bytes.
_AS_BYTES = (mx.bool_, mx.int16, mx.uint16, mx.complex64)


class Collectives:
    """This rank's gathers and reduce-scatters, all lazy.

    The shares, the way to scatter and whether to overlap are settled at start-up. After that only
    the chain changes. A `start_` method puts a transfer on it, and `hand_over` gives the results
    to compute. The plain methods do both.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport, self.backend, self.stream = transport, transport.backend, transport.stream
        self.rank, self.size = transport.rank(), transport.size()
        self.partition = Partition(self.size)
        self.chain = Chain(self.stream)
        self.scatter = self.backend.scatter(self.size)
        # Overlap changes the order of collectives, so all ranks do it or none. A single rank
        # has transfers only if its storage makes some.
        self.may_overlap = self.size > 1

    def share_out(self, partition: Partition) -> None:
        """Uneven shards go round the ring, because MLX's own collectives need equal parts."""
        if not partition.even and not self.backend.send:
            raise ValueError(
                f"Unequal shares need send and recv, which the {self.backend.name} backend lacks. "
                "Use ring, or leave shares unset."
            )
        self.partition = partition
        if not partition.even:
            self.scatter = "ring"

    @property
    def overlaps(self) -> bool:
        """Whether communication has a stream of its own, as it does on a Mac."""
        return self.may_overlap and mx.default_stream(mx.default_device()) != self.stream

    @property
    def turn(self) -> mx.array:
        """A scalar for compute to wait for, so that it does not run ahead of the transfers."""
        return self.chain.turn if self.overlaps else self.chain.tail

    def hand_over(self, arrays: Arrays, after: Arrays = ()) -> list[mx.array]:
        """Give compute what the transfers so far have made, once it has computed `after`.

        Those transfers run while it does, and later ones start from here. The host waits for them
        and the compute stream does not, because Metal kills a GPU that waits five seconds.
        """
        if not self.overlaps:
            return list(arrays)
        with mx.stream(self.stream):
            ready = awaited(self.chain.tail, after)
        self.chain.turn, *arrays = depends([mx.array(0), *arrays], [ready])
        self.chain.follow([self.chain.turn])
        return list(arrays)

    def await_sums(self, gradients: Arrays) -> None:
        """`chain.follow`, with the host waiting for any `all_sum` of the trainer's on the way.

        The trainer has already built the sums and what divides them. So all that we can do is to
        have a wait for the sums queued before the rest. If they cannot be found, start-up has made
        sure that they are short.
        """
        sums: list[mx.array] = []
        if self.size > 1 and self.overlaps and self.transport.shows_sums():
            # Backward hands out its gradients through `mx.depends`, so the search ends there.
            sums = nearest_behind(gradients, lambda name, _: name == ALL_SUM, before="Depends")
        if not sums:
            self.chain.follow(gradients)
            return
        with mx.stream(self.stream):
            summed: Any = mx.depends(mx.array(0), sums)
            self.chain.follow([awaited(awaited(summed, []), gradients)])

    def gather(self, shard: mx.array, label: str, dtype: mx.Dtype | None = None) -> mx.array:
        """The whole piece of which this is a shard, cast to `dtype` before it travels."""
        started = self.start_gather(shard.astype(dtype or shard.dtype), label)
        return self.hand_over([started])[0]

    def start_gather(self, shard: mx.array, label: str, equal: bool = False) -> mx.array:
        """`gather`, for the caller to hand over. With `equal`, the shares do not apply."""
        if self.size == 1:
            return self.start_local([shard])[0] if self.may_overlap else self.chain.enter(shard)
        size = shard.size * self.size if equal else self.partition.piece_size(shard.size, self.rank)
        self.chain.note("gather", label, size, shard.dtype)
        gather = self._all_gather if equal or self.partition.even else self._gather_around_ring
        with mx.stream(self.stream):
            return self.chain.leave(gather(self.chain.enter(shard)))

    def start_local(self, arrays: Arrays) -> list[mx.array]:
        """Slow work of this rank alone, which takes its turn on the chain as a transfer does."""
        with mx.stream(self.stream):
            link, *arrays = depends([mx.array(0), *arrays], [self.chain.tail])
        self.chain.follow([link])
        return list(arrays)

    def table(self, report: mx.array, label: str) -> mx.array:
        """Every rank's `report`, a row each."""
        (rows,) = self.hand_over([self.start_gather(report, label, equal=True)])
        return rows.reshape(self.size, -1)

    def reduce_scatter(self, flat: mx.array, label: str) -> mx.array:
        """This rank's shard of the sum of `flat` over the ranks."""
        return functools.reduce(mx.add, self.hand_over(self.start_reduce_scatter(flat, label)))

    def start_reduce_scatter(self, flat: mx.array, label: str) -> list[mx.array]:
        """The terms of `reduce_scatter`, for the caller to hand over and then to add."""
        if self.size == 1:
            return [self.chain.leave(flat)]
        self.chain.note("reduce-scatter", label, flat.size, flat.dtype)
        rank, shard_of = self.rank, self.partition.shard
        overlaps = self.overlaps  # Asked here, since it depends on the current stream.
        with mx.stream(self.stream):
            flat = self.chain.enter(flat)
            if self.scatter == "native":
                terms = [self.transport.collective("sum_scatter", flat)]
            elif self.scatter == "swap":
                swapped = self._all_gather(shard_of(flat, 1 - rank))
                terms = [shard_of(swapped, 1 - rank), shard_of(flat, rank)]
            elif self.scatter == "ring":
                terms = self._sum_around_ring(flat)
            else:
                terms = [mx.contiguous(shard_of(self.transport.collective("all_sum", flat), rank))]
            if not overlaps:  # Added on the chain, so that `flat` is freed before the next.
                terms = [functools.reduce(mx.add, terms)]
            return [self.chain.leave(terms[0]), *terms[1:]]

    def exchange(self, flat: mx.array) -> mx.array:
        """Every rank's `flat`, stacked. Off the chain: evaluate it at once."""
        with mx.stream(self.stream):
            return (flat if self.size == 1 else self._all_gather(flat)).reshape(self.size, -1)

    def broadcast(self, flat: mx.array) -> mx.array:
        """Rank 0's `flat`, bit for bit. Off the chain: evaluate it at once."""
        if self.size == 1:
            return flat
        with mx.stream(self.stream):
            raw = flat.view(mx.uint8) if self.rank == 0 else mx.zeros(flat.nbytes, mx.uint8)
            return self.transport.collective("all_sum", raw).view(flat.dtype)

    def _all_gather(self, flat: mx.array) -> mx.array:
        if flat.dtype in _AS_BYTES:
            return self._all_gather(flat.view(mx.uint8)).view(flat.dtype)
        return self.transport.collective("all_gather", flat)

    def _gather_around_ring(self, shard: mx.array) -> mx.array:
        size = self.partition.piece_size(shard.size, self.rank)
        parts = {self.rank: shard}
        for hop in range(1, self.size):
            owner = (self.rank - hop) % self.size
            shard = self._hop(shard, len(self.partition.span(size, owner)))
            parts[owner] = shard
        return mx.concatenate([parts[rank] for rank in range(self.size)])

    def _sum_around_ring(self, flat: mx.array) -> list[mx.array]:
        """Each shard's partial sum travels once round the ring, and ends on its own rank."""
        partial = self.partition.shard(flat, (self.rank - 1) % self.size)
        for hop in range(1, self.size):
            mine = self.partition.shard(flat, (self.rank - 1 - hop) % self.size)
            received = self._hop(partial, mine.size)
            partial = received + mine
        return [received, mine]

    def _hop(self, outgoing: mx.array, size: int) -> mx.array:
        """Send to the right, and receive `size` elements from the left."""
        right = (self.rank + 1) % self.size
        # A send blocks until it is received, so even ranks send first and odd ones second.
        if self.rank % 2 == 0:
            return self._receive(size, after=self.transport.send(outgoing, right))
        received = self._receive(size, after=outgoing)
        sent = self.transport.send(depends([outgoing], [received])[0], right)
        return depends([received], [sent])[0]

    def _receive(self, size: int, after: mx.array) -> mx.array:
        # `recv` has no inputs. It runs after `after` only because of how MLX walks a graph, which
        # the self-test proves before training.
        received = self.transport.recv((size,), after.dtype, (self.rank - 1) % self.size)
        return depends([received], [after])[0]
