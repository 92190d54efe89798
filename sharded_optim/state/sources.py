"""Where a bucket's whole weights come from, when forward or backward needs them."""

import abc
import copy
from collections.abc import Sequence

import mlx.core as mx

from ..layout.pieces import Tensor
from ..plan.buckets import MASTER, Bucket
from .shards import Shards
from .sync import StepSync

Wholes = dict[Tensor, mx.array]


class Source(abc.ABC):
    """One bucket's weights.

    It is empty until `take_in`. Then each use is a `start` and a `finish`, with the caller's
    hand-over to compute in between, and each update is followed by `renew`. `give_back` ends that.
    """

    # Whether each use makes a transfer, and whether that one involves the other ranks.
    moves = False
    uses_link = False
    # Whether `rows` can give a few rows of a table for less than the whole.
    has_rows = False

    def __init__(self, bucket: Bucket, shards: Shards) -> None:
        self.bucket, self.shards = bucket, shards

    def take_in(self) -> list[mx.array]:
        """Take what it needs of the model's real weights. Returns arrays to evaluate."""
        return []

    def start(self, sync: StepSync) -> list[mx.array]:
        """Put the transfers for one use on the chain, and return what they will bring."""
        return []

    @abc.abstractmethod
    def finish(self, arrived: Sequence[mx.array]) -> Wholes:
        """The weights in the compute dtype, from what `start` returned."""

    def rows(self, tables: Sequence[Tensor], indices: mx.array, sync: StepSync) -> list[mx.array]:
        """`table[indices]` for each of `tables`, which may be of other buckets of this kind."""
        raise NotImplementedError

    def renew(self, masters: Sequence[mx.array] = ()) -> list[mx.array]:
        """The masters have changed: the store's, or these if it holds none. Returns new arrays."""
        return []

    @abc.abstractmethod
    def fetch(self, params: Sequence[Tensor]) -> Wholes:
        """All ranks: at least these weights, evaluated, in the model's own dtype."""

    def give_back(self) -> Wholes:
        """All ranks: the weights to put back in the model."""
        return self.fetch(self.bucket.params)

    def held(self) -> list[mx.array]:
        """The whole weights that it holds between uses. It is always the same list."""
        return []

    def _gather_new(self, masters: Sequence[mx.array]) -> Wholes:
        shards, bucket = self.shards, self.bucket
        if shards.holds(bucket, MASTER):
            masters = shards.weights(bucket)
        flats = [
            shards.comm.start_gather(shard.astype(bucket.compute_dtype), bucket.label)
            for shard in masters
        ]
        with mx.stream(shards.comm.stream):  # Compute has no use for them until the next step.
            return bucket.layout.unpack(flats)


class InModel(Source):
    """Resident weights: they never leave the model, and an update gathers new ones into it."""

    def finish(self, arrived: Sequence[mx.array]) -> Wholes:
        return self.bucket.weights()

    def fetch(self, params: Sequence[Tensor]) -> Wholes:
        return self.bucket.weights()

    def renew(self, masters: Sequence[mx.array] = ()) -> list[mx.array]:
        wholes = self._gather_new(masters)
        self.bucket.put(wholes)
        return list(wholes.values())


class InShards(Source):
    """Gathered from the ranks' shards of the masters, for each use."""

    moves = True
    uses_link = True

    def start(self, sync: StepSync) -> list[mx.array]:
        comm, bucket = self.shards.comm, self.bucket
        masters = self.shards.weights(bucket, after=comm.turn)
        return [comm.start_gather(shard, bucket.label) for shard in masters]

    def finish(self, arrived: Sequence[mx.array]) -> Wholes:
        return self.bucket.layout.unpack(arrived)

    def fetch(self, params: Sequence[Tensor]) -> Wholes:
        shards, bucket = self.shards, self.bucket
        flats = []
        for shard in shards.shards(bucket, MASTER):
            shards.cluster.meet("gathering the weights")
            flats.append(shards.comm.gather(shard, bucket.label, bucket.dtype))
            shards.comm.chain.evaluate(flats[-1])
        # Copies, so that one weight that outlives the rest does not hold its whole piece.
        wholes = {t: mx.contiguous(whole) for t, whole in bucket.layout.unpack(flats).items()}
        mx.eval(list(wholes.values()))
        return wholes


class Kept(Source):
    """Whole in memory, in the compute dtype, and gathered again only after an update.

    `origin` has the exact values. There is none where what is kept is exact and never changes.
    """

    def __init__(self, bucket: Bucket, shards: Shards, origin: Source | None) -> None:
        super().__init__(bucket, shards)
        self._origin = origin
        # Not as pieces, or each use would join a large tensor again.
        self._wholes: list[mx.array] = []

    def take_in(self) -> list[mx.array]:
        if self._origin:
            self._origin.take_in()
        # Copies, in case a weight is a view of something larger.
        return self._keep({p: mx.contiguous(w) for p, w in self.bucket.weights().items()})

    def finish(self, arrived: Sequence[mx.array]) -> Wholes:
        # New objects, because forward may change one in place.
        return dict(zip(self.bucket.params, map(copy.copy, self._wholes)))

    def renew(self, masters: Sequence[mx.array] = ()) -> list[mx.array]:
        return self._keep(self._gather_new(masters))

    def fetch(self, params: Sequence[Tensor]) -> Wholes:
        return self._origin.fetch(params) if self._origin else self.finish([])

    def give_back(self) -> Wholes:
        if self._origin:
            self._wholes.clear()  # First, so that the two never coexist.
            return self._origin.give_back()
        wholes = self.finish([])
        self._wholes.clear()
        return wholes

    def held(self) -> list[mx.array]:
        return self._wholes

    def _keep(self, wholes: Wholes) -> list[mx.array]:
        dtype = self.bucket.compute_dtype
        self._wholes[:] = [wholes[param].astype(dtype) for param in self.bucket.params]
        return self._wholes
