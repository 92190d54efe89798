"""The public class."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import FrameType
from typing import Any, Unpack

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer

from .compat.probes import check_mlx
from .compat.transforms import tracing
from .distributed import selftest
from .distributed.backends import Group
from .distributed.cluster import Cluster
from .errors import warn
from .layout.units import survey
from .plan.buckets import LEAN_MOMENTS, Plan
from .plan.facts import facts_of
from .plan.memory import fit, footprint, machine_memory, size_text
from .plan.options import OPTIONS, Options, check_options, with_defaults
from .plan.rules import STATE_KEY, check_optimizer, inner_optimizers
from .sharding import Sharding, check_unwrapped
from .state.placeholders import renew_placeholders

_WRAPPING = "wrapping the optimizer"


@functools.cache
def _trainer_hooks() -> list[Callable[["ShardedOptimizer", FrameType], None]]:
    """Integrations that look at who reads `optimizer.state`, to serve that trainer's saves."""
    return [point.load() for point in metadata.entry_points(group="sharded_optim.trainers")]


class ShardedOptimizer(Optimizer):
    """Wraps `optimizer` so that each rank holds a part of the training state of `model`.

    Build it on every rank, after freezing parameters or adding LoRA layers. `group` is all ranks
    by default. `Options` lists the other keywords, and `docs/python.md` explains them.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Module,
        *,
        group: Group | None = None,
        **given: Unpack[Options],
    ) -> None:
        options, timeouts = with_defaults(given), OPTIONS["timeout"]
        # A wrong timeout is reported below, once there is a cluster to report it to.
        timeout = options["timeout"] if timeouts.accepts(options["timeout"]) else timeouts.default
        cluster = Cluster(group, timeout)
        with cluster.together(_WRAPPING):
            check_mlx()
            _check_types(optimizer, model)
            check_options(options)
            check_unwrapped(model)
            check_optimizer(optimizer)
            params = survey(model, options["units"])
            facts = facts_of(options, params, optimizer)
        cluster.agree(_WRAPPING, facts)
        cluster.comm.may_overlap &= len(set(cluster.share(_WRAPPING, cluster.comm.overlaps))) == 1
        # Shards are equal, so the smallest machine is the bound.
        budget = min(cluster.share(_WRAPPING, int(options["memory_budget"] or machine_memory())))
        with cluster.together(_WRAPPING):
            plan = fit(params, optimizer, cluster.comm.partition, options, budget)
            self._sharding = Sharding(optimizer, model, plan, cluster, options)
        cluster.agree(_WRAPPING, _treatments(plan, optimizer))
        if cluster.size > 1:
            cluster.comm.transport.check_values(lambda: _test_link(cluster, plan))
        _remark(plan, cluster.rank, budget if options["stage"] == "auto" else None)
        self._sharding.start()
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        """Settings such as `weight_decay` are the wrapped optimizer's."""
        if name.startswith("_") or hasattr(type(self), name):
            return super().__getattribute__(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._optimizer, name, value)

    @property
    def stage(self) -> int:
        """The stage in use."""
        return self._sharding.plan.stage

    @property
    def state(self) -> dict[str, Any]:
        """This rank's part of the state, for `mx.compile` and `mx.eval`."""
        sharding = self._sharding
        if not tracing() and not sharding.store.whole:
            sharding.check_model()
            sharding.follow_state()
            if not sharding.proxies:
                sharding.model.pop(STATE_KEY, None)  # Left by a step that did not capture this.
            for hook in _trainer_hooks():
                hook(self, sys._getframe(1))
        return sharding.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        if state is not self._sharding.state:
            self._sharding.replace_state(state)

    @property
    def step(self) -> mx.array:
        """The number of updates applied."""
        step: mx.array = next(inner_optimizers(self._optimizer)).step
        return step

    @property
    def learning_rate(self) -> mx.array:
        rate: mx.array = self._optimizer.learning_rate
        return rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: float | mx.array) -> None:
        self._optimizer.learning_rate = learning_rate

    @property
    def grad_norm(self) -> mx.array:
        """The global norm of the last update's gradients, before `max_grad_norm` clipped them."""
        norm: mx.array = self._sharding.status.state["grad_norm"]
        return norm

    @property
    def skipped_steps(self) -> int:
        """The number of updates skipped because a gradient was not finite."""
        self._sharding.sync.check()
        return int(self._sharding.status.state["skipped"].item())

    def init(self, parameters: dict[str, Any]) -> None:
        """The state was made when the optimizer was wrapped, so this only checks the model."""
        self._sharding.check_usable("init()")
        self._sharding.check_model()

    def update(self, model: Module, gradients: dict[str, Any]) -> None:
        if model is not self._sharding.model:
            raise ValueError(
                "update() was given another model than the one that was wrapped. Pass that one."
            )
        self._sharding.update(gradients)

    def apply_gradients(self, gradients: dict[str, Any], parameters: Any) -> dict[str, Any]:
        """Update the wrapped model, and return its trainable parameters for `model.update`."""
        model = self._sharding.model
        self._sharding.update(gradients, None if parameters is model else parameters)
        updated: dict[str, Any] = model.trainable_parameters()
        return updated

    def discard_gradients(self) -> None:
        """All ranks: forget the backward passes since the last update."""
        self._sharding.discard_gradients()

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """All ranks: inside this block the model is plain and whole. Changed weights are kept."""
        return self._sharding.gathered()

    def unshard(self) -> None:
        """All ranks: hand the plain model back for good, and free the optimizer's state."""
        self._sharding.unshard()

    def save_trainable_weights(self, path: str | os.PathLike[str]) -> None:
        """All ranks: stream the trainable weights into one safetensors file on rank 0."""
        name = os.fspath(path).removesuffix(".safetensors")
        self._sharding.save_weights([Path(f"{name}.safetensors")])

    def save_checkpoint(self, folder: str | os.PathLike[str], extra: Any = None) -> None:
        """All ranks: save the state as of the last update, and rank 0's JSON `extra`, on rank 0."""
        self._sharding.settle("save_checkpoint()", gathered_too=True)
        self._sharding.checkpoints.save(Path(folder).absolute(), extra)

    def load_checkpoint(self, folder: str | os.PathLike[str]) -> Any:
        """All ranks: load rank 0's checkpoint, from any ranks and stage. Returns its `extra`."""
        self._sharding.settle("load_checkpoint()")
        extra = self._sharding.checkpoints.load(Path(folder))
        self.discard_gradients()
        self._sharding.sync.version += 1
        renew_placeholders(self._sharding.plan.placeholders, mx.array(0))
        return extra


