"""One backward pass: whole gradients in, gradient shards and placeholder gradients out."""

import functools
from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from ..compat.arrays import is_float
from ..compat.fanout import all_after, unstack
from ..compat.history import mark_source
from ..compat.scheduling import paced
from ..compat.transforms import Arrays
from ..layout.pieces import Layout, Tensor
from ..layout.units import flatten
from ..plan.buckets import GRADIENT, Bucket
from ..state.integrity import Harm
from ..state.placeholders import NormCode
from ..state.status import Fault
from ..state.store import Store
from ..state.sync import STEP, StepSync
from .edits import Edits

_PARTS_OF_A_NORM = 4
_LARGE = 2**16
_SAMPLED = 2**10


def squared_norm(flat: mx.array) -> mx.array:
    """Compiled, the squares of a large array are added up as they are made, and never stored."""
    parts = (
        mx.split(flat, _PARTS_OF_A_NORM)
        if flat.size >= _LARGE and not flat.size % _PARTS_OF_A_NORM
        else [flat]
    )
    return mx.sum(functools.reduce(mx.add, (mx.square(part.astype(mx.float32)) for part in parts)))


def _squares(layout: Layout, shards: Sequence[mx.array], rank: int) -> mx.array:
    """This rank's part of each tensor's squared norm."""
    parts: dict[Tensor, mx.array] = {}
    for piece, shard in zip(layout.pieces, shards):
        for segment in piece.held_by(rank) if shard.size else ():
            square = squared_norm(segment.within(shard))
            tensor = segment.tensor
            parts[tensor] = parts[tensor] + square if tensor in parts else square
    zero = mx.array(0.0)
    return mx.stack([parts.get(tensor, zero) for tensor in layout.tensors])


