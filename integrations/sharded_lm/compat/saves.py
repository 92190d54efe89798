"""Serving the saves of trainers that know nothing of sharding.

These trainers save `model.trainable_parameters()` from rank 0 and tell no one, so a gather there
would have no partner. But just before, every rank computes `it % args.steps_per_save`. We make
that number an int subclass, and gather in its `__rmod__`. `test_trainers.py` holds the
contract with each trainer.
"""

import dis
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from sharded_lm.compat.unknown_trainers import HOW_TO_SAVE, asks_when_to_save, judge_unknown
from sharded_lm.compat.validation import keep_in_step
from sharded_optim import ShardedOptimizer
from sharded_optim.integration import Handle, StepListener, drop_buffer, warn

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
_servers: "weakref.WeakKeyDictionary[Any, _Server]" = weakref.WeakKeyDictionary()


class _Never(int):
    """As `steps_per_save`: whoever called the trainer does the saving, and leaves it in time."""


NEVER = _Never(sys.maxsize)


class _SavePeriod(int):
    """Holds no state, so it is an ordinary int to everyone but a trainer that is being served."""

    def __rmod__(self, iteration: int) -> int:
        frame = sys._getframe(1)
        remainder = int(iteration) % int(self)
        if _name(frame) in _SERVED:
            names = frame.f_locals
            server = _servers.get(names["optimizer"])
            if server and (remainder == 0 or iteration == names["args"].iters):
                server.gather(Handle(names["optimizer"]), frame)
        return remainder

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class _Weights(dict[str, mx.array]):
    """A dict that can be weakly referred to."""


class _Server(StepListener):
    """Answers the trainer's `model.trainable_parameters()` with whole weights, at a save."""

    def __init__(self, handle: Handle, frame: FrameType) -> None:
        self.rank, self.code = handle.cluster.rank, frame.f_code
        self.saves_here = _SERVED[_name(frame)] or self.rank == 0
        reads = (
            i.positions for i in dis.get_instructions(self.code) if i.argval == "steps_per_save"
        )
        self.first_line = max(position.lineno or 0 for position in reads if position)
        self.weights: Callable[[], _Weights | None] = lambda: None

    def gather(self, handle: Handle, frame: FrameType) -> None:
        weights = _Weights()
        for wholes in handle.whole_weights():
            weights |= wholes if self.saves_here else {}
        # Hung on the trainer's frame, so that they live no longer than it does.
        frame.f_locals["sharded_weights"] = weights
        self.weights = weakref.ref(weights)
        handle.listen("saves", self)

    def __call__(self, tree: Any) -> Any:
        # Past the line that we hook, the trainer does nothing but save.
        callers = traceback.walk_stack(sys._getframe())
        if not any(f.f_code is self.code and line >= self.first_line for f, line in callers):
            return tree
        weights = self.weights()
        if not weights:
            raise RuntimeError(
                f"The trainer's batches ran out on rank {self.rank} before `iters`, so the ranks "
                "were not there to gather its final save, and none was written. The weights are "
                f"intact. Use sharded_lm.train. Or: {HOW_TO_SAVE}"
            )
        return tree_map_with_path(lambda name, leaf: weights.get(name, leaf), tree)

    def before_meeting(self) -> None:
        # The trainer keeps what it saved in a local variable until its next save.
        weights = self.weights() or _Weights()
        for array in weights.values():
            drop_buffer(array)
        weights.clear()


def attach(optimizer: ShardedOptimizer, frame: FrameType) -> None:
    """Called when `frame` reads `optimizer.state`, which a trainer does before its first step."""
    handle, name = Handle(optimizer), _name(frame)
    if name not in _SERVED:
        if handle.has_placeholders:
            judge_unknown(name, frame.f_code)
        return
    if "state" in frame.f_locals:
        return  # A later read by a trainer that is under way.
    if handle.cluster.comm.backend.on_gpu:
        raise RuntimeError(
            f"{name} sums its losses on the CPU, which NCCL cannot do, with or without sharding. "
            "Use the ring backend, or a loop of your own."
        )
    args: Any = frame.f_locals.get("args")
    if handle.has_placeholders:
        if not (args and "optimizer" in frame.f_locals and asks_when_to_save(frame.f_code)):
            raise RuntimeError(
                f"This release of {name} saves in a way that we do not know. Upgrade "
                "sharded-optim, or use stage=1."
            )
        _refuse_options(name, args)
    # The trainer starts with no gradients, whatever an earlier one left half accumulated.
    optimizer.discard_gradients()
    keep_in_step(handle)
    if getattr(args, "grad_checkpoint", False) and not handle.cluster.rank and handle.has_dropout():
        warn(
            "grad_checkpoint draws a new dropout mask in backward, so the gradients do not match "
            "the loss, with or without sharding. Use sharded_lm.train, which keeps the masks."
        )
    # With a disk, the ranks meet before a save, so that none follows a fault on any of them.
    served = handle.has_placeholders or (handle.offloads and asks_when_to_save(frame.f_code))
    if served and args.steps_per_save is not NEVER:
        _servers[optimizer] = _Server(handle, frame)
        if handle.has_placeholders:
            handle.filter_parameters(_servers[optimizer])
        object.__setattr__(args, "steps_per_save", _SavePeriod(args.steps_per_save))


def _refuse_options(name: str, args: Any) -> None:
    for option, effect in _REFUSED_OPTIONS.items():
        if name.startswith("mlx_lm_lora.") and getattr(args, option, None):
            raise ValueError(
                f"With {option}, {name} {effect}, which sharded trainable weights do not support. "
                "Turn it off, or use stage=1."
            )


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
