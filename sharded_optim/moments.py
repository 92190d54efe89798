"""The wrapped optimizer's state, sharded, and its arithmetic under each kind of rule."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.optimizers.optimizers import Optimizer
from mlx.utils import tree_unflatten

from .collectives import depends
from .layout import Layout, Sharded, Tensor
from .plan import Bucket
from .rules import STATE_KEY, Rule, apply_single, leaves, state_of
from .store import Store
from .units import flatten, walk
from .workarounds import in_one_kernel, paced

Shards = list[mx.array]
# Empty nodes between the updates of two pieces. More saves no more memory.
_PACE = 32


def _rule(bucket: Bucket) -> Rule:
    assert bucket.rule is not None
    return bucket.rule


def state_layouts(bucket: Bucket, ranks: int) -> dict[tuple[str, str], Layout]:
    """By state key and dtype, the tensors "<parameter>/<key>" of the bucket's optimizer state.

    For an elementwise rule they have the parameters' shapes, and so the masters' layout.
    """
    groups: dict[tuple[str, str], list[Tensor]] = {}
    for param in bucket.params if _rule(bucket).needs != "tree" else ():
        like = mx.zeros(param.shape, bucket.master_dtype)
        for key, value in state_of(_rule(bucket).optimizer, like).items():
            tensor = Tensor(f"{param.name}/{key}", tuple(value.shape), value.dtype)
            groups.setdefault((key, str(value.dtype)), []).append(tensor)
    return {key: Layout(tensors, ranks) for key, tensors in groups.items()}


def _choose(apply: mx.array, new: mx.array, old: mx.array) -> mx.array:
    return mx.where(apply, new.astype(old.dtype), old)


class Moments:
    def __init__(self, optimizer: Optimizer, store: Store) -> None:
        self.store, self.comm = store, store.comm
        self.optimizers = list(leaves(optimizer))
        self.sharded = {
            bucket: {k: Sharded(v, []) for k, v in state_layouts(bucket, self.comm.size).items()}
            for bucket in store.plan.trainable
        }
        self._trees: dict[Optimizer, list[Bucket]] = {}
        for bucket in store.plan.trainable:
            if _rule(bucket).needs == "tree":
                self._trees.setdefault(_rule(bucket).optimizer, []).append(bucket)
        self._owners = self._share_out()
        self._previous: Shards = []

    def __iter__(self) -> Iterator[Sharded]:
        return (sharded for groups in self.sharded.values() for sharded in groups.values())

    def initialize(self) -> None:
        """All ranks: make the state, a bucket at a time."""
        for optimizer in self.optimizers:
            if optimizer not in self._trees:
                # An earlier `init` left whole-sized state here.
                for key in {param.name.partition(".")[0] for param in self.store.plan.params}:
                    if isinstance(optimizer.state.get(key), dict | list):
                        del optimizer.state[key]
                optimizer.init({})
        for bucket in self.sharded:
            if _rule(bucket).needs != "tree":
                self._initialize(bucket)
        for optimizer, buckets in self._trees.items():
            warnings.warn(
                f"{type(optimizer).__name__} works on all parameters at once, keeps values of its "
                "own or draws random numbers, so every rank holds all its state. To have that "
                "sharded, put its arithmetic in `apply_single`, and its values in `state`.",
                RuntimeWarning,
                stacklevel=2,
            )
            self.store.cluster.meet("making the optimizer's state")
            optimizer.init(self._tree({b: self.store.masters(b) for b in buckets}))
            mx.eval(optimizer.state)
        self.comm.schedule = 0

    def step(self, gradients: dict[Bucket, Shards], apply: mx.array, compiling: bool) -> None:
        """Update every bucket. Where `apply` is false, all stays as it was."""
        # Copies, because `+=` changes an array in place.
        before = {
            optimizer: {name: copy.copy(value) for name, _, _, value in state_places(optimizer)}
            for optimizer in self.optimizers
        }
        for optimizer in self.optimizers:
            if optimizer not in self._trees:
                optimizer.apply_gradients({}, {})  # Advances the step and the schedules.
        for bucket, shards in gradients.items():
            if _rule(bucket).needs == "elements":
                self.store.assign(bucket, self._by_elements(bucket, shards, apply, compiling))
            elif _rule(bucket).needs == "tensor":
                self.store.assign(bucket, self._by_tensor(bucket, shards, apply))
        for optimizer, buckets in self._trees.items():
            self._by_tree(optimizer, {bucket: gradients[bucket] for bucket in buckets}, apply)
        self._previous = []
        for optimizer, old in before.items():
            for name, container, key, value in state_places(optimizer):
                # State that an optimizer first makes in a skipped update starts from zero.
                container[key] = mx.where(apply, value, old.get(name, mx.zeros_like(value)))

    def _initialize(self, bucket: Bucket) -> None:
        optimizer, masters = _rule(bucket).optimizer, self.store.masters(bucket)
        if _rule(bucket).needs == "elements":
            for master in masters:
                state = state_of(optimizer, master)
                for (key, _), sharded in self.sharded[bucket].items():
                    sharded.shards.append(mx.contiguous(state[key]))
                    mx.eval(sharded.shards[-1])
            return
        self.store.cluster.meet("making the optimizer's state")
        wholes = self._gather(Sharded(bucket.layout, masters))
        mx.eval(self.comm.tail)
        states = {
            f"{param.name}/{key}": value
            for param, whole in wholes.items()
            for key, value in state_of(optimizer, whole).items()
        }
        for sharded in self.sharded[bucket].values():
            layout = sharded.layout
            values = {tensor: states[tensor.name] for tensor in layout.tensors}
            shards = layout.pack(values, layout.tensors[0].dtype, self.comm.rank)
            sharded.shards[:] = map(mx.contiguous, shards)
            mx.eval(sharded.shards)

    def _by_elements(
        self, bucket: Bucket, gradients: Shards, apply: mx.array, compiling: bool
    ) -> Shards:
        groups = {key: sharded.shards for (key, _), sharded in self.sharded[bucket].items()}
        masters = self.store.masters(bucket)
        for index, gradient in enumerate(gradients):
            inputs = [masters[index], *(shards[index] for shards in groups.values())]
            # One piece after another, so that old and new state never coexist in bulk.
            master, *moments = depends(inputs, [self._turn(apply)])
            old = dict(zip(groups, moments))
            new, state = apply_single(_rule(bucket).optimizer, gradient, master, old)
            for key, shards in groups.items():
                shards[index] = _choose(apply, state[key], old[key])
            moments = [shards[index] for shards in groups.values()]
            if compiling:
                # The master then follows the moments, and a link to them would split the kernel.
                masters[index] = _choose(apply, new, in_one_kernel(apply, master, moments))
                self._previous = [masters[index]]
            else:
                masters[index] = _choose(apply, new, master)
                self._previous = [masters[index], *moments]
        return masters

    def _turn(self, apply: mx.array) -> mx.array:
        """A link that is ready once the previous piece is updated."""
        return paced(depends([mx.array(0)], [apply, *self._previous])[0], _PACE)

    def _by_tensor(self, bucket: Bucket, gradients: Shards, apply: mx.array) -> Shards:
        """Each rank updates some of the tensors whole, and a reduce-scatter hands them out."""
        masters = Sharded(bucket.layout, self.store.masters(bucket))
        groups = self.sharded[bucket]
        whole_gradients = self._gather(Sharded(bucket.layout, gradients))
        wholes = self._gather(masters)
        states = {t.name: (t, v) for s in groups.values() for t, v in self._gather(s).items()}
        results: dict[Tensor, mx.array] = {}
        for param in bucket.params:
            if self._owners[param] == self.comm.rank:
                held = {k: states[n] for k, _ in groups if (n := f"{param.name}/{k}") in states}
                old = {key: value for key, (_, value) in held.items()}
                results[param], state = apply_single(
                    _rule(bucket).optimizer, whole_gradients[param], wholes[param], old
                )
                results |= {tensor: state[key] for key, (tensor, _) in held.items()}
        # All ranks compute before any waits for another's result.
        self.comm.follow([apply, *results.values()])
        for sharded in (masters, *groups.values()):
            for index, (piece, shard) in enumerate(zip(sharded.layout.pieces, sharded.shards)):
                new = self.comm.reduce_scatter(piece.pack(results, shard.dtype), bucket.label)
                sharded.shards[index] = _choose(apply, new, shard)
            self.comm.follow(sharded.shards)
        return masters.shards

    def _by_tree(
        self, optimizer: Optimizer, gradients: dict[Bucket, Shards], apply: mx.array
    ) -> None:
        masters = {bucket: self.store.masters(bucket) for bucket in gradients}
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
            self.store.assign(bucket, [_choose(apply, a, b) for a, b in zip(shards, old)])

    def _gather(self, sharded: Sharded) -> dict[Tensor, mx.array]:
        label = sharded.layout.tensors[0].name
        return sharded.layout.unpack([self.comm.gather(shard, label) for shard in sharded.shards])

    def _tree(self, shards: dict[Bucket, Shards]) -> Any:
        wholes = {
            t: v for b, s in shards.items() for t, v in self._gather(Sharded(b.layout, s)).items()
        }
        return tree_unflatten([(p.name, wholes[p]) for p in self.store.plan.params if p in wholes])

    def _share_out(self) -> dict[Tensor, int]:
        """Who updates each whole tensor: within a bucket, the largest go to the least loaded."""
        owners: dict[Tensor, int] = {}
        overall = [0] * self.comm.size
        for bucket in (b for b in self.sharded if _rule(b).needs == "tensor"):
            loads = [0] * self.comm.size
            for param in sorted(bucket.params, key=lambda param: -param.size):
                owners[param] = owner = min(zip(loads, overall, range(len(loads))))[2]
                loads[owner] += param.size
                overall[owner] += param.size
        return owners


def state_places(optimizer: Optimizer) -> list[tuple[str, Any, Any, mx.array]]:
    """(name, container, key, array) for the state that an optimizer still holds itself."""
    return [
        place
        for place in walk(optimizer.state)
        if isinstance(place[3], mx.array) and not place[0].startswith(STATE_KEY)
    ]