class BackwardPass:
    """Collects the shards of one pass's gradients. The store gets none until the pass is whole.

    A bucket's gradient is `_held` if it waits for another use, then `_waiting` to be sent, `_sent`
    where transfers overlap compute, and at last among the `_shards`. Each `hand_over` moves the
    waiting and the sent ones on.
    """

    def __init__(self, store: Store, code: NormCode, sync: StepSync) -> None:
        self.store, self.code, self.sync = store, code, sync
        self.comm, self.status = store.comm, sync.status
        # For float16 alone: whether the root's output was scaled,
        self.scaled = False
        # whether a weight was used outside the root's call,
        self.outside = False
        # and whether backward has come to where that scale is applied.
        self.begun = False
        self.edits = Edits()
        self._gate_counts: Counter[Tensor] = Counter()
        # Whole gradients as pieces; then the terms of their shards, while those are on their way.
        self._waiting: list[tuple[Bucket, list[mx.array]]] = []
        self._sent: list[tuple[Bucket, list[list[mx.array]]]] = []
        # What is to be computed before the next hand-over, so that its inputs are freed.
        self.due: list[mx.array] = []
        # What the latest call of a model has returned, if another call is to wait for it.
        self._returned: list[mx.array] = []
        self._call_is_new = False
        self._expected: Counter[Bucket] = Counter()
        self._held: dict[Bucket, dict[Tensor, mx.array]] = {}
        self._shards: dict[Bucket, list[mx.array]] = {}
        self._squares: dict[Bucket, mx.array] = {}
        # Where an earlier pass's gradients are stored: the same for this pass alone.
        self._own: dict[Bucket, list[mx.array]] = {}
        self._own_squares: dict[Bucket, mx.array] = {}
        self._fingerprint = mx.array(0.0)
        self._regathers = any(bucket.transient for bucket in store.plan.buckets)

    def expect(self, buckets: Sequence[Bucket]) -> bool:
        """Note a use of the buckets in forward. Returns whether it begins a call over again."""
        again = self._call_is_new and any(self._expected[bucket] for bucket in buckets)
        self._call_is_new = False
        self._expected.update(buckets)
        return again

    def catch_up(self) -> None:
        """Between two calls' backward: free one's last gradients before the other's head comes."""
        self._send_all()
        self._compute_soon([paced(self.comm.turn)])

    def call_returned(self, result: object, unit_bytes: int) -> None:
        """A model's last unit is released only once this result is computed.

        Left alone, MLX would put that off until after any further calls of the loss. It still may,
        where the result is the larger of the two and so the dearer to hold.
        """
        arrays = [leaf for leaf in flatten([result]).values() if is_float(leaf)]
        is_smaller = sum(array.nbytes for array in arrays) <= unit_bytes
        self._returned = arrays if is_smaller else []

    def call_begins(self) -> None:
        self._call_is_new = True
        returned, self._returned = self._returned, []
        if returned:
            self.comm.chain.follow(list(map(paced, returned)))

    def take(self, param: Tensor) -> mx.array | None:
        """A whole gradient that waits for another use. The caller passes it on, with its own."""
        return next((held.pop(param) for held in self._held.values() if param in held), None)

    def add(self, buckets: Sequence[Bucket], gradients: dict[Tensor, mx.array]) -> None:
        """Take a unit's whole gradients."""
        backlog = bool(self._waiting)
        self._gate_counts.update(list(gradients))
        self._expected.subtract(buckets)
        for bucket in buckets:
            # It waits for one other use. If the loss calls the model again, that is a new pair.
            has_waited = bucket in self._held
            total = self._held.pop(bucket, {})
            for param in filter(gradients.__contains__, bucket.params):
                total[param] = (
                    total[param] + gradients[param] if param in total else gradients[param]
                )
            if bucket.defers_reduce and self._expected[bucket] > 0 and not has_waited:
                self._held[bucket] = total
                # Computed now, so that what it is made from can be freed.
                self._compute_soon(list(total.values()))
            else:
                self._pack(bucket, total)
        # Where transfers overlap, the next unit's regather should go first, if there is to be one.
        if backlog or not (self.comm.overlaps and self._regathers):
            self.hand_over([])

    def hand_over(self, arrays: Arrays, after: Arrays = ()) -> list[mx.array]:
        """`Collectives.hand_over`, which also takes in the last gradients and sends the next."""
        waiting, sent, due = self._waiting, self._sent, self.due
        self._waiting, self._sent, self.due = [], [], []
        terms = [term for _, pieces in sent for parts in pieces for term in parts]
        flats = [flat for _, pieces in waiting for flat in pieces]
        handed = iter(self.comm.hand_over([*terms, *arrays], [*after, *flats, *due]))
        for bucket, pieces in sent:
            self._receive(bucket, [[next(handed) for _ in parts] for parts in pieces])
        for bucket, flats in waiting:
            pieces = [self.comm.start_reduce_scatter(flat, bucket.label) for flat in flats]
            if self.comm.overlaps:
                self._sent.append((bucket, pieces))
            else:
                self._receive(bucket, pieces)
        return list(handed)

    def finish(self, uses: Sequence[mx.array], resident: Sequence[mx.array]) -> list[mx.array]:
        """Commit, and return what the trainer sees: the placeholders' gradients, then the rest.

        `uses` are the placeholders' cotangents, which count their gates. There may be none.
        """
        if self.scaled and self.outside:
            raise RuntimeError(
                "The loss both calls this float16 model and uses its parts directly, so its "
                "gradients cannot be given one loss scale. Use bfloat16, or stage=1."
            )
        while self._held:
            self._pack(*self._held.popitem())
        self._send_all()
        if self.comm.overlaps or self.store.storage.watches_steps:
            self.comm.chain.follow(resident)
        if self.comm.overlaps and not uses:
            # A slower rank is awaited here, on the host, and not in the trainer's all_sum.
            self.comm.table(mx.zeros(1), "the end of backward")
        changes = self.edits.close()
        changed = mx.any(mx.stack([mx.array(False), *changes]))
        rows = []
        if uses:
            with self.status.integrity.changing("a backward pass", Harm.GRADIENTS):
                rows = self._commit(uses, changed)
        if changes and not uses:
            self.status.flag(Fault.ASSIGNMENT, mx.any(self.comm.table(changed[None], "changes")))
        # The trainer's own all_sum shares our sockets, so it must wait for our last collective.
        tail = self.comm.chain.tail
        gradients = [*all_after(rows, mark_source(tail)), *all_after(resident, tail)]
        samples = (squared_norm(gradient.reshape(-1)[:_SAMPLED]) for gradient in resident[-2:])
        self.status.state["fingerprint"] = sum(samples, self._fingerprint)
        # The graph refers to this pass, so an array of it that stayed here would never be freed.
        self._fingerprint, self.due, self._returned = mx.array(0.0), [], []
        self.sync.attention.read(gradients)
        self.sync.announce(STEP)
        return gradients

    def _send_all(self) -> None:
        while self._waiting or self._sent:
            self.hand_over([])

    def _compute_soon(self, arrays: list[mx.array]) -> None:
        if self.comm.overlaps:
            self.due += arrays
        else:
            self.comm.chain.follow(arrays)

    def _pack(self, bucket: Bucket, gradients: dict[Tensor, mx.array]) -> None:
        flats = bucket.layout.pack(gradients, bucket.reduce_dtype)
        self._fingerprint = self._fingerprint + squared_norm(flats[0][:_SAMPLED])
        self._compute_soon([self._fingerprint])
        self._waiting.append((bucket, flats))

    def _receive(self, bucket: Bucket, terms: list[list[mx.array]]) -> None:
        stored = self.store.shards(bucket, GRADIENT)
        earlier = self._shards.pop(bucket, stored)
        # Only a sum over micro-batches is worth float32.
        widen = bool(stored[0].size) and bucket.master_dtype.size >= 4
        shards, own = list[mx.array](), list[mx.array]()
        for parts, before in zip(terms, earlier):
            shard = functools.reduce(mx.add, parts)
            if self.status.scales_loss and not self.scaled:
                shard = shard.astype(mx.float32) * self.status.scale
            own.append(shard)
            if before.size:
                shard = before + (shard.astype(bucket.master_dtype) if widen else shard)
            shards.append(shard)
        self._shards[bucket] = shards
        self._squares[bucket] = _squares(bucket.layout, shards, self.comm.rank)
        self._own_squares[bucket] = self._squares[bucket]
        if stored[0].size:
            own = list(map(mx.add, self._own[bucket], own)) if bucket in self._own else own
            self._own[bucket] = own
            self._own_squares[bucket] = _squares(bucket.layout, own, self.comm.rank)
        self._compute_soon([self._squares[bucket], self._own_squares[bucket]])

    def _commit(self, uses: Sequence[mx.array], changed: mx.array) -> list[mx.array]:
        store, comm = self.store, self.comm
        squares, own = [], []
        for bucket, shards in self._shards.items():
            store.write_gradients(
                bucket, shards, [self._squares[bucket], self._own_squares[bucket]]
            )
        for bucket in (bucket for bucket in store.plan.trainable if bucket.proxied):
            if (known := self._squares.get(bucket)) is None:
                known = _squares(bucket.layout, store.shards(bucket, GRADIENT), comm.rank)
            squares.append(known)
            own.append(self._own_squares.get(bucket, mx.zeros(len(bucket.params))))
        # Each gate hands its placeholders a 1. Any other total means that the loss used one
        # directly, or that a gate served some other derivative than this pass's.
        expected = mx.array([float(self._gate_counts[param]) for param in store.plan.placeholders])
        faults = mx.stack([self.code.differs(uses, expected), changed]).astype(mx.float32)
        report = mx.concatenate([*squares, *(own if self.code.pending else []), faults])
        total = comm.table(report, "norms").sum(axis=0)
        squared, bypassed, assigned = total[:-2], total[-2], total[-1]
        self.status.flag(Fault.BYPASS, bypassed > 0)
        self.status.flag(Fault.ASSIGNMENT, assigned > 0)
        norms = mx.sqrt(squared) / (comm.size * self.status.scale)
        self._shards, self._squares, self._own, self._own_squares = {}, {}, {}, {}
        # A row for the sum so far and, if there were earlier passes, one for this pass alone.
        rows = unstack(norms.reshape(-1, len(uses)))
        return self.code.spread(self.code.encode(*rows))
