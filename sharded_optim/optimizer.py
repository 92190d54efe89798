"""The public class."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Collection
from importlib import metadata
from pathlib import Path
from types import FrameType
from typing import Any, Unpack

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer

from .compat.allocator import MemoryLimit
from .compat.transforms import tracing
from .distributed.backends import Group
from .errors import warn
from .plan.memory import budget_of
from .plan.options import OPTIONS, Options, with_defaults
from .plan.rules import STATE_KEY, inner_optimizers
from .sharding import loop
from .sharding.gathered import gathered
from .startup import start, warn_of_hidden_loads
from .state.integrity import FOR_LOAD, FOR_SAVE, uninterrupted
from .state.placeholders import renew_placeholders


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
        warn_of_hidden_loads(model)
        self._wrap(optimizer, model, group, with_defaults(given))

    def _wrap(
        self,
        optimizer: Optimizer,
        model: Module,
        group: Group | None,
        options: Options,
        kept: Collection[str] = (),
    ) -> None:
        self._sharding = start(optimizer, model, group, options, kept=kept)
        self._optimizer = optimizer
        self._limit = MemoryLimit(budget_of(options))
        if self._sharding.plan.placeholders and not _trainer_hooks():
            warn(
                "sharded-optim is not installed, so a trainer's own saves will hold no weights. "
                "Install it with pip, or save with optimizer.save_trainable_weights."
            )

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
        if not tracing() and not sharding.parts.store.whole:
            sharding.parts.check_model()
            loop.follow_state(sharding)
            if not sharding.parts.proxies:
                sharding.model.pop(STATE_KEY, None)  # Left by a step that did not capture this.
            for hook in _trainer_hooks():
                hook(self, sys._getframe(1))
        return sharding.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        if state is not self._sharding.state:
            loop.replace_state(self._sharding, state)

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
        self._sharding.parts.check_model()

    def update(self, model: Module, gradients: dict[str, Any]) -> None:
        """A step's second half. The first began when `nn.value_and_grad` updated the model."""
        if model is not self._sharding.model:
            raise ValueError(
                "update() was given another model than the one that was wrapped. Pass that one."
            )
        loop.update(self._sharding, gradients)

    def apply_gradients(self, gradients: dict[str, Any], parameters: Any) -> dict[str, Any]:
        """Update the wrapped model, and return its trainable parameters for `model.update`."""
        model = self._sharding.model
        loop.update(self._sharding, gradients, None if parameters is model else parameters)
        updated: dict[str, Any] = model.trainable_parameters()
        return updated

    def discard_gradients(self) -> None:
        """All ranks: forget the backward passes since the last update."""
        self._sharding.parts.update.discard()

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """All ranks: inside this block the model is plain and whole. Changed weights are kept."""
        return gathered(self._sharding)

    def unshard(self) -> None:
        """All ranks: hand the plain model back for good, and free the optimizer's state."""
        self._sharding.unshard()
        self._limit.lift()

    def save_trainable_weights(self, path: str | os.PathLike[str]) -> None:
        """All ranks: stream the trainable weights into one safetensors file on rank 0."""
        name = os.fspath(path).removesuffix(".safetensors")
        self._sharding.save_weights([Path(f"{name}.safetensors")])

    def save_checkpoint(self, folder: str | os.PathLike[str], extra: Any = None) -> None:
        """All ranks: save the state as of the last update, and rank 0's JSON `extra`, on rank 0."""
        self._sharding.settle("save_checkpoint()", gathered_too=True, bearable=FOR_SAVE)
        self._sharding.parts.checkpoints.save(Path(folder).absolute(), extra)

    def load_checkpoint(self, folder: str | os.PathLike[str]) -> Any:
        """All ranks: load rank 0's checkpoint, from any ranks and stage. Returns its `extra`."""
        self._sharding.settle("load_checkpoint()", bearable=FOR_LOAD)
        with uninterrupted("load_checkpoint()"):
            extra = self._sharding.parts.checkpoints.load(Path(folder))
            self.discard_gradients()
            self._sharding.sync.version += 1
            renew_placeholders(self._sharding.plan.placeholders, mx.array(0))
        return extra


def _signature_with_options() -> inspect.Signature:
    """So that `help()` and editors show each option as a keyword, with its default."""
    this, optimizer, model, group, _ = inspect.signature(
        ShardedOptimizer.__init__
    ).parameters.values()
    keywords = [
        group.replace(name=name, default=option.default, annotation=Any)
        for name, option in OPTIONS.items()
    ]
    return inspect.Signature([this, optimizer, model, group, *keywords])


vars(ShardedOptimizer.__init__)["__signature__"] = _signature_with_options()
