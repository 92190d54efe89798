"""A disk and a cluster that evaluate nothing. A read is zeros, made where they are used."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..disk.disk import Disk
from ..disk.frozen import Frozen
from ..disk.spill import Spill, Stored
from ..distributed.cluster import Cluster
from ..layout.pieces import Tensor
from ..state.sync import StepSync


def _as_read(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """On the CPU's stream, as a file is read."""
    return mx.zeros(shape, dtype, stream=mx.Device(mx.cpu))


class PaperCluster(Cluster):
    """Its meetings agree on collectives, which are then never run."""

    def drain(self) -> None:
        self.agreed = None


class _Frozen(Frozen):
    """Has no files."""

    def __init__(self, origin: mx.array) -> None:
        self._origin = origin

    def adopt(self, weights: Mapping[Tensor, mx.array]) -> None: ...

    def read(self, weights: Sequence[Tensor]) -> list[mx.array]:
        return [_as_read(weight.shape, weight.dtype) for weight in weights]

    def rows(self, table: Tensor, indices: np.ndarray) -> mx.array:
        return mx.full((indices.size, *table.shape[1:]), self._origin[0], table.dtype)


class _Spill(Spill):
    """Adds each round to `rounds` as it ends, and never starts one."""

    def __init__(self, rounds: list[list[mx.array]]) -> None:
        self._noted = rounds
        self._arrays: list[mx.array] = []
        self._stream = mx.default_stream(mx.Device(mx.cpu))

    def put(self, array: mx.array) -> Stored:
        self._arrays.append(array)
        return Stored(array)

    def end_round(self, also: Sequence[mx.array] = ()) -> None:
        self._noted.append([*self._arrays, *also])
        self._arrays = []

    def start_rounds(self) -> None: ...

    def finish(self) -> None: ...

    def get_to_send(self, handle: Any) -> mx.array:
        if isinstance(handle, Stored):
            return _as_read(handle.shape, handle.dtype)
        return super().get_to_send(handle)


class PaperDisk(Disk):
    """Builds the same graphs as a real disk, and collects the rounds for the planner to play."""

    def __init__(self) -> None:
        # What each round would have evaluated, and then written and freed.
        self.rounds: list[list[mx.array]] = []
        # Rows seem to be computed from this, so that what follows can count as activations.
        self.row_origin = mx.array([0, 0], mx.uint8)
        self.frozen, self.spill = _Frozen(self.row_origin), _Spill(self.rounds)

    def fault(self) -> None: ...

    def open(self, sync: StepSync) -> None: ...

    def check_step(self, compiling: bool) -> None: ...

    def confirm_load(self) -> None: ...

    def confirm_update(self) -> None: ...
