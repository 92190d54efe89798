"""The source of frozen weights that stay in files."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..compat.loads import on_this_stream, once_read
from ..layout.pieces import Tensor
from ..plan.buckets import Bucket
from ..state.shards import Shards
from ..state.sources import Source, Wholes
from ..state.sync import StepSync
from .frozen import Frozen


def refuse_compiling(compiling: bool) -> None:
    """A compiled step cannot write a file, and would keep for good whatever it had read."""
    if compiling:
        raise RuntimeError(
            "Offloading uses files during a step, so it turns mx.compile off. Do not call "
            "mx.enable_compile() until unshard()."
        )


class InFiles(Source):
    """Read whole from this rank's own disk, for each use, so that nothing crosses the link."""

    moves = True
    has_rows = True

    def __init__(self, bucket: Bucket, shards: Shards, frozen: Frozen) -> None:
        super().__init__(bucket, shards)
        self._frozen = frozen

    def take_in(self) -> list[mx.array]:
        self._frozen.adopt(self.bucket.weights())
        return []

    def start(self, sync: StepSync) -> list[mx.array]:
        refuse_compiling(sync.compiling)
        return self.shards.comm.start_local(self._frozen.read(self.bucket.params))

    def finish(self, arrived: Sequence[mx.array]) -> Wholes:
        dtype = self.bucket.compute_dtype
        weights = (on_this_stream(read).astype(dtype) for read in arrived)
        return dict(zip(self.bucket.params, weights))

    def rows(self, tables: Sequence[Tensor], indices: mx.array, sync: StepSync) -> list[mx.array]:
        refuse_compiling(sync.compiling)
        wanted = np.array(indices).astype(np.int64)
        return [self._frozen.rows(table, wanted) for table in tables]

    def fetch(self, params: Sequence[Tensor]) -> Wholes:
        with self.shards.cluster.together("reading a frozen weight"):
            wholes = self._frozen.read(params)
            mx.eval(wholes)
            if fault := self._frozen.fault():
                raise fault
        return dict(zip(params, wholes))

    def give_back(self) -> Wholes:
        """Lazily, as the model may not fit."""
        params = self.bucket.params
        reads = self._frozen.read(params)
        return {p: once_read(read, self.shards.comm.stream) for p, read in zip(params, reads)}
