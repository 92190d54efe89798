"""The source of frozen weights that stay in files."""

from collections.abc import Sequence

import mlx.core as mx

from ..compat.loads import on_this_stream, once_read
from ..layout.pieces import Tensor
from ..plan.buckets import Bucket
from ..state.sources import Source, Wholes
from ..state.store import Store
from ..state.sync import STEP, StepSync
from .frozen import Frozen
from .reads import reads_of
from .rows import read_now


class InFiles(Source):
    """Read whole from this rank's own disk, for each use, so that nothing crosses the link."""

    moves = True
    has_rows = True

    def __init__(self, bucket: Bucket, store: Store, frozen: Frozen) -> None:
        super().__init__(bucket, store)
        self._frozen = frozen

    def take_in(self) -> list[mx.array]:
        self._frozen.adopt(self.bucket.weights())
        return []

    def start(self, sync: StepSync) -> list[mx.array]:
        return self.store.comm.start_local(reads_of(sync).take(self.bucket, sync.compiling))

    def finish(self, arrived: Sequence[mx.array]) -> Wholes:
        dtype = self.bucket.compute_dtype
        weights = (on_this_stream(read).astype(dtype) for read in arrived)
        return dict(zip(self.bucket.params, weights))

    def rows(self, tables: Sequence[Tensor], indices: mx.array, sync: StepSync) -> list[mx.array]:
        if sync.compiling:
            rows = reads_of(sync).rows.read_later(self._frozen, tables, indices)
            sync.announce(STEP)
            return rows
        return read_now(self._frozen, tables, indices)

    def fetch(self, params: Sequence[Tensor]) -> Wholes:
        with self.store.cluster.together("reading a frozen weight"):
            wholes = self._frozen.read(params)
            mx.eval(wholes)
            if fault := self._frozen.fault():
                raise fault
        return dict(zip(params, wholes))

    def give_back(self) -> Wholes:
        """Lazily, as the model may not fit."""
        params = self.bucket.params
        reads = self._frozen.read(params)
        return {p: once_read(read, self.store.comm.stream) for p, read in zip(params, reads)}

    def serve(self, sync: StepSync) -> None:
        reads_of(sync).include(self.bucket, self._frozen)

    def stop_serving(self, sync: StepSync) -> None:
        reads_of(sync).exclude(self.bucket)
