"""The sharded moments under the keys of the plain optimizer's state, to reset or to load."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_unflatten

from ..compat.transforms import tracing, value_of
from ..layout.pieces import Tensor
from ..layout.units import Param, flatten
from ..plan.buckets import Bucket, Kind
from ..plan.rules import STATE_KEY, state_of
from ..state.guards import guard
from ..state.placeholders import new_placeholder
from ..state.store import Store
from ..state.sync import StepSync

_HOW = (
    "To reset a whole moment, assign mx.zeros_like of it to its key. To load moments, assign a "
    "plain optimizer's state to optimizer.state. To keep or save them, use save_checkpoint."
)


class _Branch(MutableMapping[str, mx.array], dict[str, mx.array]):  # type: ignore[misc, metaclass]
    """One parameter's state, where an assignment reaches the shards at once.

    Python sees placeholders in it. `mx.compile` and `mx.eval` read the dict itself, which is empty.
    """

    def __init__(self, show: Callable[[str], mx.array], assign: Callable[[str, Any], None]) -> None:
        self.names: list[str] = []
        self._show, self._assign = show, assign

    def __getitem__(self, key: str) -> mx.array:
        return self._show(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._assign(key, value)

    def __delitem__(self, key: str) -> None:
        self._assign(key, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def clear(self) -> None:
        for key in self.names:
            del self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({key: copy.copy(self[key]) for key in self.names},)


class _Moment(NamedTuple):
    bucket: Bucket
    kind: Kind
    tensor: Tensor
    param: Param


class PlainState:
    """The part of one inner optimizer's state that is in the store.

    From `show` to `hide`, the optimizer's state has a branch for each parameter, as a plain one's.
    """

    def __init__(self, optimizer: Optimizer, store: Store, sync: StepSync) -> None:
        self.optimizer, self._store, self._sync = optimizer, store, sync
        self._moments: dict[str, _Moment] = {}
        self._branches: dict[str, _Branch] = {}
        self._names = {name for param in store.plan.params for name in param.names}
        self._roots = {name.partition(".")[0] for name in self._names}
        # The placeholders handed out since the last update. An older one stands for lost values.
        self._shown: dict[str, mx.array] = {}
        self._version = sync.version
        self._guarded = guard(
            lambda: sync.refuse(ValueError(f"This moment is sharded. {_HOW}")), has_values=False
        )
        for bucket in store.plan.trainable:
            if bucket.rule and bucket.rule.optimizer is optimizer:
                self._add(bucket)

    def _add(self, bucket: Bucket) -> None:
        params = {param.name: param for param in bucket.params}
        for kind, layout in self._store.moments[bucket].items():
            for tensor in layout.tensors:
                name = tensor.name.removesuffix(f"/{kind.name}")
                self._moments[f"{name}.{kind.name}"] = _Moment(bucket, kind, tensor, params[name])
                branch = _Branch(partial(self._show, name), partial(self._assign, name))
                self._branches.setdefault(name, branch).names.append(kind.name)

    def read(self, state: dict[str, Any]) -> dict[str, mx.array | None]:
        """Check a plain optimizer's state. Gives each moment that it changes, None to reset it."""
        given = flatten({key: value for key, value in state.items() if key != STATE_KEY})
        for name in given:
            owners = itertools.accumulate(name.split("."), lambda a, b: f"{a}.{b}")
            if "." in name and name not in self._moments and self._names.isdisjoint(owners):
                raise ValueError(
                    f"This {type(self.optimizer).__name__} has already stepped on another model: "
                    f"it has state for {name}. Wrap a new optimizer."
                )
        changes = {name: given.get(name) for name in self._moments}
        return {n: v for n, v in changes.items() if self._changes(n, v)}

    def write(self, changes: Mapping[str, mx.array | None], evaluate: bool = True) -> None:
        for name, value in changes.items():
            bucket, kind, tensor, param = self._moments[name]
            if value is None:
                like = mx.zeros(param.shape, bucket.master_dtype)
                value = state_of(self.optimizer, like)[kind.name]
            # Any other shape is that of zeros like the placeholder.
            whole = value if value.shape == tensor.shape else mx.zeros(tensor.shape)
            self._shown.pop(name, None)
            stored = self._store.write_tensor(bucket, kind, tensor, whole)
            if evaluate:
                mx.eval(stored)

    def assign(self, state: dict[str, Any], changes: Mapping[str, mx.array | None]) -> None:
        """`optimizer.state = state`, given what `read` returned for it."""
        self.write(changes)
        self.optimizer.state.update({k: v for k, v in state.items() if isinstance(v, mx.array)})
        self.show()

    def show(self) -> None:
        self.hide()
        self.optimizer.state.update(tree_unflatten(list(self._branches.items())) or {})

    def hide(self) -> None:
        for root in self._roots:
            if isinstance(self.optimizer.state.get(root), dict | list):
                del self.optimizer.state[root]

    def follow(self) -> None:
        """Take in the changes of a loop that has replaced whole branches of the state."""
        leaves = tree_flatten(self.optimizer.state, is_leaf=lambda leaf: isinstance(leaf, _Branch))
        found = dict(leaves)
        if any(found.get(name) is not branch for name, branch in self._branches.items()):
            if tracing():
                raise ValueError(f"A branch of optimizer.state was replaced. {_HOW}")
            self.assign({}, self.read(self.optimizer.state))

    def _show(self, param: str, key: str) -> mx.array:
        if self._version != self._sync.version:
            self._shown = {}
            self._version = self._sync.version
        name = f"{param}.{key}"
        if name not in self._shown:
            self._shown[name] = self._guarded(new_placeholder(self._moments[name].tensor, 1))
        return self._shown[name]

    def _assign(self, param: str, key: str, value: Any) -> None:
        name = f"{param}.{key}"
        try:
            if self._changes(name, value):
                self.write({name: value}, evaluate=False)
        except ValueError as error:
            self._sync.refuse(error)

    def _changes(self, name: str, value: Any) -> bool:
        """Whether `value` is a new value for the moment, and not its own placeholder."""
        moment = self._moments.get(name)
        if moment and value is None:
            return True
        if moment and isinstance(value, mx.array):
            if value is self._show(moment.param.name, moment.kind.name):
                return False
            # A whole value may be anything but NaN. One of another shape must be all zeros.
            is_whole = value.shape == moment.tensor.shape
            unacceptable = mx.isnan(value) if is_whole else value
            if value_of(mx.any(unacceptable)) is False:
                return True
        raise ValueError(f"The optimizer's {name} was given a value that it cannot take. {_HOW}")
