"""A model's call, split into its backbone's output and a head that may be taken in chunks."""

import typing
import weakref

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.reach import HeadCode
from sharded_lm.head.separable import why_inseparable
from sharded_lm.head.true_call import true_logits
from sharded_lm.head.twin import Head, backbone_of
from sharded_optim.integration import Impure, warn, why_not_side_by_side

# Enough for the fused attention that a GPU would use. They are never computed.
_TRIAL_TOKENS = 12
# The ids of the models of which the user has been told, since a module cannot be hashed.
_told: set[int] = set()


class Splitter:
    """Unless it is `possible`, call the model in the usual way. The user has been told why."""

    def __init__(self, model: Module) -> None:
        self._code: HeadCode | None = None
        backbone = backbone_of(model)
        if backbone is None:
            tell(model, "its blocks are not in a module of their own")
            return
        code = HeadCode(model, backbone)
        if obstacle := code.obstacle():
            tell(model, obstacle)
            return
        self._code = code

    @property
    def possible(self) -> bool:
        return self._code is not None

    @property
    def repeatable(self) -> bool:
        """Whether a head that is called again in backward is sure to be the same."""
        return self._code is not None and self._code.is_repeatable()

    def __call__(self, inputs: mx.array) -> Head | mx.array:
        """Inside `as_call_of`: the head or, if that cannot be taken in chunks, all the logits.

        Nothing is remembered from call to call. Ranks trace at different times, and must gather
        the same units.
        """
        assert self._code is not None
        model, backbone = self._code.model, self._code.backbone
        head = Head(self._code, inputs)
        try:
            args, kwargs = head.backbone_arguments()
        except Impure as why:
            tell(model, f"before its blocks {why}")
            return typing.cast(mx.array, model(inputs))
        hidden = backbone(*args, **kwargs)
        try:
            head.finish(hidden)
        except Impure as why:
            tell(model, f"in its head {why}")
            return typing.cast(mx.array, true_logits(model, backbone, hidden, inputs))
        if not isinstance(hidden, mx.array) or hidden.shape[:2] != inputs.shape:
            reason = "its backbone does not give one array of hidden states"
        else:
            reason = why_inseparable(head)
        if reason:
            tell(model, reason)
        return head.logits if reason else head


def tell(model: Module, reason: str) -> None:
    """Say why the model gets the plain loss, once."""
    if id(model) not in _told:
        _told.add(id(model))
        weakref.finalize(model, _told.discard, id(model))
        warn(f"This model gets the plain loss, which holds all the logits, because {reason}.")


def why_not_together(model: Module) -> str:
    """Empty if several micro-batches can go through the model's units and its head together."""
    split, heads = Splitter(model), list[Head | mx.array]()
    needs_logits = "its head cannot be taken in chunks"
    if not split.possible:
        return needs_logits
    tokens = mx.zeros((1, _TRIAL_TOKENS), mx.int32)
    model.train()
    if why := why_not_side_by_side(model, lambda: heads.append(split(tokens))):
        return why
    return "" if isinstance(heads[0], Head) else needs_logits
