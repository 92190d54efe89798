"""Judging an optimizer again when its settings, or what its code reads, may have changed."""

import copy
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer

from ..compat.library import settings_of
from ..layout.surroundings import Surroundings, code_in, described
from ..layout.units import flatten
from ..plan.buckets import Bucket, Plan
from ..plan.rules import STATE_KEY, Rule, Rules, state_of

# Each gives an optimizer all that the ones before it give.
_NEEDS = ("elements", "tensor", "tree")
_NEEDED = {
    "tensor": "looks at a parameter's shape or at all its values",
    "tree": "keeps or reads values of its own, or draws random numbers",
}
_FIX = (
    "Its state was sharded for what it did then, so no update was applied. Make the change before "
    "you wrap the optimizer; you may undo it straight afterwards, and make it again at any time."
)


class Settings:
    """Remembers the optimizers as they were when their rules were last found to hold."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._roots = {name.partition(".")[0] for param in plan.params for name in param.names}
        # Those that get all parameters at once may do anything.
        rules = (bucket.rule for bucket in plan.trainable if bucket.rule)
        self._watched = list(dict.fromkeys(r.optimizer for r in rules if r.needs != "tree"))
        self._moments = {bucket: self._first_state(bucket) for bucket in plan.trainable}
        self._remember()

    def check(self) -> None:
        """Refuse an optimizer that now needs more of a parameter than it is given."""
        code = self._code
        if not code.unknown and code.unchanged() and self._settings == described(self._values()):
            return
        twins = {optimizer: self._twin(optimizer) for optimizer in self._watched}
        for bucket in self._plan.trainable:
            if bucket.rule and bucket.rule.optimizer in twins:
                self._check(bucket, bucket.rule, twins[bucket.rule.optimizer])
        self._remember()

    def _check(self, bucket: Bucket, rule: Rule, twin: Rules) -> None:
        name = type(rule.optimizer).__name__
        for param, now in twin.assign(dict.fromkeys(bucket.params, bucket.master_dtype)).items():
            if _NEEDS.index(now.needs) > _NEEDS.index(rule.needs):
                raise ValueError(
                    f"{name} has changed since it was wrapped: to update {param.name}, it now "
                    f"{_NEEDED[now.needs]}. {_FIX}"
                )
        if added := self._first_state(bucket) - self._moments[bucket]:
            raise ValueError(
                f"{name} has changed since it was wrapped: it now keeps {min(added)!r} for each "
                f"parameter. {_FIX}"
            )

    def _first_state(self, bucket: Bucket) -> set[str]:
        if not bucket.rule or bucket.rule.optimizer not in self._watched:
            return set()
        like = mx.zeros(bucket.params[0].shape, bucket.master_dtype)
        return set(state_of(bucket.rule.optimizer, like))

    def _own_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Without the parameters' entries and ours, which stand for shards."""
        return {
            key: value
            for key, value in optimizer.state.items()
            if isinstance(value, mx.array) or key not in (STATE_KEY, *self._roots)
        }

    def _twin(self, optimizer: Optimizer) -> Rules:
        """For a copy that holds no shards, and none of a compiled step's valueless arrays."""
        state = self._own_state(optimizer)
        memo: dict[int, Any] = {}
        for value in flatten([settings_of(optimizer), state]).values():
            if isinstance(value, mx.array):
                memo[id(value)] = mx.zeros(value.shape, value.dtype)
        for value in settings_of(optimizer).values():
            if isinstance(value, Module):  # A sharded model cannot be copied.
                memo[id(value)] = None
        memo[id(optimizer.state)] = copy.deepcopy(state, memo)
        return Rules(copy.deepcopy(optimizer, memo))

    def _values(self) -> list[Any]:
        return [[type(o), settings_of(o), self._own_state(o)] for o in self._watched]

    def _remember(self) -> None:
        self._settings = described(self._values())
        methods = ["apply_single", "init_single", "apply_gradients"]
        self._code = Surroundings(code_in(self._values()), methods)