# So that `help()` and editors show each option as a keyword, with its default.
*_named, _ = inspect.signature(ShardedOptimizer.__init__).parameters.values()
_named += [
    _named[-1].replace(name=k, default=o.default, annotation=Any) for k, o in OPTIONS.items()
]
vars(ShardedOptimizer.__init__)["__signature__"] = inspect.Signature(_named)


def _check_types(optimizer: Any, model: Any) -> None:
    if isinstance(optimizer, ShardedOptimizer):
        raise ValueError("This optimizer is already wrapped. Wrap a new, plain optimizer.")
    if not isinstance(optimizer, Optimizer) or not isinstance(model, Module):
        raise TypeError(
            "ShardedOptimizer takes an mlx.optimizers.Optimizer and then an mlx.nn.Module, not "
            f"{type(optimizer).__name__} and {type(model).__name__}."
        )


def _treatments(plan: Plan, optimizer: Optimizer) -> dict[str, str]:
    order = list(inner_optimizers(optimizer))
    return {
        f"the optimizer for {p.name}": f"number {order.index(b.rule.optimizer)}, by {b.rule.needs}"
        for b in plan.buckets
        for p in b.params
        if b.rule
    }


def _test_link(cluster: Cluster, plan: Plan) -> None:
    selftest.check_collectives(cluster)
    sizes = {
        unit or "the root": sum(b.gathered_bytes for b in buckets if b.rule or b.transient)
        for unit, buckets in plan.units.items()
    }
    selftest.warn_about_metal(cluster, *max(sizes.items(), key=lambda item: item[1]))


def _remark(plan: Plan, rank: int, budget: int | None) -> None:
    if plan.float16 and plan.stage == 1:
        warn(
            "Stage 1 cannot scale the loss of a float16 model, so small gradients will underflow. "
            "Use stage 2 or 3, or bfloat16."
        )
    kinds = {type(bucket.rule.optimizer) for bucket in plan.buckets if bucket.rule and bucket.lean}
    for name in sorted(kind.__name__ for kind in kinds - LEAN_MOMENTS.keys()):
        warn(
            f"lean_state shrinks the moments of Adam, AdamW, Lion and SGD only. {name} keeps exact "
            "moments, with 24-bit masters."
        )
    if plan.placeholders and not _trainer_hooks():
        warn(
            "sharded-optim is not installed, so a trainer's own saves will hold no weights. "
            "Install it with pip, or save with optimizer.save_trainable_weights."
        )
    if budget is not None and rank == 0:
        print(
            f"sharded-optim: stage {plan.stage} is the first that fits in {size_text(budget)}. It "
            f"takes {size_text(footprint(plan).total)} on each rank, before activations."
        )
