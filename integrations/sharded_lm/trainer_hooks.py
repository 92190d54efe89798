"""Serving the saves of trainers that know nothing of sharding.

These trainers save `model.trainable_parameters()` from rank 0 and tell no one, so a gather there
would have no partner. But just before, every rank computes `it % args.steps_per_save`. We make
that number an int subclass, and gather in its `__rmod__`. `tests/lm/test_trainers.py` holds the
contract with each trainer.
"""

import dis
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import mlx.core as mx
from mlx.nn.layers.dropout import Dropout
from mlx.utils import tree_map_with_path

from sharded_optim import ShardedOptimizer
from sharded_optim.sharding import Sharding
from sharded_optim.workarounds import drop_buffer

# The trainers that we serve, and whether all of their ranks save, not only rank 0.
_SERVED = {
    "mlx_lm.tuner.trainer.train": False,
    "mlx_lm_lora.trainer.sft_trainer.train_sft": False,
    "mlx_lm_lora.trainer.dpo_trainer.train_dpo": True,
    "mlx_vlm.trainer.common.engine.train": False,
}
_REFUSED_OPTIONS = {
    "seq_step_size": "combines the gradients of a sequence's parts itself",
    "qat_enable": "changes weights during the forward pass",
}
_OUR_SAVES = {"save_trainable_weights", "save_checkpoint", "gathered", "unshard"}
_FILE_SAVES = {"save_safetensors", "savez", "savez_compressed", "save_gguf"}
_FIX = (
    "Call optimizer.save_trainable_weights(path) on every rank, or save inside "
    "`with optimizer.gathered():`, or use stage=1."
)


class Period(int):
    """An int for which `it % self` is `remainder(it)`."""

    remainder: Callable[[int], int]

    def __new__(cls, value: int, remainder: Callable[[int], int]) -> "Period":
        self = super().__new__(cls, value)
        self.remainder = remainder
        return self

    def __rmod__(self, iteration: int) -> int:
        return self.remainder(iteration)


class _SavePeriod(int):
    """Holds no state, so it is an ordinary int to everyone but a trainer that is being served."""

    def __rmod__(self, iteration: int) -> int:
        frame = sys._getframe(1)
        remainder = int(iteration) % int(self)
        if _name(frame) in _SERVED:
            names = frame.f_locals
            lender = _lender_of(names["optimizer"])
            if lender and (remainder == 0 or iteration == names["args"].iters):
                lender.gather(frame)
        return remainder

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class _Weights(dict[str, mx.array]):
    """A dict that can be weakly referred to."""


class _Lender:
    """Answers the trainer's `model.trainable_parameters()` with whole weights, at a save."""

    def __init__(self, sharding: Sharding, frame: FrameType) -> None:
        self.sharding, self.code = sharding, frame.f_code
        self.saves_here = _SERVED[_name(frame)] or sharding.cluster.rank == 0
        self.first_line = _last_line_of("steps_per_save", self.code)
        self.lent: Callable[[], _Weights | None] = lambda: None

    def gather(self, frame: FrameType) -> None:
        sharding, weights = self.sharding, _Weights()
        sharding.settle("the trainer's save")
        for bucket in (bucket for bucket in sharding.plan.trainable if bucket.proxied):
            wholes = sharding.store.fetch(bucket)
            if self.saves_here:
                weights |= {name: wholes[p] for p in bucket.params for name in p.names}
        # Hung on the trainer's frame, so that they live no longer than it does.
        frame.f_locals["sharded_weights"] = weights
        self.lent = weakref.ref(weights)
        sharding.pulse.before_next.append(self._release)

    def __call__(self, tree: Any) -> Any:
        # Past the line that we hook, the trainer does nothing but save.
        if not any(f.f_code is self.code and f.f_lineno >= self.first_line for f in _callers()):
            return tree
        weights = self.lent()
        if not weights:
            raise RuntimeError(
                f"The trainer's batches ran out on rank {self.sharding.cluster.rank} before "
                "`iters`, so the ranks were not there to gather its final save, and none was "
                f"written. The weights are intact. Use sharded_lm.train. Or: {_FIX}"
            )
        return tree_map_with_path(lambda name, leaf: weights.get(name, leaf), tree)

    def _release(self) -> None:
        # The trainer keeps what it saved in a local variable until its next save.
        weights = self.lent() or _Weights()
        for array in weights.values():
            drop_buffer(array)
        weights.clear()


def attach(optimizer: ShardedOptimizer, frame: FrameType) -> None:
    """Called when `frame` reads `optimizer.state`, which a trainer does before its first step."""
    sharding, name = optimizer._sharding, _name(frame)
    if name not in _SERVED:
        if sharding.plan.tokens:
            _judge_unknown(name, frame.f_code)
        return
    if "state" in frame.f_locals:
        return  # A later read by a trainer that is under way.
    args = frame.f_locals["args"]
    if sharding.plan.tokens:
        _refuse_options(name, args)
    # The trainer starts with no gradients, whatever an earlier one left half accumulated.
    optimizer.discard_gradients()
    if getattr(args, "grad_checkpoint", False) and sharding.cluster.rank == 0:
        _warn_of_dropout(sharding)
    if sharding.proxies and sharding.plan.tokens and not isinstance(args.steps_per_save, Period):
        sharding.proxies.lender = _Lender(sharding, frame)
        object.__setattr__(args, "steps_per_save", _SavePeriod(args.steps_per_save))


def _refuse_options(name: str, args: Any) -> None:
    for option, effect in _REFUSED_OPTIONS.items():
        if name.startswith("mlx_lm_lora.") and getattr(args, option, None):
            raise ValueError(
                f"With {option}, {name} {effect}, which sharded trainable weights do not support. "
                "Turn it off, or use stage=1."
            )


def _judge_unknown(name: str, code: CodeType) -> None:
    names = set(code.co_names)
    if names & _OUR_SAVES:
        return
    saves = bool(names & _FILE_SAVES) and "tree_flatten" in names
    if (saves or "adapter_file" in names) and _asks_when_to_save(code):
        raise RuntimeError(
            f"{name} saves the model in a way that sharded-optim cannot serve, so its files "
            f"would hold no weights. {_FIX}"
        )
    if "save_weights" in names or (saves and names & {"parameters", "trainable_parameters"}):
        warnings.warn(
            f"{name} seems to save the model's parameters, which are tokens and not weights "
            f"while it is sharded. {_FIX}",
            RuntimeWarning,
            stacklevel=4,
        )


def _asks_when_to_save(code: CodeType) -> bool:
    """Whether it computes `... % steps_per_save`, and does not just pass that number on."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(a.argval == "steps_per_save" and b.argrepr == "%" for a, b in pairs)


def _warn_of_dropout(sharding: Sharding) -> None:
    if any(isinstance(m, Dropout) and m._p_1 < 1 for m in sharding.model.modules()):
        warnings.warn(
            "grad_checkpoint draws a new dropout mask in backward, so the gradients do not match "
            "the loss, with or without sharding. Turn off one of the two.",
            RuntimeWarning,
            stacklevel=4,
        )


def _lender_of(optimizer: Any) -> _Lender | None:
    if isinstance(optimizer, ShardedOptimizer) and optimizer._sharding.proxies:
        lender = optimizer._sharding.proxies.lender
        return lender if isinstance(lender, _Lender) else None
    return None


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _last_line_of(attribute: str, code: CodeType) -> int:
    reads = (i.positions for i in dis.get_instructions(code) if i.argval == attribute)
    return max(position.lineno or 0 for position in reads if position)
