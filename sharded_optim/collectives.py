"""The only caller of `mx.distributed`'s operations.

Collectives match by order alone, and MLX does not evaluate in call order. So every one that
goes into a graph hangs on one chain of `mx.depends`, on one stream.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .backends import Group, backend_of
from .workarounds import row

# NCCL has no type for these, so they travel as bytes.
_AS_BYTES = (mx.bool_, mx.int16, mx.uint16, mx.complex64)
_SHORTCUT = 16


def depends(arrays: Sequence[mx.array], on: Sequence[mx.array]) -> list[mx.array]:
    """`arrays`, available only after `on`. No gradient flows into `on`."""
    pinned: Any = mx.depends(list(arrays), [mx.stop_gradient(a) for a in on])
    return list(pinned)


class Collectives:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.backend = backend_of(group)
        self.scatter = self.backend.scatter(self.size)
        self.simulated = hasattr(group, "backend")
        on_gpu = self.backend.on_gpu and not self.simulated
        self.stream = mx.default_stream(mx.Device(mx.gpu if on_gpu else mx.cpu))
        # Overlap changes the order of collectives, so all ranks do it or none.
        self.may_overlap = self.size > 1
        self.tail = mx.array(0)
        # A hash of the collectives issued since the ranks last compared it, 0 for none.
        self.schedule = 0

    @property
    def tail(self) -> mx.array:
        """A scalar that is available only after every collective issued so far."""
        return self._tail

    @tail.setter
    def tail(self, link: mx.array) -> None:
        self._tail, self._length, self._marks = link, 0, list[mx.array]()

    @property
    def overlaps(self) -> bool:
        """Whether communication has a stream of its own, as it does on a Mac."""
        return self.may_overlap and mx.default_stream(mx.default_device()) != self.stream

    def follow(self, arrays: Sequence[mx.array]) -> None:
        """Put later collectives after `arrays`."""
        with mx.stream(self.stream):
            self._extend(depends([self.tail], arrays or [self.tail])[0])

    def gather(self, shard: mx.array, label: str, dtype: mx.Dtype | None = None) -> mx.array:
        """Every rank's flat `shard`, end to end, cast to `dtype` before it travels."""
        dtype = dtype or shard.dtype
        if self.size == 1:
            return self._enter(shard).astype(dtype)
        self._note("gather", label, shard.size, dtype)
        with mx.stream(self.stream):
            return self._leave(self._all_gather(self._enter(shard).astype(dtype)))

    def reduce_scatter(self, flat: mx.array, label: str) -> mx.array:
        """This rank's shard of the sum of `flat` over the ranks."""
        if self.size == 1:
            return self._leave(flat)
        self._note("reduce-scatter", label, flat.size, flat.dtype)
        with mx.stream(self.stream):
            flat = self._enter(flat)
            if self.scatter == "native":
                shard = mx.distributed.sum_scatter(flat, group=self.group, stream=self.stream)
            elif self.scatter == "swap":
                halves = flat.reshape(2, -1)
                swapped = self._all_gather(row(halves, 1 - self.rank)).reshape(2, -1)
                shard = row(halves, self.rank) + row(swapped, 1 - self.rank)
            elif self.scatter == "ring":
                shard = self._around_ring(flat.reshape(self.size, -1))
            else:
                shard = mx.contiguous(row(self._all_sum(flat).reshape(self.size, -1), self.rank))
            return self._leave(shard)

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
            return self._all_sum(raw).view(flat.dtype)

    def _note(self, *what: object) -> None:
        self.schedule = zlib.crc32(repr(what).encode(), self.schedule) or 1

    def _enter(self, array: mx.array) -> mx.array:
        # `mx.depends` runs on the stream of its first input, which must not be the GPU's.
        return depends([self.tail, mx.stop_gradient(array)], [self.tail])[1]

    def _leave(self, array: mx.array) -> mx.array:
        # The link is a sibling of the result, so the chain never keeps a large buffer alive.
        link, array = depends([self.tail, mx.stop_gradient(array)], [self.tail])
        self._extend(link)
        return array

    def _extend(self, link: mx.array) -> None:
        """Make `link` the tail. Now and then, add shortcuts to earlier links, furthest first.

        MLX walks graphs recursively, and a large model's chain would overflow its stack.
        """
        self._length += 1
        if self._length % _SHORTCUT == 0:
            # A binary counter: a mark stands for 1, 2, 4... runs of links.
            count = self._length // _SHORTCUT
            (link,) = depends([mx.array(0)], [*self._marks, link])
            self._marks = [*self._marks[: count.bit_count() - 1], link]
        self._tail = link

    def _all_gather(self, flat: mx.array) -> mx.array:
        if flat.dtype in _AS_BYTES:
            return self._all_gather(flat.view(mx.uint8)).view(flat.dtype)
        return mx.distributed.all_gather(flat, group=self.group, stream=self.stream)

    def _all_sum(self, flat: mx.array) -> mx.array:
        return mx.distributed.all_sum(flat, group=self.group, stream=self.stream)

    def _around_ring(self, chunks: mx.array) -> mx.array:
        where: dict[str, Any] = {"group": self.group, "stream": self.stream}
        left, right = (self.rank - 1) % self.size, (self.rank + 1) % self.size

        def receive(after: mx.array) -> mx.array:
            # `recv` has no inputs. It runs after `after` only because of how MLX walks a
            # graph, which the self-test proves before training.
            message = mx.distributed.recv(chunks.shape[1:], chunks.dtype, left, **where)
            return depends([message], [after])[0]

        partial = row(chunks, left)
        for hop in range(self.size - 1):
            # A send blocks until it is received, so even ranks send first and odd ones second.
            if self.rank % 2:
                received = receive(partial)
                sent = mx.distributed.send(depends([partial], [received])[0], right, **where)
                (received,) = depends([received], [sent])
            else:
                received = receive(mx.distributed.send(partial, right, **where))
            partial = received + row(chunks, (left - hop - 1) % self.size)
        return partial
