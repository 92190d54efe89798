"""Making `mx.distributed` answer for a double, for the length of a block."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import mlx.core as mx

from ..distributed.transport import Transport


class Double(Transport):
    """A transport that also serves as a group. A wait that could never end raises at once."""

    can_hang = False

    def split(self, color: int, key: int = -1) -> "Double":
        raise RuntimeError("A test double of a group cannot be split.")


def check_ranks(ranks: int) -> None:
    if not isinstance(ranks, int) or isinstance(ranks, bool) or ranks < 1:
        raise ValueError(f"The number of ranks must be a whole number from 1, not {ranks!r}.")


@contextlib.contextmanager
def answering(current: Callable[[], Double]) -> Iterator[None]:
    def collective(name: str) -> Callable[..., mx.array]:
        def run(x: Any, *, group: Any = None, stream: Any = None) -> mx.array:
            x = x if isinstance(x, mx.array) else mx.array(x)
            double = current()
            return x if double.size() == 1 else double.collective(name, x)

        return run

    names = ("all_sum", "all_max", "all_min", "all_gather", "sum_scatter")
    functions: dict[str, Any] = {name: collective(name) for name in names} | {
        "init": lambda *_, **__: current(),
        "is_available": lambda *_, **__: True,
        "send": lambda x, dst, **_: current().send(x, dst),
        "recv": lambda shape, dtype, src, **_: current().recv(tuple(shape), dtype, src),
        "recv_like": lambda x, src, **_: current().recv(tuple(x.shape), x.dtype, src),
    }
    with mock.patch.multiple(mx.distributed, **functions):
        yield
