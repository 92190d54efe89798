"""The wrapped optimizer's state, sharded, and its arithmetic under each kind of rule."""

import copy
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer
from mlx.utils import tree_unflatten

from ..compat.scheduling import depends, in_one_kernel
from ..errors import warn
from ..layout.encodings import NEAREST, dithers
from ..layout.pieces import Layout, Tensor
from ..layout.units import Location, flatten, walk
from ..plan.buckets import MASTER, Bucket, Plan
from ..plan.rules import STATE_KEY, Rule, apply_single, inner_optimizers, state_of
from ..state.store import Store
from .pacing import Pacing

Shards = list[mx.array]


def _rule(bucket: Bucket) -> Rule:
    assert bucket.rule is not None
    return bucket.rule


def _choose(apply: mx.array, new: mx.array, old: mx.array) -> mx.array:
    return mx.where(apply, new.astype(old.dtype), old)


class Moments:
    """Runs the wrapped optimizer on what each bucket's rule lets it see.

    The store has no moments until `initialize`. Each `step` then replaces them, and the masters,
    until `wholes` takes them out for a new plan.
    """

    def __init__(self, optimizer: Optimizer, store: Store) -> None:
        self.store, self.comm = store, store.comm
        self.optimizers = list(inner_optimizers(optimizer))
        self._trees: dict[Optimizer, list[Bucket]] = {}
        for bucket in store.plan.trainable:
            if _rule(bucket).needs == "tree":
                self._trees.setdefault(_rule(bucket).optimizer, []).append(bucket)
        self.sharded = [optimizer for optimizer in self.optimizers if optimizer not in self._trees]
        self._owners = _share_out(store.plan, self.comm.size)
        self._pacing = Pacing(store.plan)
        self._dithers: Shards = []

    def initialize(self, load: bool = True) -> None:
        """All ranks: make the state, a bucket at a time. Without `load` it is not evaluated."""
        for optimizer in self.sharded:
            optimizer.init({})
        for bucket in self.store.plan.trainable:
            if _rule(bucket).needs == "tree":
                continue
            for arrays in self._initialize(bucket, load):
                self.comm.chain.evaluate(arrays if load else [])
        for optimizer, buckets in self._trees.items():
            warn(
                f"{type(optimizer).__name__} works on all parameters at once, keeps values of its "
                "own or draws random numbers, so every rank holds all its state. To have that "
                "sharded, put its arithmetic in `apply_single`, and its values in `state`."
            )
            self.store.cluster.meet("making the optimizer's state")
            optimizer.init(self._tree({b: self.store.shards(b, MASTER) for b in buckets}))
            self.comm.chain.evaluate(optimizer.state if load else [])
        self.store.storage.finish_writes()

    def step(self, gradients: dict[Bucket, Shards], apply: mx.array, compiling: bool) -> None:
        """Update every bucket, using up `gradients`. Where `apply` is false, nothing changes."""
        # Copies, because `+=` changes an array in place.
        before = {
            optimizer: {at.path: copy.copy(at.value) for at in unsharded_state(optimizer)}
            for optimizer in self.optimizers
        }
        for optimizer in self.sharded:
            optimizer.apply_gradients({}, {})  # Advances the step and the schedules.
        # One dither for the master, and one for each moment.
        count = 1 + max(map(len, self.store.moments.values()))
        # Where the update is skipped, rounding to nearest leaves the codes as they were.
        self._dithers = [
            mx.where(apply, d, NEAREST) for d in dithers(self.optimizers[0].step, count)
        ]
        self._dithers = depends(self._dithers, [apply])  # Or each kernel would compute them anew.
        for bucket in list(gradients):
            if _rule(bucket).needs == "elements":
                self._by_elements(bucket, gradients.pop(bucket), apply, compiling)
            elif _rule(bucket).needs == "tensor":
                masters = self._by_tensor(bucket, gradients.pop(bucket), apply)
                self.store.assign(bucket, MASTER, masters, self._dithers[0])
            self.store.end_update(bucket)
        for optimizer, buckets in self._trees.items():
            self._by_tree(optimizer, {bucket: gradients[bucket] for bucket in buckets}, apply)
        self._pacing.reset()
        self._dithers = []
        self.comm.hand_over([])
        self.store.storage.finish_writes()
        for optimizer, old in before.items():
            for name, container, key, value in unsharded_state(optimizer):
                # State that an optimizer first makes in a skipped update starts from zero.
                container[key] = mx.where(apply, value, old.get(name, mx.zeros_like(value)))

    def wholes(self) -> Iterator[tuple[str, mx.array]]:
        """All ranks: each master and moment, whole and by name. The store gives them up."""
        for bucket, kinds in self.store.moments.items():
            for kind in (MASTER, *kinds):
                if not self.store.holds(bucket, kind):
                    continue
                self.store.cluster.meet("changing the dtypes")
                layout = self.store.layout(bucket, kind)
                wholes = self._gather(layout, self.store.shards(bucket, kind))
                self.comm.chain.evaluate(list(wholes.values()))
                self.store.clear(bucket, kind)
                yield from ((tensor.name, whole) for tensor, whole in wholes.items())

    def _initialize(self, bucket: Bucket, load: bool) -> Iterator[Any]:
        """Stores the first state, yielding arrays for the caller to evaluate as it goes."""
        store, optimizer = self.store, _rule(bucket).optimizer
        if _rule(bucket).needs == "elements":
            for piece, master in enumerate(store.shards(bucket, MASTER)):
                state = state_of(optimizer, master)
                for kind in store.moments[bucket]:
                    yield store.write(bucket, kind, piece, mx.contiguous(state[kind.name]))
            return
        if load:
            store.cluster.meet("making the optimizer's state")
        wholes = self._gather(bucket.layout, store.shards(bucket, MASTER))
        yield self.comm.chain.tail
        states = {
            f"{param.name}/{key}": value
            for param, whole in wholes.items()
            for key, value in state_of(optimizer, whole).items()
        }
        for kind, layout in store.moments[bucket].items():
            values = {tensor: states[tensor.name] for tensor in layout.tensors}
            shards = layout.pack(values, layout.tensors[0].dtype, self.comm.rank)
            yield store.assign(bucket, kind, list(map(mx.contiguous, shards)))

    def _by_elements(
        self, bucket: Bucket, gradients: Shards, apply: mx.array, compiling: bool
    ) -> None:
        store = self.store
        kinds = list(store.moments[bucket])
        masters = []  # Only where the store holds none.
        for piece in range(len(gradients)):
            # One piece after another, so that old and new state never coexist in bulk.
            turn = self._pacing.turn(apply)
            master, *moments = store.read_after(turn, bucket, [MASTER, *kinds], piece)
            old = {kind.name: moment for kind, moment in zip(kinds, moments)}
            new, state = apply_single(_rule(bucket).optimizer, gradients.pop(0), master, old)
            moments = [_choose(apply, state[key], old[key]) for key in old]
            # Compiled, one kernel makes all of these. Waiting for each would split it up again.
            if compiling:
                master = in_one_kernel(apply, master, moments)
            master = _choose(apply, new, master)
            values = zip([MASTER, *kinds], [master, *moments], self._dithers)
            writes = [(kind, v, dither) for kind, v, dither in values if store.holds(bucket, kind)]
            stored = store.write_together(bucket, piece, writes)
            if not store.holds(bucket, MASTER):
                masters.append(master)
                stored.append(master)
            results = [master] if compiling and not bucket.lean else stored
            self._pacing.updated(bucket.layout.pieces[piece], results)
        store.sources[bucket].renew(masters)

    def _by_tensor(self, bucket: Bucket, gradients: Shards, apply: mx.array) -> Shards:
        """Each rank updates some of the tensors whole, and a reduce-scatter hands them out."""
        store = self.store
        kinds = list(store.moments[bucket])
        held = {kind: store.shards(bucket, kind) for kind in (MASTER, *kinds)}
        whole_gradients = self._gather(bucket.layout, gradients)
        wholes: dict[Tensor, mx.array] = {}
        for kind in held:
            wholes |= self._gather(store.layout(bucket, kind), held[kind])
        named = {tensor.name: tensor for tensor in wholes}
        results: dict[Tensor, mx.array] = {}
        for param in bucket.params:
            if self._owners[param] == self.comm.rank:
                names = {kind.name: f"{param.name}/{kind.name}" for kind in kinds}
                own = {key: named[name] for key, name in names.items() if name in named}
                old = {key: wholes[tensor] for key, tensor in own.items()}
                results[param], state = apply_single(
                    _rule(bucket).optimizer, whole_gradients[param], wholes[param], old
                )
                results |= {tensor: state[key] for key, tensor in own.items()}
        # All ranks compute before any waits for another's result.
        self.comm.chain.follow([apply, *results.values()])
        for kind, shards in held.items():
            for index, (piece, shard) in enumerate(zip(store.layout(bucket, kind).pieces, shards)):
                new = self.comm.reduce_scatter(piece.pack(results, shard.dtype), bucket.label)
                shards[index] = _choose(apply, new, shard)
            self.comm.chain.follow(shards)
        for kind in kinds:
            store.assign(bucket, kind, held[kind])
        return held[MASTER]

    def _by_tree(
        self, optimizer: Optimizer, gradients: dict[Bucket, Shards], apply: mx.array
    ) -> None:
        masters = {bucket: self.store.shards(bucket, MASTER) for bucket in gradients}
        # State kept outside `optimizer.state` cannot be put back, so it must never see a NaN.
        gradients = {b: [mx.where(apply, s, 0) for s in held] for b, held in gradients.items()}
        ours = optimizer.state.pop(STATE_KEY, None)
        try:
            new = flatten(optimizer.apply_gradients(self._tree(gradients), self._tree(masters)))
        finally:
            if ours is not None:
                optimizer.state[STATE_KEY] = ours
        for bucket, old in masters.items():
            wholes: dict[Tensor, mx.array] = {param: new[param.name] for param in bucket.params}
            shards = bucket.layout.pack(wholes, bucket.master_dtype, self.comm.rank)
            shards = [_choose(apply, shard, before) for shard, before in zip(shards, old)]
            self.store.assign(bucket, MASTER, shards, self._dithers[0])

    def _gather(self, layout: Layout, shards: Shards) -> dict[Tensor, mx.array]:
        return layout.unpack([self.comm.gather(shard, layout.tensors[0].name) for shard in shards])

    def _tree(self, shards: dict[Bucket, Shards]) -> Any:
        wholes = {t: v for b, s in shards.items() for t, v in self._gather(b.layout, s).items()}
        return tree_unflatten([(p.name, wholes[p]) for p in self.store.plan.params if p in wholes])


def _share_out(plan: Plan, ranks: int) -> dict[Tensor, int]:
    """Who updates each whole tensor: within a bucket, the largest go to the least loaded."""
    owners: dict[Tensor, int] = {}
    overall = [0] * ranks
    for bucket in plan.trainable:
        if _rule(bucket).needs != "tensor":
            continue
        loads = [0] * ranks
        for param in sorted(bucket.params, key=lambda param: -param.size):
            _, _, owner = min(zip(loads, overall, range(ranks)))
            owners[param] = owner
            loads[owner] += param.size
            overall[owner] += param.size
    return owners


def unsharded_state(optimizer: Optimizer) -> list[Location]:
    """The arrays that an optimizer still holds itself."""
    locations = walk(optimizer.state, into=lambda node: type(node) in (dict, list))
    return [at for at in locations if isinstance(at.value, mx.array)]
