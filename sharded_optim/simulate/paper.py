"""A disk and a cluster that evaluate nothing. A read is zeros, made where they are used."""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from ..distributed.cluster import Cluster
from ..layout.pieces import Tensor
from ..state.disk import Disk
from ..state.frozen import Frozen
from ..state.spill import Spill, Stored


class PaperCluster(Cluster):
    def drain(self) -> None:
        self.agreed = None


class _Frozen(Frozen):
    def __init__(self, tokens: list[mx.array]) -> None:
        self._tokens = tokens

    def adopt(self, weights: Mapping[Tensor, mx.array]) -> None: ...

    def read(self, weights: Sequence[Tensor]) -> list[mx.array]:
        return [mx.zeros(weight.shape, weight.dtype) for weight in weights]

    def row_buffer(self, rows: int, width: int) -> mx.array:
        return mx.full((rows, width), self._tokens[0][0, 0], mx.uint8)

    def rows(self, table: Tensor, indices: np.ndarray, width: int) -> mx.array:
        return self.row_buffer(indices.size, width)

    def read_rows(self, table: Tensor, indices: np.ndarray, into: np.ndarray) -> None: ...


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
        return mx.zeros(stored.shape, stored.dtype)


class PaperDisk(Disk):
    def __init__(self) -> None:
        # What each round would have evaluated, and then written and freed.
        self.rounds: list[list[mx.array]] = []
        # The batch. Rows seem to be computed from it, so that what follows counts as activations.
        self.tokens: list[mx.array] = []
        self.frozen, self.spill = _Frozen(self.tokens), _Spill(self.rounds)

    def fault(self) -> None: ...

    def stop_compiling(self) -> None: ...
