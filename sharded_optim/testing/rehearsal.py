"""One process plays rank 0 of many, to measure a cluster's memory on one machine."""

import contextlib
from collections.abc import Callable, Iterator

import mlx.core as mx

from ..distributed.backends import Backend, Group
from ..errors import warn
from .double import Double, answering, check_ranks


class _Rehearsal(Double):
    """Answers as if every rank had sent what this one did, in buffers of the true sizes."""

    def collective(self, name: str, x: mx.array) -> mx.array:
        if name == "all_gather":
            rows = mx.contiguous(mx.broadcast_to(x, (self.size(), *x.shape)))
            return rows.reshape(-1, *x.shape[1:])
        if name == "sum_scatter":
            return x[: x.shape[0] // self.size()] * self.size()
        return x * self.size() if name == "all_sum" else x

    def send(self, x: mx.array, dst: int) -> mx.array:
        return x

    def recv(self, shape: tuple[int, ...], dtype: mx.Dtype, src: int) -> mx.array:
        return mx.zeros(shape, dtype)

    def has_summed(self, array: mx.array) -> bool:
        return True  # Our all_sum leaves no mark in the graph, and most loops do average.

    def check_values(self, check: Callable[[], None]) -> None:
        """The values mean nothing, so no verdict on them would."""

    def before_save(self) -> None:
        warn("This is a rehearsal, so what is saved is meaningless. Save to a scratch folder.")


@contextlib.contextmanager
def rehearse(ranks: int) -> Iterator[Group]:
    """Play rank 0 of `ranks` on the ring backend: true shapes and memory, meaningless values."""
    check_ranks(ranks)
    group = _Rehearsal(0, ranks, Backend("rehearsal", send=True))
    with answering(lambda: group):
        yield group
