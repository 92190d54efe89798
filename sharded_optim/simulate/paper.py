"""A disk and a cluster that evaluate nothing. A read is zeros, made where they are used."""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from ..distributed.cluster import Cluster
from ..layout.pieces import Tensor
from ..state.disk import Disk
from ..state.frozen import Frozen
from ..state.spill import Spill, Stored


def _as_read(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """On the CPU's stream, as a file is read."""
    return mx.zeros(shape, dtype, stream=mx.Device(mx.cpu))


class PaperCluster(Cluster):
    def drain(self) -> None:
        self.agreed = None


class _Frozen(Frozen):
    def __init__(self, source: mx.array) -> None:
        self._source = source

    def adopt(self, weights: Mapping[Tensor, mx.array]) -> None: ...

    def read(self, weights: Sequence[Tensor]) -> list[mx.array]:
        return [_as_read(weight.shape, weight.dtype) for weight in weights]

    def row_buffer(self, rows: int, width: int) -> mx.array:
        return mx.full((rows, width), self._source[:1], mx.uint8)

    def rows(self, table: Tensor, indices: np.ndarray, width: int) -> mx.array:
        return self.row_buffer(indices.size, width)

    def fill(self, buffer: mx.array, table: Tensor, indices: np.ndarray) -> None: ...


class _Spill(Spill):
    def __init__(self, rounds: list[list[mx.array]]) -> None:
        self._noted, self._arrays = rounds, list[mx.array]()

    def put(self, array: mx.array) -> Stored:
        self._arrays.append(array)
        return Stored(array)

    def end_round(self, also: Sequence[mx.array] = ()) -> None:
        self._noted.append([*self._arrays, *also])
        self._arrays = []

    def advance(self) -> None: ...

    def finish(self) -> None: ...

    def get(self, stored: Stored) -> mx.array:
        return _as_read(stored.shape, stored.dtype)


class PaperDisk(Disk):
    def __init__(self) -> None:
        # What each round would have evaluated, and then written and freed.
        self.rounds: list[list[mx.array]] = []
        # Rows seem to be computed from this, so that what follows can count as activations.
        self.source = mx.array([0, 0], mx.uint8)
        self.frozen, self.spill = _Frozen(self.source), _Spill(self.rounds)

    def fault(self) -> None: ...

    def stop_compiling(self) -> None: ...
