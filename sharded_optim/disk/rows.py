"""Reading from an embedding on disk only the rows that a batch looks up.

A compiled step learns its tokens only when it is called. So its graph takes the rows from a
constant buffer, and it leaves the tokens in its state. They are read, and the buffer is filled,
after the call has returned and before it is evaluated.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..compat.transforms import listening_tuple, tracing
from ..distributed.cluster import Cluster
from ..layout.pieces import Tensor
from .frozen import Frozen


class _Buffers(NamedTuple):
    frozen: Frozen
    tables: tuple[Tensor, ...]
    arrays: list[mx.array]


def _width(table: Tensor) -> int:
    return math.prod(table.shape[1:]) * table.dtype.size


def _as_rows(raw: mx.array, table: Tensor) -> mx.array:
    return raw.view(table.dtype).reshape(raw.shape[0], *table.shape[1:])


def read_now(frozen: Frozen, tables: Sequence[Tensor], indices: mx.array) -> list[mx.array]:
    """`table[indices]` for each of `tables`, where `indices` is a vector with a value."""
    wanted = np.array(indices).astype(np.int64)
    return [_as_rows(frozen.rows(table, wanted, _width(table)), table) for table in tables]


class Rows:
    """A trace calls `read_later`, and `fill` follows each call of what it traced."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Traces share buffers, whose lengths are powers of two, because each padded length of a
        # batch is a trace of its own.
        self._buffers: dict[tuple[tuple[Tensor, ...], int], _Buffers] = {}
        # Which buffers to fill, then the tokens. Between calls it is -1 alone, because state
        # that changed its shape would be traced again.
        self._wanted = mx.array([-1])
        self._tuple = listening_tuple(self._note)
        self.state: list[Any] = [self._tuple([self._wanted])]

    def read_later(
        self, frozen: Frozen, tables: Sequence[Tensor], indices: mx.array
    ) -> list[mx.array]:
        """`read_now`, once in each trace. `indices` must not depend on any of its transfers."""
        length = 1 << indices.size.bit_length()
        key = (tuple(tables), length)
        if key not in self._buffers:
            arrays = [frozen.row_buffer(length, _width(table)) for table in tables]
            self._buffers[key] = _Buffers(frozen, tuple(tables), arrays)
        number = mx.array([list(self._buffers).index(key)])
        wanted = mx.concatenate([number, indices.astype(mx.int32)])
        # Built past the class's own constructor, which would take it for a call's result.
        self.state[0] = tuple.__new__(self._tuple, [wanted])
        # Copies, on the chain, so that a step that has been drained has no more use for a buffer.
        first = mx.arange(indices.size)
        rows = [_as_rows(raw, t)[first] for raw, t in zip(self._buffers[key].arrays, tables)]
        self._cluster.comm.chain.follow(rows)
        return rows

    def fill(self) -> None:
        """After a compiled call."""
        wanted = self._wanted
        self._wanted = mx.array([-1])
        if wanted.size > 1:
            self._cluster.drain()
            values = np.array(wanted).astype(np.int64)
            number, tokens = values[0], values[1:]
            frozen, tables, arrays = list(self._buffers.values())[number]
            for table, array in zip(tables, arrays):
                frozen.fill(array, table, tokens)

    def _note(self, wanted: mx.array) -> mx.array:
        """Take the tokens out of the state as `mx.compile` puts a call's results there."""
        self._wanted = wanted
        return mx.array([-1]) if wanted.size > 1 and not tracing() else wanted
